"""Batches that depend only on the seed and the step, so that a run can resume anywhere."""

from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from qat_recipes.run.loading import Batches, Loader, worker_count
from qat_recipes.tasks import Task


class TaskData(LightningDataModule):
    """A task's data. The ranks split among them the batches that one process would take."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def train_dataloader(self) -> Loader:
        settings, trainer = self.task.settings, self.trainer
        assert trainer is not None
        examples = self.task.training_data
        # After pretraining, the data goes on from a new shuffle and does not repeat its start.
        order = _Shuffled(
            len(examples), settings.batch_size, settings.seed + 2**32 * settings.pretrain_steps
        )
        count = settings.steps * trainer.accumulate_grad_batches
        return self._loader(Batches(self.task, examples, order), count)

    def val_dataloader(self) -> Loader:
        """Every example once, in order.

        Sharded layers need every rank to take as many batches, so a rank that runs out repeats
        the first batch, which is then not counted.
        """
        examples, size = self.task.held_out_data, self.task.settings.batch_size
        total, trainer = held_out_batches(self.task), self.trainer
        assert trainer is not None
        order = partial(_in_order, len(examples), size, total)
        return self._loader(Batches(self.task, examples, order), -(-total // trainer.world_size))

    def _loader(self, batches: Batches, count: int) -> Loader:
        """This rank's `count` batches."""
        assert self.trainer is not None
        ranks, device = self.trainer.world_size, self.trainer.strategy.root_device
        numbers = range(self.trainer.global_rank, count * ranks, ranks)
        workers = worker_count(self.task.settings, device)
        return Loader(batches, numbers, workers, pinned=device.type == "cuda")


def held_out_batches(task: Task) -> int:
    """How many held-out batches count."""
    batches = -(-len(task.held_out_data) // task.settings.batch_size)
    return min(batches, task.settings.eval_batches or batches)


def first_held_out_batches(task: Task, count: int) -> list[Any]:
    """The first batches that a score takes: `count` of them, or all if there are fewer."""
    examples, total = task.held_out_data, min(count, held_out_batches(task))
    order = partial(_in_order, len(examples), task.settings.batch_size, total)
    return [Batches(task, examples, order)[number] for number in range(total)]


def calibration_batches(task: Task, size: int, count: int) -> list[Any]:
    """`count` batches of `size` examples, which follow one order whatever the size is.

    They come from the training data where there is some, so that held-out data stays unseen.
    """
    settings = task.settings
    if not (settings.train or settings.eval):
        raise ValueError("the spec stores an amax, so it needs data to calibrate on; give --train")
    examples = task.training_data if settings.train else task.held_out_data
    batches = Batches(task, examples, _Shuffled(len(examples), size, settings.seed))
    return [batches[number] for number in range(count)]


def _in_order(examples: int, size: int, batches: int, number: int) -> list[int]:
    start = number * size if number < batches else 0
    return list(range(start, min(start + size, examples)))


class _Shuffled:
    """The indices of each batch, from passes over the examples that are each shuffled anew."""

    def __init__(self, examples: int, size: int, seed: int) -> None:
        self.examples, self.size, self.seed = examples, size, seed
        self.epoch, self.order = -1, np.arange(0)

    def __call__(self, number: int) -> list[int]:
        return [self._at(i) for i in range(number * self.size, (number + 1) * self.size)]

    def _at(self, position: int) -> int:
        epoch, place = divmod(position, self.examples)
        if epoch != self.epoch:
            self.order = np.random.default_rng([self.seed, epoch]).permutation(self.examples)
            self.epoch = epoch
        return int(self.order[place])
