"""The LightningModule that trains and scores the model of any task."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import CatMetric, Metric, MetricCollection

import qat
from qat.utils import seeded
from qat_recipes.run.accumulation import StepMean
from qat_recipes.run.data import held_out_batches
from qat_recipes.run.fidelity import Reference, divergence_and_agreement, window_losses
from qat_recipes.run.layout import DataRank
from qat_recipes.run.recomputation import checkpointing
from qat_recipes.run.sharding import is_sharded, move_buffers
from qat_recipes.tasks import Prediction, Task
from qat_recipes.tasks.base import ClassPrediction
from qat_recipes.tasks.schedules import share_of_peak


@dataclass(frozen=True)
class Score:
    """A held-out result. The batches' own losses let two scores be compared in pairs.

    Attributes:
        batch_kl: With `batch_agreement`, each batch's mean against a float model, if there was one.
        window_losses: The mean loss of each sequence that has one, for a task with such logits.
    """

    batch_losses: list[float]
    batch_weights: list[float]
    metrics: dict[str, float]
    batch_kl: list[float] = field(default_factory=list)
    batch_agreement: list[float] = field(default_factory=list)
    window_losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not any(self.batch_weights):
            raise ValueError("no held-out token has a loss; evaluate on more batches")

    @property
    def loss(self) -> float:
        """The mean over all the terms of all the batches."""
        return weighted_mean(self.batch_losses, self.batch_weights)


def weighted_mean(values: list[float], weights: list[float]) -> float:
    """The mean of the batches' means. One with no terms does not count, whatever its value."""
    pairs = zip(values, weights, strict=True)
    return sum(value * weight for value, weight in pairs if weight) / (sum(weights) or math.nan)


