"""Stopping a run that has diverged or been told to stop, so that it never passes for finished."""

import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor


class DivergedError(ValueError):
    """Training has given NaN or Inf."""


class Stopped(SystemExit):
    """A signal has ended the work. The exit status is the one that a shell would report."""

    def __init__(self, number: int, note: str = "") -> None:
        super().__init__(128 + number)
        self.message = f"stopped by {signal.Signals(number).name}{note}"


def stop_now(number: int, _: Any) -> NoReturn:
    """A signal handler."""
    raise Stopped(number)


def on_signal(number: int, handler: Any) -> Any:
    """Set a signal's handler where Python allows it, and return the earlier one."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.signal(number, handler) if is_main else None


def on_any_rank(trainer: Trainer, flags: Tensor) -> list[bool]:
    """Whether each flag is set on some rank. All must stop together, or the others would hang."""
    own = flags.to(trainer.strategy.root_device, torch.float32)
    return (trainer.strategy.reduce(own, reduce_op="sum") > 0).tolist()


class StopScoring(Callback):
    """Lightning answers SIGTERM with exit status 0, or not at all. It restores the handlers."""

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        on_signal(signal.SIGTERM, stop_now)


class StopTraining(Callback):
    """Stops on a loss that is not finite. On a signal, ends the step and calls `save`.

    Reading a loss waits for the device, so they are read together: at each log, before each
    checkpoint, which comes once in `every` steps, and at the end.
    """

    def __init__(self, every: int, save: Callable[[Trainer], Any] | None = None) -> None:
        self.every, self.save, self.received, self.step = every, save, 0, 0
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        on_signal(signal.SIGTERM, self._note)
        if self.save and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            on_signal(signal.SIGINT, self._note)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.losses.append(outputs["loss"])
        if (step := trainer.global_step) == self.step:
            return  # amid accumulation, whose gradients no checkpoint holds
        signalled = bool(self.received)
        if trainer.world_size > 1:  # Lightning then waits before each batch in any case
            (signalled,) = on_any_rank(trainer, torch.tensor([signalled]))
        periods = self.every, trainer.max_steps, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if signalled or step == 1 or any(period and step % period == 0 for period in periods):
            self._read_losses(trainer, module)
        if signalled:
            note = f", after saving {self.save(trainer)}" if self.save else ""
            raise Stopped(self.received or signal.SIGTERM, note)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        on_signal(signal.SIGTERM, stop_now)
        if self.received:
            raise Stopped(self.received)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step < trainer.max_steps:
            raise ValueError(
                f"one of trainer.callbacks ended training at step {trainer.global_step} of "
                f"{trainer.max_steps}; set the length with --steps"
            )

    def _read_losses(self, trainer: Trainer, module: Any) -> None:
        failed = on_any_rank(trainer, ~torch.stack(self.losses).flatten().isfinite())
        curve, self.losses = module.curve, []
        if any(failed):
            later = len(failed) - 1 - failed.index(True)
            del curve[len(curve) - later :]
            step = trainer.global_step - later // trainer.accumulate_grad_batches
            raise DivergedError(f"training diverged: the loss of step {step} is not finite")
        trainer.progress_bar_metrics["loss"] = curve[-1]

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:  # a second Ctrl-C does not wait
            stop_now(number, frame)
        self.received = number
