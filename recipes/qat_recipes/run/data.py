"""Batches that depend only on the seed and the step, so that a run can resume anywhere."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor

Batch: TypeAlias = dict[str, Tensor]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch: ...


class TrainingBatches:
    """`count` batches from shuffled passes. The ranks split what one process would take at once."""

    def __init__(
        self, examples: Examples, size: int, count: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> None:
        self.examples, self.size, self.count, self.seed = examples, size, count, seed
        self.rank, self.ranks = rank, ranks
        self.taken = 0
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        while self.taken < self.count:
            start = (self.taken * self.ranks + self.rank) * self.size
            self.taken += 1
            yield self.examples.batch([self._index(start + i) for i in range(self.size)])

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.taken = state["taken"]

    def _index(self, position: int) -> int:
        epoch, place = divmod(position, len(self.examples))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self.examples))
        return int(self._order[place])


class EvaluationBatches:
    """Every example once, in order, as (number, batch).

    Sharded layers need every rank to take as many batches, so a rank that runs out repeats the
    first one with the number -1, which is not counted.
    """

    def __init__(
        self, examples: Examples, size: int, limit: int | None, rank: int = 0, ranks: int = 1
    ) -> None:
        self.examples, self.size, self.rank, self.ranks = examples, size, rank, ranks
        self.total = min(-(-len(examples) // size), limit or len(examples))

    def __len__(self) -> int:
        return -(-self.total // self.ranks)

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        for number in range(self.rank, len(self) * self.ranks, self.ranks):
            start = number * self.size if number < self.total else 0
            indices = range(start, min(start + self.size, len(self.examples)))
            yield number if number < self.total else -1, self.examples.batch(indices)