class TaskModule(LightningModule):
    """A task with one of its models.

    Attributes:
        is_narrowed: Whether the model has been put in 16 bits, to be scored.
        score: The result of the last validation.
        cache: If set, validation casts each weight once, and keeps it until this closes.
        history: The held-out losses that were measured during training, with their steps.
        reference: If set, validation compares the model's logits with this one's.
        while_training: Holds the task's `training_context` from the first step, until this closes.
    """

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model.train()
        self.metrics = MetricCollection({})
        for name, metric in task.metrics().items():  # one by one, or they would be sorted
            self.metrics.add_metrics({name: metric})
        # Rows that start with the number of a held-out batch.
        self.batches, self.comparisons, self.windows = (
            CatMetric(nan_strategy="disable").set_dtype(torch.float64) for _ in range(3)
        )
        self.is_narrowed = False
        self.reference: Reference | None = None
        self.score: Score | None = None
        self.cache: ExitStack | None = None
        self.history: list[dict[str, Any]] = []
        self._curve: list[float] = []
        self._unread: list[Tensor] = []
        self._step_mean = StepMean()
        self.while_training = ExitStack()
        self._unsaved = {f"model.{key}" for key in task.rebuilt_keys(model)}

    @property
    def curve(self) -> list[float]:
        """The training loss of each batch. Reading it waits for the device."""
        if self._unread:
            self._curve += torch.stack(self._unread).flatten().tolist()
            self._unread.clear()
        return self._curve

    def cpu(self) -> Self:
        """Lightning calls this after each stage, and the next one would copy the weights back."""
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Given only a device, it leaves a sharded model's weights where FSDP2 has put them."""
        if not (is_sharded(self.model) and not kwargs and isinstance(args[0], torch.device)):
            return super().to(*args, **kwargs)
        model, self.model = self.model, nn.Identity()
        try:
            move_buffers(model, args[0])
            return super().to(*args)
        finally:
            self.model = model

    def predict(self, batch: Any, in_chunks: bool = False) -> Prediction:
        """The task's prediction for a batch, by `predict` or `predict_in_chunks`."""
        method = self.task.predict_in_chunks if in_chunks else self.task.predict
        prediction = method(self.model, batch)
        if not isinstance(prediction, Prediction):
            raise TypeError(
                f"{type(self.task).__name__}.predict must return a qat_recipes.tasks.Prediction; "
                f"got {type(prediction).__name__}"
            )
        return prediction

    def configure_model(self) -> None:
        """In a sharded run, shard any model that was built whole."""
        for model in (self.model, *([self.reference.model] if self.reference else [])):
            if self.task.shard is not None:
                self.task.shard(model)

    def configure_optimizers(self) -> Any:
        settings = self.task.settings
        trained = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        # Lightning refuses to clip the gradients of a fused optimizer under mixed precision.
        optimizer = self.task.build_optimizer(groups, fused="mixed" not in self.trainer.precision)
        share = share_of_peak(settings.schedule, settings.steps, settings.warmup)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_fit_start(self) -> None:
        self.task.on_fit_start(self.device)

    def on_train_start(self) -> None:
        self.while_training.enter_context(self.task.training_context(self.model))
        if self.task.settings.activation_checkpointing:
            self.while_training.enter_context(checkpointing(self.model))

    def on_train_end(self) -> None:
        # Lightning would copy the optimizer's state to the CPU, where nothing reads it.
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()
            optimizer.state.clear()

    def on_fit_end(self) -> None:
        self.task.on_fit_end()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # Dropout then repeats after a resume.
        rank = DataRank.of(self.trainer).number
        with seeded(self.device, self.task.settings.seed, rank, batch_idx):
            result = self.task.training_loss(self.model, batch)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"{type(self.task).__name__}.training_loss must return the mean loss and its "
                f"number of terms; got {type(result).__name__}"
            )
        loss, terms = result
        self._unread.append(loss.detach())
        # With `prog_bar`, Lightning would read it at once. `StopTraining` gives it to the bar.
        self.log("loss", loss, batch_size=1)
        return self._step_mean.weighted(self, loss, terms, batch_idx)

    def on_validation_start(self) -> None:
        for metric in (self.batches, self.comparisons, self.windows, self.metrics):
            metric.reset()
        if self.reference and self.reference.model is not self.model:
            other = self.reference.model.eval()
            if is_sharded(other):
                move_buffers(other, self.device)
            else:
                other.to(self.device)
        if self.cache is not None:  # only now is the model on its device, or sharded
            self.cache.enter_context(qat.cached_weights(self.model))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        rank = DataRank.of(self.trainer)
        number = batch_idx * rank.among + rank.number
        # A row that is numbered past the last batch does not count.
        row = held_out_batches(self.task) if rank.is_replica else number
        unchanged = copy.deepcopy(batch) if self.reference else None  # `predict` may change it
        with seeded(self.device, self.task.settings.seed, number):
            prediction = self.predict(batch, in_chunks=True)
        self._add(self.batches, row, prediction.mean_loss, prediction.terms)
        if row < held_out_batches(self.task):
            self.metrics.update(*prediction.metric_inputs)
        # One that a subclass has made with `_replace` has no logits.
        if not (isinstance(prediction, ClassPrediction) and hasattr(prediction, "labels")):
            return
        if prediction.labels.dim() > 1:
            places = torch.arange(len(prediction.labels), device=self.device)
            self._add(self.windows, row, places, *window_losses(prediction))
        if self.reference:
            with seeded(self.device, self.task.settings.seed, number):
                wanted = self.reference.predict(self.task, unchanged)
            self._add(self.comparisons, row, *divergence_and_agreement(prediction, wanted))

    def _add(self, table: Metric, *columns: Any) -> None:
        zero = torch.zeros(1, dtype=torch.float64, device=self.device)
        table.update(torch.stack(torch.broadcast_tensors(*(zero + x for x in columns)), 1))

    def _rows(self, table: Metric, width: int) -> list[list[float]]:
        """Those of all the ranks, in order, less any batch that a rank repeated."""
        rows = table.compute().view(-1, width).tolist() if table.update_called else []
        total = held_out_batches(self.task)
        return [row[1:] for row in sorted(rows) if row[0] < total]

    def on_validation_epoch_end(self) -> None:
        rows, compared = self._rows(self.batches, 3), self._rows(self.comparisons, 3)
        windows = [loss / terms for _, loss, terms in self._rows(self.windows, 4) if terms]
        computed = self.metrics.compute()
        if several := [name for name, value in computed.items() if value.numel() != 1]:
            raise ValueError(f"the metric {several[0]!r} must give one number, and gives several")
        metrics = {name: float(value) for name, value in computed.items()}
        losses, weights = ([row[i] for row in rows] for i in (0, 1))
        divergences, agreements = ([row[i] for row in compared] for i in (0, 1))
        self.score = Score(losses, weights, metrics, divergences, agreements, windows)
        metrics |= self.task.derived_metrics(self.score.loss)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """What the task has rebuilt may be absent. A run that has stored it goes on doing so."""
        self._unsaved -= set(state_dict)
        own = self.state_dict() if self._unsaved else {}
        rebuilt = {key: own[key] for key in self._unsaved}
        return super().load_state_dict(rebuilt | state_dict if own else state_dict, strict, assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in self._unsaved:
            checkpoint["state_dict"].pop(key, None)
        checkpoint["curve"], checkpoint["history"] = list(self.curve), list(self.history)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._curve, self.history = list(checkpoint["curve"]), list(checkpoint.get("history", []))
