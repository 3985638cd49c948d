"""Batches that depend only on the seed and the step, so that a run can resume anywhere."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import ConcatDataset

from qat_recipes.run.accumulation import StepSplit
from qat_recipes.run.layout import DataRank
from qat_recipes.run.loading import Batches, Loader, worker_count
from qat_recipes.tasks import Task


class TaskData(LightningDataModule):
    """A task's data. The ranks split among them the batches that one process would take."""

    def __init__(self, task: Task, split: StepSplit | None = None) -> None:
        super().__init__()
        self.task, self.split = task, split

    def train_dataloader(self) -> Loader:
        settings, split = self.task.settings, self.split
        assert self.trainer is not None
        assert split is not None
        # After pretraining, the data goes on from a new shuffle and does not repeat its start.
        seed = settings.seed + 2**32 * settings.pretrain_steps
        rank = DataRank.of(self.trainer).number
        numbers = [split.number(rank, n) for n in range(settings.steps * split.accumulation)]
        return self._loader(_training_batches(self.task, split.size, seed), numbers)

    def is_filler(self, index: int) -> bool:
        """Whether this rank's training batch `index` is to have no weight."""
        assert self.trainer is not None
        assert self.split is not None
        return self.split.is_filler(DataRank.of(self.trainer).number, index)

    def val_dataloader(self) -> Loader:
        """Every example once, in order.

        Sharded layers need every rank to take as many batches, so a rank that runs out repeats
        the first batch, which is then not counted.
        """
        examples, size = self.task.held_out_data, self.task.settings.batch_size
        total, trainer = held_out_batches(self.task), self.trainer
        assert trainer is not None
        order = partial(_in_order, len(examples), size, total)
        rank = DataRank.of(trainer)
        numbers = range(rank.number, -(-total // rank.among) * rank.among, rank.among)
        return self._loader(Batches(self.task, examples, order), numbers)

    def _loader(self, batches: Batches, numbers: Sequence[int]) -> Loader:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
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
    if settings.train or task.generated_data is not None:
        batches = _training_batches(task, size, settings.seed)
    elif settings.eval:
        examples = task.held_out_data
        batches = Batches(task, examples, _Shuffled(len(examples), size, settings.seed))
    else:
        raise ValueError("the spec stores an amax, so it needs data to calibrate on; give --train")
    return [batches[number] for number in range(count)]


def _training_batches(task: Task, size: int, seed: int) -> Batches:
    if (written := task.generated_data) is None:
        return Batches(task, task.training_data, _Shuffled(len(task.training_data), size, seed))
    share = task.settings.share_to_generate() if task.settings.train else 1.0
    given: Any = task.training_data if share < 1 else []
    order = partial(_mixed, len(written), share, _Shuffled(len(given), 1, seed), size)
    return Batches(task, ConcatDataset([written, given]), order)


def _mixed(written: int, share: float, given: "_Shuffled", size: int, number: int) -> list[int]:
    """The model's own rows in their order, spread evenly among the given ones, which follow."""
    indices = []
    for position in range(number * size, (number + 1) * size):
        before = math.ceil(position * share)
        is_written = math.ceil((position + 1) * share) > before
        indices.append(before % written if is_written else written + given(position - before)[0])
    return indices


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
