"""Image classification, from a folder of images or from Fashion-MNIST's files."""

import gzip
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from qat.utils import integer
from qat_recipes.tasks.base import Prediction, Task, shipped_defaults
from qat_recipes.tasks.fingerprints import file_stamps
from qat_recipes.tasks.folders import counted, default_splits
from qat_recipes.tasks.image_folders import ImageFolder, split_folder
from qat_recipes.tasks.settings import Settings

Batch: TypeAlias = dict[str, Tensor]

BUILT_IN = "cnn"
# Where Debian's dataset-fashion-mnist puts its files.
_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class IdxImages:
    """Grey images in the IDX files of the MNIST family."""

    def __init__(self, folder: Path, split: str, size: int) -> None:
        paths = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
        self.images, self.labels = map(_read_idx, paths)
        if self.images.ndim != 3 or self.labels.shape != self.images.shape[:1]:
            raise ValueError(
                f"{folder} has {self.images.shape} images for {self.labels.shape} labels"
            )
        self.classes, self.size = [str(label) for label in range(int(self.labels.max()) + 1)], size
        self.digest = file_stamps(*map(str, paths))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        images = torch.from_numpy(self.images[list(indices)])[:, None] / 255
        images = nn.functional.interpolate(images, self.size, mode="bilinear").expand(-1, 3, -1, -1)
        return {"images": images, "labels": torch.from_numpy(self.labels[list(indices)]).long()}

    def describe(self) -> str:
        """The images and their classes."""
        return f"{counted(len(self), 'image')} in IDX files, of {len(self.classes):,} classes"


@dataclass(frozen=True)
class ImageSettings(Settings):
    """The settings of `ImageClassification`.

    Attributes:
        image_size: The side to which images are cropped and scaled.
    """

    image_size: int = 28

    def __post_init__(self) -> None:
        super().__post_init__()
        integer("image_size", self.image_size, 8, 4096)


class ImageClassification(Task):
    """A small CNN or a timm model, scored by its accuracy."""

    settings_class = ImageSettings
    defaults = shipped_defaults("image")

    def load_data(self, source: str, for_training: bool) -> ImageFolder | IdxImages:
        if for_training:
            return _images(source, "train", self.settings.image_size, None)
        return _images(source, "t10k", self.settings.image_size, self.training_data.classes)

    def describe_data(self, examples: Any) -> str:
        is_own = isinstance(examples, ImageFolder | IdxImages)  # a subclass may load others
        return examples.describe() if is_own else super().describe_data(examples)

    def collate(self, examples: Batch) -> Batch:
        return examples  # `__getitems__` has made the batch

    def build_model(self) -> nn.Module:
        return _model(self.settings.required("model"), self._classes, pretrained=True)

    def skeleton(self) -> nn.Module:
        classes = self._classes
        with torch.device("meta"):
            return _model(self.settings.required("model"), classes, pretrained=False)

    def predict(self, model: Any, batch: Batch) -> Prediction:
        images, labels = batch["images"], batch["labels"]
        expected = getattr(model, "pretrained_cfg", {})
        mean, deviation = (
            _by_channel(tuple(expected.get(name, [0.5] * 3)), images.device, images.dtype)
            for name in ("mean", "std")
        )
        logits = model((images - mean) / deviation).float()
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        prediction = Prediction(loss, len(labels), (logits.argmax(1), labels))
        # A subclass may mix labels, as mixup does.
        return prediction if labels.is_floating_point() else prediction.with_logits(logits, labels)

    def metrics(self) -> dict[str, Metric]:
        return {"accuracy": MulticlassAccuracy(self._classes, average="micro")}

    def input_digests(self) -> dict[str, Any]:
        return {"train data": self.training_data.digest, "eval data": self.held_out_data.digest}

    @property
    def _classes(self) -> int:
        return len(self.training_data.classes)


@cache
def _by_channel(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """It is kept, because the host waits for each copy to a device."""
    return torch.tensor(values)[:, None, None].to(device, dtype)


def _images(
    source: str, split: str, size: int, classes: list[str] | None
) -> ImageFolder | IdxImages:
    folder = Path(source).expanduser()
    if source.strip().lower() == "fashion-mnist" and not folder.exists():
        if not _FASHION_MNIST.exists():
            raise ValueError(
                "install Debian's dataset-fashion-mnist, or give the folder that holds "
                "its four files"
            )
        folder = _FASHION_MNIST
    if (folder / f"{split}-images-idx3-ubyte.gz").exists():
        images = IdxImages(folder, split, size)
        if classes and (unknown := [name for name in images.classes if name not in classes]):
            raise ValueError(
                f"{folder} has the class {unknown[0]!r}, which the training data lacks"
            )
        return images
    return ImageFolder(split_folder(folder, default_splits(split == "train")), size, classes)


def _model(name: str, classes: int, pretrained: bool) -> nn.Module:
    if name.strip().lower() == BUILT_IN:
        return nn.Sequential(
            *_stage(3, 32),
            *_stage(32, 64),
            *_stage(64, 128),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(512, classes),
        )
    import timm

    try:
        # A name with no tag, as in "resnet18", asks for no weights.
        return timm.create_model(
            name.removeprefix("timm/"), pretrained=pretrained and "." in name, num_classes=classes
        )
    except Exception as error:  # timm and the hub raise their own kinds
        raise ValueError(
            f"model must be {BUILT_IN} or a timm model; cannot load {name!r}: {error}"
        ) from None


def _stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes())
        return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(
            np.frombuffer(data, ">u4", data[3], 4)
        )
    except (gzip.BadGzipFile, EOFError, zlib.error, IndexError, ValueError) as error:
        raise ValueError(f"{path} is cut short, or is not a gzipped IDX file: {error}") from None
