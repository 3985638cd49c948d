"""Telling whether a parameter has been written, by any route that torch knows of.

The version counter misses writes through `.data` and the steps of fused optimizers. So a watched
storage is marked copy-on-write, with no second owner. Torch takes the mark off, at no cost,
whenever it hands out an address that could be written to. No mark may be left behind, since
torch cannot resize a storage that has one.
"""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from qat._utils import compat

_MEMORY_MAP = Path("/proc/self/maps")
# Held while marks go on or come off.
lock = threading.RLock()
# By the id of the storage, which the watch keeps alive.
_watches: WeakValueDictionary[int, "Watch"] = WeakValueDictionary()


class Watch:
    """Stands for one storage's contents. After a write, the storage gets a new watch."""

    __slots__ = ("__weakref__", "checksum", "is_current", "storage")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self.checksum = storage, _checksum(_bytes(storage))
        self.is_current = True

    def end(self) -> Tensor | None:
        """Take the mark off. If torch saw no write, return whether there was one all the same."""
        with lock:
            was_current, self.is_current = self.is_current, False
            if not (was_current and compat.is_copy_on_write(contents := _bytes(self.storage))):
                return None
            contents.data_ptr()
            return _checksum(contents) != self.checksum


class Snapshot:
    """Tells whether some marked tensors still have the values that they had.

    Our kernels take addresses, and so the marks, off what they read. So read the tensors within
    a `with` block on the snapshot, which puts the marks back, and hold the lock.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._items = [(x, _current_watch(x), _count_of(x), _layout_of(x)) for x in tensors]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.end()
            return
        for x, *_rest in self._items:
            compat.mark_copy_on_write(x)

    def end(self) -> list[Tensor]:
        """Take the marks off. Any flag that is true tells of a write that torch did not see."""
        flags = [watch.end() for _, watch, _, _ in self._items]
        return [flag for flag in flags if flag is not None]

    def holds(self) -> bool:
        """Whether nothing has been written."""
        for x, watch, count, layout in self._items:
            if not (compat.is_copy_on_write(x) and watch.is_current):
                return False
            # Assigning to `.data` writes nothing, and may bring another storage that is marked.
            if x.untyped_storage() is not watch.storage or _layout_of(x) != layout:
                return False
            # The count tells of a write by another thread while the mark was off.
            if count is not None and compat.write_count(x) != count:
                return False
        return True


def place_of(x: Tensor) -> tuple[object, ...]:
    """Equal for tensors that read the same memory in the same way."""
    return x.untyped_storage(), _layout_of(x)


def mark(tensors: Sequence[Tensor]) -> bool:
    """Mark these tensors' storages, with the lock held; or none, if any one's writes go unseen."""
    unmarked = [x for x in tensors if not compat.is_copy_on_write(x)]
    if all(map(_mark, tensors)):
        return True
    for x in unmarked:
        x.data_ptr()
    return False


def _mark(x: Tensor) -> bool:
    storage = x.untyped_storage()
    # A storage stops being resizable when NumPy gets its address, and an array may still hold
    # that. Our own code views each stored amax so, and keeps no array.
    is_viewed = not storage.resizable() and compat.storage_users(storage) > 1
    if is_viewed and isinstance(x, nn.Parameter):
        return False
    if compat.is_copy_on_write(x):
        return True
    if (earlier := _watches.get(id(storage))) is not None:
        earlier.is_current = False
    return compat.mark_copy_on_write(x)


def can_mark(x: Tensor) -> bool:
    """Whether a CPU tensor's memory is surely torch's alone."""
    storage = x.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def private_file_mappings() -> list[range]:
    """The addresses at which this process has files mapped so that no other sees its writes."""
    if not _MEMORY_MAP.exists():
        return []
    rows = [line.split() for line in _MEMORY_MAP.read_bytes().splitlines()]
    spans = [row[0] for row in rows if row[1].endswith(b"p") and int(row[4])]
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span in spans]


def make_watchable(x: Tensor, mappings: Callable[[], list[range]]) -> UntypedStorage | None:
    """Move a tensor that lies in one of `mappings`, and has no alias, into torch's own memory.

    Returns the storage that it has left, which another thread may still be reading.
    """
    if not x.is_cpu:
        return None
    with lock:
        storage = x.untyped_storage()
        if storage.resizable() or storage.is_shared() or compat.storage_users(storage) > 1:
            return None
        # Any other foreign memory has an owner, such as a NumPy array, who may go on writing.
        address = storage.data_ptr()
        if not any(address in mapping for mapping in mappings()):
            return None
        with torch.inference_mode(x.is_inference()):
            x.data = x.detach().clone()
    return storage


def _current_watch(x: Tensor) -> Watch:
    storage = x.untyped_storage()
    watch = _watches.get(id(storage))
    if watch is None or not watch.is_current:
        watch = _watches[id(storage)] = Watch(storage)
    return watch


def _layout_of(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _count_of(x: Tensor) -> int | None:
    return None if x.is_inference() else compat.write_count(x)


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _checksum(contents: Tensor) -> Tensor:
    """Each 64 bytes are weighted by their place, so that moving rows changes it too."""
    whole = len(contents) // 64 * 64
    sums = torch.cat([contents[:whole].view(torch.int64).view(-1, 8).sum(1), contents[whole:]])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum()
