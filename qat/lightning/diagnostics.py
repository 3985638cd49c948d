"""`CastDiagnostics`: logs what each layer's casts do."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from qat._utils.seeding import seeded
from qat.exporting.weights import quantized_weights
from qat.layers.base import quantized_layers
from qat.metrics import SQNR, ClippedShare, FlipRate, FlushedShare
from qat_kernels import Packed
from qat_kernels.checks import integer

_KINDS: dict[str, Any] = {
    "sqnr": SQNR,
    "clipped": ClippedShare,
    "flushed": FlushedShare,
    "flips": FlipRate,
}


class CastDiagnostics(Callback):
    """Logs `qat/METRIC/LAYER/ROLE` on every nth optimizer step, and does nothing on the others.

    The metrics are `sqnr`, `clipped` and `flushed` for each cast that runs, and `flips` for each
    weight: the share of its codes that this step changed. They describe the first rank's batch.

    Args:
        every_n_steps: The n.

    Attributes:
        latest: What was last logged.
    """

    def __init__(self, every_n_steps: int = 50) -> None:
        self.every_n_steps = integer("every_n_steps", every_n_steps, 1)
        self.latest: dict[str, float] = {}
        self._observers = ExitStack()
        self._metrics: dict[str, dict[str, Metric]] = defaultdict(dict)
        self._codes: list[tuple[str, Packed]] = []
        self._step: int | None = None  # the step that is being watched

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._step is not None or trainer.global_step % self.every_n_steps:
            return
        self._step, self._codes = trainer.global_step, _weight_codes(pl_module)
        for name, layer in quantized_layers(pl_module).items():
            for quantizer in layer.quantizers:
                observer = partial(self._observe, name, quantizer.role)
                self._observers.enter_context(quantizer.observed(observer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._step in (None, trainer.global_step):
            return
        for (name, before), (_name, after) in zip(
            self._codes, _weight_codes(pl_module), strict=True
        ):
            self._metric("flips", f"{name}/weight").update(before, after)
        self.latest = {
            f"qat/{kind}/{where}": float(metric.compute())
            for kind, metrics in self._metrics.items()
            for where, metric in metrics.items()
        }
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, self._step)
        self._stop()

    def on_train_end(self, *_: Any) -> None:
        self._stop()

    def on_exception(self, *_: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        self._observers.close()
        self._step, self._codes = None, []
        self._metrics.clear()

    def _observe(
        self, layer: str, role: str, original: Tensor, cast: Tensor, clipped: Tensor
    ) -> None:
        self._metric("sqnr", f"{layer}/{role}").update(original, cast)
        self._metric("flushed", f"{layer}/{role}").update(original, cast)
        self._metric("clipped", f"{layer}/{role}").update(clipped)

    def _metric(self, kind: str, where: str) -> Any:
        if where not in self._metrics[kind]:
            # Ranks may run different layers, so a collective here could hang.
            self._metrics[kind][where] = _KINDS[kind](sync_on_compute=False)
        return self._metrics[kind][where]


def _weight_codes(pl_module: LightningModule) -> list[tuple[str, Packed]]:
    # The same random numbers before and after the step, and none taken from training.
    with torch.no_grad(), seeded(pl_module.device, 0):
        return [(weight.name, weight.pack().to("cpu")) for weight in quantized_weights(pl_module)]
