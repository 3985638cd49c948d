"""A run's checkpoints."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from qat.utils import remove, replacing
from qat_recipes.tasks import Settings


class StepCheckpoint(ModelCheckpoint):
    """Keeps the newest checkpoint, from once in `every` optimizer steps and from the last."""

    def __init__(self, folder: Path, every: int) -> None:
        super().__init__(
            folder,
            "step-{step}",
            auto_insert_metric_name=False,
            every_n_train_steps=1,
            enable_version_counter=False,
        )
        self.folder, self.every = folder, every

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # After a resume Lightning would also save amid accumulation, whose gradients are not saved.
        step, stepped = trainer.global_step, (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if stepped and (step % self.every == 0 or step == trainer.max_steps):
            super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)
            trainer.strategy.barrier()
            if trainer.is_global_zero:
                # Lightning keeps the one that it resumed from, and what a killed save left.
                for earlier in set(self.folder.iterdir()) - {self.folder / f"step-{step}.ckpt"}:
                    if earlier.match("step-*.ckpt") or earlier.match("*partial"):
                        remove(earlier)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves a file from the temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


def safeguards(settings: Settings, folder: Path | None) -> list[Callback]:
    """The callbacks that keep training's work safe, in `folder` if there is one."""
    every = settings.checkpoint_every or min(max(settings.steps // 5, 10), 500)
    return [] if folder is None else [StepCheckpoint(folder, every)]


def newest_checkpoint(folder: Path) -> Path | None:
    """The last checkpoint that was written to its end, or None."""
    # A sharded checkpoint is a folder, in which meta.pt is written last.
    whole = [
        path
        for path in folder.glob("step-*.ckpt")
        if path.is_file() or zipfile.is_zipfile(path / "meta.pt")
    ]
    newest = max(whole, key=lambda path: int(path.stem.removeprefix("step-")), default=None)
    if newest is not None and newest.is_file() and not zipfile.is_zipfile(newest):
        raise ValueError(f"{newest} is cut short or damaged; delete it to train again")
    return newest
