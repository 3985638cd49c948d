"""Folders of images, with one folder for each class."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from qat_recipes.tasks.fingerprints import digest, file_stamps
from qat_recipes.tasks.folders import SPLITS, counted, files_under, is_hidden, subfolders

# How whole files end. One that ends otherwise is decoded at once, in case it is cut short.
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"\xaeB`\x82"}


class ImageFolder:
    """A folder with one folder of images for each class. Images are read as they are needed."""

    def __init__(self, folder: Path, size: int, classes: list[str] | None) -> None:
        found = subfolders(folder)
        self.folder, self.classes, self.size = folder, classes or found, size
        if unknown := sorted(set(found) - set(self.classes)):
            raise ValueError(
                f"{folder} has the class {unknown[0]!r}, which the training folder lacks"
            )
        suffixes = Image.registered_extensions().keys() - {".pdf", ".eps", ".ps"}
        self.files: list[tuple[Path, int]] = []
        self.left_out = sorted(p for p in folder.iterdir() if p.is_file() and not is_hidden(p.name))
        for name in found:
            label, files = self.classes.index(name), files_under(folder / name)
            self.files += [(file, label) for file in files if file.suffix.lower() in suffixes]
            self.left_out += [file for file in files if file.suffix.lower() not in suffixes]
        if not self.files or len(self.classes) < 2:
            raise ValueError(
                f"{folder} must hold a folder of images for each of two or more classes"
            )
        labels = [label for _, label in self.files]
        if not classes and (empty := set(range(len(found))) - set(labels)):
            raise ValueError(f"{folder / found[min(empty)]} is a class with no image to train on")
        for path, _ in self.files:
            _check(path)
        self.digest = file_stamps(*(str(path) for path, _ in self.files)) + digest([found, labels])

    def __len__(self) -> int:
        return len(self.files)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        shape = (self.size, self.size)
        images = [np.asarray(ImageOps.fit(_read(self.files[i][0]), shape)) for i in indices]
        return {
            "images": torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255,
            "labels": torch.tensor([self.files[index][1] for index in indices]),
        }

    def describe(self) -> str:
        """The images and their classes, and the files that are not examples."""
        names = [self.classes[label] for label in sorted({label for _, label in self.files})]
        line = (
            f"{counted(len(self), 'image')} in {self.folder}, of {len(names):,} "
            f"class{'es' * (len(names) > 1)} ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        )
        if self.left_out:
            line += f"; {counted(len(self.left_out), 'file')} left out, such as {self.left_out[0]}"
        return line


def split_folder(folder: Path, wanted: Sequence[str]) -> Path:
    """The first of the `wanted` splits if `folder` is a parent of splits, and else `folder`."""
    inner = {name: subfolders(folder / name) for name in subfolders(folder)}
    for name, held in inner.items():
        if len({SPLITS.get(part.lower()) for part in held} - {None}) > 1:
            raise ValueError(
                f"{folder / name} holds splits ({', '.join(held)}); give a folder that holds a "
                "folder for each split, with the classes inside those"
            )
    splits = {SPLITS[name.lower()]: name for name in inner if name.lower() in SPLITS}
    # One such name alone may be a class, as trains are among vehicles.
    if len(splits) < 2 and not any(
        len(inner[name]) > 1 and (len(inner) == 1 or list(inner.values()).count(inner[name]) > 1)
        for name in splits.values()
    ):
        return folder
    if chosen := [splits[split] for split in wanted if split in splits]:
        return folder / chosen[0]
    raise ValueError(f"{folder} holds splits ({', '.join(inner)}), and not classes; give one")


def _check(path: Path) -> None:
    """Find a bad file before training starts, as a rule without decoding it."""
    with _opened(path) as image, path.open("rb") as file:
        ending = _ENDINGS.get(image.format or "", b"")
        file.seek(-len(ending), os.SEEK_END)
        if not ending or file.read() != ending:
            _rgb(image)


def _read(path: Path) -> Image.Image:
    with _opened(path) as image:
        return _rgb(image)


def _rgb(image: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    # Converting would clip wide pixels, and not scale them.
    if upright.mode.startswith("I;16") or (upright.mode == "I" and image.format in ("PNG", "PPM")):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no set range; save it in 8 or 16 bits")
    return upright.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None
