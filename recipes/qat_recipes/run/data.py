"""Batches that depend only on the seed and the step, so that a run can resume anywhere."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Sampler

from qat.utils import seeded
from qat_recipes.tasks import Task


class TaskData(LightningDataModule):
    """A task's data. The ranks split among them the batches that one process would take."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def train_dataloader(self) -> DataLoader:
        settings, trainer = self.task.settings, self.trainer
        assert trainer is not None
        examples = self.task.training_data
        # After pretraining, the data goes on from a new shuffle and does not repeat its start.
        order = _shuffled(
            len(examples), settings.batch_size, settings.seed + 2**32 * settings.pretrain_steps
        )
        count = settings.steps * trainer.accumulate_grad_batches
        return _Loader(self.task, examples, order, count, trainer.global_rank, trainer.world_size)

    def val_dataloader(self) -> DataLoader:
        """Every example once, in order.

        Sharded layers need every rank to take as many batches, so a rank that runs out repeats
        the first batch, which is then not counted.
        """
        examples, size = self.task.held_out_data, self.task.settings.batch_size
        total, trainer = held_out_batches(self.task), self.trainer
        assert trainer is not None

        def in_order(number: int) -> list[int]:
            start = number * size if number < total else 0
            return list(range(start, min(start + size, len(examples))))

        count = -(-total // trainer.world_size)
        return _Loader(
            self.task, examples, in_order, count, trainer.global_rank, trainer.world_size
        )


def held_out_batches(task: Task) -> int:
    """How many held-out batches count."""
    batches = -(-len(task.held_out_data) // task.settings.batch_size)
    return min(batches, task.settings.eval_batches or batches)


def calibration_batches(task: Task, size: int, count: int) -> list[Any]:
    """`count` batches of `size` examples, which follow one order whatever the size is.

    They come from the training data where there is some, so that held-out data stays unseen.
    """
    settings = task.settings
    if not (settings.train or settings.eval):
        raise ValueError("the spec stores an amax, so it needs data to calibrate on; give --train")
    examples = task.training_data if settings.train else task.held_out_data
    order = _shuffled(len(examples), size, settings.seed)
    return list(_Loader(task, examples, order, count, 0, 1))


def _shuffled(examples: int, size: int, seed: int) -> Callable[[int], list[int]]:
    """The indices of each batch, from passes over the examples that are each shuffled anew."""

    @lru_cache(maxsize=1)
    def permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(examples)

    def indices(number: int) -> list[int]:
        positions = range(number * size, (number + 1) * size)
        return [int(permutation(i // examples)[i % examples]) for i in positions]

    return indices


class _RankBatches(Sampler[list[int]]):
    """One rank's share of the numbered batches, from the first that it has not `taken`."""

    def __init__(
        self, indices: Callable[[int], list[int]], count: int, rank: int, ranks: int
    ) -> None:
        self.indices, self.count, self.rank, self.ranks = indices, count, rank, ranks
        self.taken = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[int]]:
        while self.taken < self.count:
            number = self.next_number
            self.taken += 1
            yield self.indices(number)

    @property
    def next_number(self) -> int:
        return self.taken * self.ranks + self.rank


class _Loader(DataLoader):
    """Lightning saves its position in each checkpoint."""

    def __init__(self, task: Task, examples: Any, *share: Any) -> None:
        self.batches, self.seed = _RankBatches(*share), task.settings.seed
        super().__init__(
            examples,
            batch_sampler=self.batches,
            collate_fn=task.collate,
            generator=torch.Generator(),  # or it would take a number from the global one
        )

    def __iter__(self) -> Any:
        batches = super().__iter__()
        while self.batches.taken < len(self):
            # Augmentation with torch's generator then repeats after a resume.
            with seeded(torch.device("cpu"), self.seed, self.batches.next_number, 0, 1):
                batch = next(batches)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.batches.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches.taken = state["taken"]
