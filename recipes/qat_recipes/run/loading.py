"""A loader of numbered batches, which are the same whether this process or a worker makes them."""

import multiprocessing
import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from qat.utils import seeded
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.registry import BUILT_IN


def worker_count(settings: Settings, device: torch.device) -> int:
    """The setting, or else what suits the device."""
    if multiprocessing.current_process().daemon:  # it may have no children
        return 0
    if settings.loader_workers is not None:
        return settings.loader_workers
    # A worker that is not forked takes seconds to start, and a copy of all the data.
    if device.type != "cuda" or start_method() != "fork":
        return 0
    # Several would race for the position of any file that a user's data set keeps open.
    return 4 if settings.recipe in BUILT_IN else 1


def start_method() -> str:
    """The one that the program has chosen, or else fork where that is safe."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or ("fork" if sys.platform == "linux" else "spawn")


@dataclass(frozen=True)
class Batches(Dataset):
    """The batch of each number, from the `examples` whose `indices` that number has."""

    task: Task
    examples: Any
    indices: Callable[[int], list[int]]

    def __getitem__(self, number: int) -> Any:
        indices, whole = self.indices(number), getattr(self.examples, "__getitems__", None)
        # Augmentation then repeats after a resume, and in any worker.
        with all_seeded(torch.device("cpu"), self.task.settings.seed, number, 0, 1):
            rows = whole(indices) if whole else [self.examples[index] for index in indices]
            return self.task.collate(rows)


@contextmanager
def all_seeded(device: torch.device, *position: int) -> Iterator[None]:
    """As `seeded`, for Python's and NumPy's global generators too."""
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(repr(position))
        np.random.seed(position)
        with seeded(device, *position):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@dataclass(frozen=True)
class _Failure:
    cause: str


@dataclass(frozen=True)
class _Pickled:
    """Arrives as the batch. One that failed to pickle in the worker's queue would never arrive."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


@dataclass(frozen=True)
class _InWorker(Dataset):
    batches: Batches

    def __getitem__(self, number: int) -> Any:
        try:
            return _Pickled(bytes(ForkingPickler.dumps(self.batches[number])))
        except Exception as error:
            return _Failure(f"{type(error).__name__}: {error}")


class _Remaining(Sampler[int]):
    """The numbers from the first that training has not `taken`. Workers run ahead of that."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers, self.taken = numbers, 0

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers[self.taken :])


class Loader(DataLoader):
    """The batches with these `numbers`. Lightning saves its position in each checkpoint."""

    def __init__(
        self, batches: Batches, numbers: Sequence[int], workers: int, pinned: bool
    ) -> None:
        self.batches, self.remaining = batches, _Remaining(numbers)
        super().__init__(
            _InWorker(batches),
            batch_size=None,
            sampler=self.remaining,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pinned and workers > 0,
            worker_init_fn=_ignore_signals,
            multiprocessing_context=start_method() if workers else None,
            persistent_workers=workers > 0,  # Lightning then stops them, after an error too
            generator=torch.Generator(),  # or it would take a number from the global one
        )

    def __iter__(self) -> Any:
        loaded = self._start_workers() if self.num_workers else None
        for number in self.remaining:
            batch = self.batches[number] if loaded is None else next(loaded)
            if isinstance(batch, _Failure):
                # An error in the data is now raised as it is. Any other comes of being a worker.
                cause, batch, loaded = batch.cause, self.batches[number], None
                print(f"loading without workers, as one failed with {cause}", file=sys.stderr)
            self.remaining.taken += 1
            yield batch

    def _start_workers(self) -> Iterator[Any]:
        try:
            return super().__iter__()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                f"workers that start by {start_method()} need a task and data that can be "
                f"pickled ({error}); give --loader-workers 0"
            ) from error

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.remaining.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.remaining.taken = state["taken"]


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_signals(_: int) -> None:
    """Terminals and schedulers signal all of a job's processes, and the run has a step to end."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
