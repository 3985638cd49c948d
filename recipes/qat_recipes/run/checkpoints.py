"""A run's checkpoints."""

import zipfile
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from qat._utils import atomic


def newest_checkpoint(folder: Path) -> Path | None:
    newest = max(folder.glob("step-*.ckpt"), key=lambda path: int(path.stem[5:]), default=None)
    if newest is not None and newest.is_file() and not zipfile.is_zipfile(newest):
        raise ValueError(f"{newest} is cut short or damaged; delete it to train again")
    return newest


class Checkpoints(Checkpoint):
    """Keeps the newest checkpoint, and removes an earlier one only once the next is whole."""

    def __init__(self, folder: Path, every: int) -> None:
        self.folder, self.every = folder, every

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, stepped = trainer.global_step, (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if not stepped or (step % self.every and step < trainer.max_steps):
            return
        draft, path = self.folder / "partial", self.folder / f"step-{step}.ckpt"
        if trainer.is_global_zero:
            atomic.remove(draft)
        trainer.strategy.barrier()
        trainer.save_checkpoint(draft)
        if trainer.is_global_zero:
            atomic.publish(draft, path)
            for earlier in set(self.folder.glob("step-*.ckpt")) - {path}:
                atomic.remove(earlier)
        trainer.strategy.barrier()
