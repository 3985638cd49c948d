"""What every recipe shares: a task that supplies the data and the model, and a Lightning module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torchmetrics import CatMetric, MetricCollection

from qat._utils.seeding import seeded
from qat_recipes.run.data import Batch, EvaluationBatches, Examples, TrainingBatches
from qat_recipes.run.folder import CURVE, digest
from qat_recipes.tasks.schedules import share_of_peak
from qat_recipes.tasks.settings import RunConfig


@dataclass(frozen=True)
class Score:
    """A held-out result. The batches' own losses let two scores be compared in pairs."""

    batch_losses: list[float]
    batch_weights: list[float]
    metrics: dict[str, float]

    def __post_init__(self) -> None:
        if not any(self.batch_weights):
            raise ValueError("no held-out token has a loss; evaluate on more batches")

    @property
    def loss(self) -> float:
        pairs = zip(self.batch_losses, self.batch_weights, strict=True)
        return sum(loss * weight for loss, weight in pairs if weight) / sum(self.batch_weights)


class Prediction(NamedTuple):
    """A batch's summed loss, how many terms it sums, and the arguments of the recipe's metrics."""

    loss: Tensor
    terms: Tensor
    for_metrics: tuple[Tensor, ...] = ()


class Recipe(LightningModule):
    """Trains `self.model` with AdamW, and scores it. A subclass says what the loss is."""

    def __init__(
        self, model: nn.Module, config: RunConfig, metrics: MetricCollection | None = None
    ) -> None:
        super().__init__()
        self.model, self.config = model.train(), config
        self.metrics = metrics or MetricCollection({})
        self.batches = CatMetric(nan_strategy="disable").set_dtype(torch.float64)
        self.score: Score | None = None
        self.curve: list[float] = []

    def predict(self, batch: Batch) -> Prediction:
        raise NotImplementedError

    def training_loss(self, batch: Batch) -> Tensor:
        prediction = self.predict(batch)
        return prediction.loss / prediction.terms.clamp(min=1)

    def derived_metrics(self, loss: float) -> dict[str, float]:
        return {}

    def before_training(self, batches: list[Batch]) -> None:
        """Change the float model in ways that leave its function as it is."""

    def configure_model(self) -> None:
        """Under FSDP2, shard each repeated block and then the rest."""
        if self.device_mesh is None or isinstance(self.model, FSDPModule):
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            raise ValueError("tensor parallelism is not supported; set tensor_parallel_size to 1")
        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        inner = {held for outer in lists for block in outer for held in block.modules()}
        for block in (
            *(block for outer in lists if outer not in inner for block in outer),
            self.model,
        ):
            fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Dropout then repeats after a resume.
        with seeded(self.device, self.config.seed, self.global_rank, batch_idx):
            loss = self.training_loss(batch)
        self.curve.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, numbered: tuple[int, Batch], _: int) -> None:
        number, batch = numbered
        with seeded(self.device, self.config.seed, max(number, 0)):
            loss, count, for_metrics = self.predict(batch)
        row = torch.tensor(
            [[number, float(loss / count.clamp(min=1)), float(count)]], dtype=torch.float64
        )
        self.batches.update(row.to(self.device))
        if number >= 0:
            self.metrics.update(*for_metrics)

    def on_validation_epoch_end(self) -> None:
        rows = sorted(row for row in self.batches.compute().view(-1, 3).tolist() if row[0] >= 0)
        metrics = {name: float(value) for name, value in self.metrics.compute().items()}
        self.score = Score([row[1] for row in rows], [row[2] for row in rows], metrics)
        metrics |= self.derived_metrics(self.score.loss)
        self.batches.reset()
        self.metrics.reset()

    def configure_optimizers(self) -> Any:
        config = self.config
        trained = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        # Lightning refuses to clip the gradients of a fused optimizer under mixed precision.
        fused = "mixed" not in self.trainer.precision
        optimizer = torch.optim.AdamW(groups, config.learning_rate, betas=(0.9, 0.95), fused=fused)
        share = share_of_peak(config.schedule, config.steps, config.warmup)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["curve"] = list(self.curve)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curve = list(checkpoint["curve"])


class Task(ABC):
    """A recipe's data and its model. Building one checks the input, and is quick to fail.

    Attributes:
        metric: The name of the figure that tables show beside the loss.
        identity: What the result depends on beyond the settings, such as digests of the data.
    """

    metric: str
    training: Examples | None
    held_out: Examples
    identity: dict[str, Any]
    tokenizer: Any = None

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.pretrained: dict[str, dict[str, Tensor]] = {}

    @abstractmethod
    def build(self, config: RunConfig) -> Recipe:
        """A new float module."""

    def skeleton(self, config: RunConfig) -> nn.Module:
        """The model's layers, without the cost of loading its weights."""
        return self.build(config).model

    def calibration_batches(self, config: RunConfig) -> list[Batch]:
        """From the training data where there is some, so that held-out data stays unseen."""
        if not (config.train or config.eval):
            raise ValueError(
                "the spec stores an amax, so it needs data to calibrate on; give --train"
            )
        examples = self.training or self.held_out
        return list(
            TrainingBatches(examples, config.batch_size, config.calibration_batches, config.seed)
        )

    def evaluation_batches(self, rank: int = 0, ranks: int = 1) -> EvaluationBatches:
        config = self.config
        return EvaluationBatches(self.held_out, config.batch_size, config.eval_batches, rank, ranks)


def file_stamps(*names: str | None) -> str:
    """A digest that changes when a model in a local folder or file is saved again."""
    paths = [Path(name).expanduser() for name in names if name]
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    return digest(
        [
            (f.name, f.stat().st_size, f.stat().st_mtime_ns)
            for f in files
            if f.is_file() and not _is_ours(f)
        ]
    )


def _is_ours(file: Path) -> bool:
    """A run may have its folder where the model has."""
    return file.name in (".lock", "run.json", "scores.json", "result.json", CURVE) or file.match(
        "rules*.yaml"
    )


def merged(model: Any) -> nn.Module:
    """The model to export: any LoRA adapters are folded into its weights."""
    return model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
