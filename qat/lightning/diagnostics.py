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
    All are counted on the device and read together, once for each log.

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
        self._codes: list[tuple[str, Packed | None]] = []
        self._step: int | None = None  # the step that is being watched

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._step is not None or trainer.global_step % self.every_n_steps:
            return
        self._step, self._codes = trainer.global_step, _weight_codes(trainer, pl_module)
        for name, layer in quantized_layers(pl_module).items():
            for quantizer in layer.quantizers:
                observer = partial(self._observe, name, quantizer.role)
                self._observers.enter_context(quantizer.observed(observer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._step in (None, trainer.global_step):
            return
        found = {
            f"qat/{kind}/{where}": metric.compute().to(pl_module.device)
            for kind, metrics in self._metrics.items()
            for where, metric in metrics.items()
        }
        found |= self._flips(trainer, pl_module)
        values = torch.stack(list(found.values())).tolist() if found else []
        self.latest = dict(zip(found, values, strict=True))
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, self._step)
        self._stop()

    def on_train_end(self, *_: Any) -> None:
        self._stop()

    def on_exception(self, *_: Any) -> None:
        self._stop()

    def _flips(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Tensor]:
        names = dict.fromkeys(name for name, _ in self._codes)
        if not names:
            return {}
        for (name, before), (_, after) in zip(
            self._codes, _weight_codes(trainer, pl_module), strict=True
        ):
            if before is not None:
                self._metric("flips", name, before.codes.device).update(before, after)
        own = self._metrics["flips"]
        zero = torch.zeros((), dtype=torch.float64, device=pl_module.device)
        rates = torch.stack([own[n].compute().to(zero) if n in own else zero for n in names])
        rates = trainer.strategy.reduce(rates, reduce_op="sum")
        return {f"qat/flips/{name}/weight": rate for name, rate in zip(names, rates, strict=True)}

    def _stop(self) -> None:
        self._observers.close()
        self._step, self._codes = None, []
        self._metrics.clear()

    def _observe(
        self, layer: str, role: str, original: Tensor, cast: Tensor, clipped: Tensor
    ) -> None:
        where = f"{layer}/{role}", original.device
        self._metric("sqnr", *where).update(original, cast)
        self._metric("flushed", *where).update(original, cast)
        self._metric("clipped", *where).update(clipped)

    def _metric(self, kind: str, where: str, device: torch.device) -> Any:
        if where not in self._metrics[kind]:
            # Ranks may run different layers, so a collective here could hang.
            with device:
                self._metrics[kind][where] = _KINDS[kind](sync_on_compute=False)
        return self._metrics[kind][where]


def _weight_codes(trainer: Trainer, pl_module: LightningModule) -> list[tuple[str, Packed | None]]:
    """Each layer's codes go to one rank, since those of a sharded model may not fit on a device."""
    owners = {name: i % trainer.world_size for i, name in enumerate(quantized_layers(pl_module))}
    # The same random numbers before and after the step, and none taken from training.
    with torch.no_grad(), seeded(pl_module.device, 0):
        return [
            (weight.name, weight.pack() if owners[weight.name] == trainer.global_rank else None)
            for weight in quantized_weights(pl_module)
        ]
