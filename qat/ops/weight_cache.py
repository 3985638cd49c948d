"""What one layer keeps within `qat.cached_weights`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops import writes
from qat.ops.quantizer import KnownAmax, Quantizer, phase_of

Kept = TypeVar("Kept")


class Sources(NamedTuple):
    """All that a weight is worked out from.

    Attributes:
        tensors: Parameters, or views of them. None stands for a tensor that is made at each call.
        settings: Values to compare, such as the names of the adapters that are on.
    """

    tensors: list[Tensor | None]
    settings: list[object]


class LazyWeight(NamedTuple):
    """A weight and its amax, to be worked out only if no cast of them is kept."""

    sources: Sources
    compute: Callable[[], tuple[Tensor, KnownAmax]]


class _Entry(NamedTuple):
    key: list[object]
    watches: list[writes.Watch]
    value: Any


class WeightCache:
    """One result for each weight's quantizer, which is checked against its sources at each use."""

    def __init__(self) -> None:
        self._entries: dict[Quantizer, _Entry] = {}

    def get(
        self, quantizer: Quantizer, layer: Any, sources: Sources, compute: Callable[[], Kept]
    ) -> Kept:
        """What `compute`, which casts a weight of `layer` with `quantizer`, would return."""
        tensors: list[Any] = sources.tensors
        if not (quantizer.is_repeatable and all(map(_is_parameter, tensors))):
            return compute()
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return compute()  # the graph would outlive what is kept
        if quantizer.stored is not None:
            if phase_of(layer) != "eval":
                return compute()
            tensors = [*tensors, getattr(layer, quantizer.stored.buffer)]
        if (entry := self._valid(quantizer, tensors, sources.settings)) is not None:
            return entry.value
        with writes.lock:
            if (entry := self._valid(quantizer, tensors, sources.settings)) is not None:
                return entry.value  # another thread has just made it
            self._entries.pop(quantizer, None)
            counts = _write_counts(tensors)
            with writes.watching(tensors) as watches:
                value = compute()
            if watches and counts == _write_counts(tensors):
                self._entries[quantizer] = _Entry(_key(tensors, sources.settings), watches, value)
        return value

    def clear(self) -> list[writes.Watch]:
        """Drop what is kept, and return the watches that it rested on."""
        entries, self._entries = self._entries, {}
        return [watch for entry in entries.values() for watch in entry.watches]

    def _valid(
        self, quantizer: Quantizer, tensors: Sequence[Tensor], settings: list[object]
    ) -> _Entry | None:
        entry = self._entries.get(quantizer)
        return entry if entry is not None and entry.key == _key(tensors, settings) else None


def _key(tensors: Sequence[Tensor], settings: list[object]) -> list[object]:
    return [*map(writes.stamp, tensors), *settings]


def _write_counts(tensors: Sequence[Tensor]) -> list[int]:
    return [compat.write_count(x) for x in tensors if not x.is_inference()]


def _is_parameter(x: Tensor | None) -> bool:
    if type(x) is not nn.Parameter and x is not None:
        x = compat.view_base(x)
    return type(x) is nn.Parameter and not x.is_meta
