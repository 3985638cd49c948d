"""A run's checkpoints."""

import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

from qat.utils import remove, replacing
from qat_recipes import ranks
from qat_recipes.ranks.files import await_file
from qat_recipes.run import restoring
from qat_recipes.run.integrity import check_checkpoint, seal
from qat_recipes.run.sharded_checkpoints import write_shards
from qat_recipes.run.stopping import DivergedError, StopTraining, on_any_rank
from qat_recipes.tasks import Settings


class StepCheckpoint(Checkpoint):
    """Keeps the newest finite checkpoint, from once in `every` optimizer steps and the last."""

    def __init__(self, folder: Path, every: int) -> None:
        self.folder, self.every, self.step = folder, every, 0
        self._optimizer: dict[str, Any] | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[restoring.TRAINED] = restoring.trained_names(module, trainer.optimizers[0])

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._optimizer = checkpoint.get(restoring.OPTIMIZER)
        loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
        # If the run now has more steps, its batches go on and do not start another epoch.
        progress = loop["epoch_loop.batch_progress"]
        progress["is_last_batch"] &= step >= trainer.max_steps
        # On other devices, each takes another number of batches in a step.
        taken = step * trainer.accumulate_grad_batches
        for counts in (progress["total"], progress["current"]):
            counts |= {name: count + taken - counts["ready"] for name, count in counts.items()}
        loop["state_dict"]["combined_loader"] = [{"taken": taken}]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._optimizer is not None:
            restoring.restore_optimizer(module, trainer.optimizers[0], self._optimizer)
            self._optimizer = None
        # The stored rate is that of the schedule as it was then, which may have ended at zero.
        for config in trainer.lr_scheduler_configs:
            schedule: Any = config.scheduler
            groups = schedule.optimizer.param_groups
            for group, peak, share in zip(
                groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
            ):
                group["lr"] = peak * share(schedule.last_epoch)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        # Not amid accumulation, whose gradients are not saved.
        if step != self.step and (step % self.every == 0 or step == trainer.max_steps):
            self.save(trainer)

    def save(self, trainer: Trainer) -> Path:
        """Write a checkpoint in the place of the earlier ones, and return its path."""
        step = trainer.global_step
        if any(on_any_rank(trainer, _not_finite(trainer.lightning_module))):
            raise DivergedError(f"training diverged: the weights after step {step} are not finite")
        path = self.folder / f"step-{step}.ckpt"
        if isinstance(trainer.strategy, ModelParallelStrategy):
            _take_first_ranks_buffers(trainer.lightning_module)
            _save_shards(partial(trainer.save_checkpoint, weights_only=False), path)
        else:
            trainer.save_checkpoint(path, weights_only=False)
        ranks.on_first(lambda: self._remove_all_but(path))
        return path

    def _remove_all_but(self, path: Path) -> None:
        for earlier in set(self.folder.iterdir()) - {path}:
            if earlier.match("step-*.ckpt") or earlier.match("*partial"):
                remove(earlier)


def save_weights(module: LightningModule, path: Path, is_sharded: bool) -> None:
    """The checkpoint of a model that took no steps, and so has no optimizer."""
    ranks.on_first(lambda: path.parent.mkdir(exist_ok=True))
    checkpoint = {"state_dict": module.state_dict()}
    if is_sharded:
        _save_shards(partial(write_shards, checkpoint), path)
    else:
        AtomicCheckpointIO().save_checkpoint(checkpoint, path)


def _save_shards(write: Callable[[Path], None], path: Path) -> None:
    """All ranks write into a draft, which takes its name only when they have finished."""
    with ExitStack() as on_first_rank:

        def begin() -> str:
            draft = on_first_rank.enter_context(replacing(path))
            return str(draft.relative_to(path.parent.resolve()))

        def publish() -> None:
            if draft.is_dir():
                seal(draft)
            on_first_rank.close()

        draft = path.parent / ranks.on_first(begin)
        await_file(draft.parent)
        write(draft)  # the first rank ends last
        ranks.on_first(publish)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer builds the file in memory, and its reader takes no sharded one."""

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = restoring.read_checkpoint(Path(path))
        weights = checkpoint["state_dict"]
        weights.update({name: restoring.whole(value) for name, value in weights.items()})
        return checkpoint

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


def safeguards(settings: Settings, folder: Path | None) -> list[Callback]:
    """The callbacks that keep training's work safe, in `folder` if there is one."""
    every = settings.checkpoint_every or min(max(settings.steps // 5, 10), 500)
    if folder is None:
        return [StopTraining(every)]
    checkpoint = StepCheckpoint(folder, every)
    return [StopTraining(every, checkpoint.save), checkpoint]


def saved_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints that were written to their end, by step. They are not checked."""
    steps = {path.stem.removeprefix("step-"): path for path in folder.glob("step-*.ckpt")}
    # A sharded checkpoint is a folder, in which meta.pt is written last.
    return {
        int(step): path
        for step, path in steps.items()
        if step.isdecimal() and (path.is_file() or zipfile.is_zipfile(path / "meta.pt"))
    }


def newest_checkpoint(folder: Path) -> Path | None:
    """The last checkpoint that the first rank finds, checked for damage and for code; or None."""
    names = ranks.on_first(lambda: [path.name for _, path in sorted(saved_steps(folder).items())])
    if not names:
        return None
    await_file(newest := folder / names[-1])
    check_checkpoint(newest)
    return newest


@torch.no_grad()
def _take_first_ranks_buffers(module: LightningModule) -> None:
    """As under DDP. FSDP2 leaves each rank its own batch norm statistics, and stores any one's."""
    stored = module.state_dict().keys()
    for key, x in module.named_buffers():
        if key in stored and not isinstance(x, DTensor):
            torch.distributed.broadcast(values := x.to(module.device).contiguous(), 0)
            x.copy_(values)


def _not_finite(module: LightningModule) -> torch.Tensor:
    """One flag, of this rank's share. A buffer may be a mask, which holds infinities on purpose."""

    def local(x: torch.Tensor) -> torch.Tensor:
        return x.to_local() if isinstance(x, DTensor) else x

    flags = [~local(p).isfinite().all() for p in module.parameters() if p.requires_grad]
    flags += [local(buffer).isnan().any() for buffer in module.buffers()]
    return torch.stack([flag.to(module.device) for flag in flags]).any(0, keepdim=True)
