"""Telling whether a parameter has been written, by any route that torch knows of.

The version counter misses writes through `.data` and the steps of fused optimizers. So a watched
storage is marked copy-on-write, with no second owner. Torch takes the mark off, at no cost,
whenever it hands out an address that could be written to.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from qat._utils import compat

# Held while marks go on or come off.
lock = threading.RLock()
# By the id of the storage, which the watch keeps alive.
_watches: WeakValueDictionary[int, "Watch"] = WeakValueDictionary()


class Watch:
    """Stands for one storage's contents. After a write, the storage gets a new watch."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self.checksum = storage, _checksum(_bytes(storage))

    def end(self) -> Tensor | None:
        """Take the mark off. If torch saw no write, return whether there was one all the same."""
        with lock:
            if _watches.get(id(self.storage)) is not self:
                return None
            del _watches[id(self.storage)]
            contents = _bytes(self.storage)
            if not compat.is_copy_on_write(contents):
                return None
            contents.data_ptr()
            return _checksum(contents) != self.checksum


def stamp(x: Tensor) -> tuple[object, ...]:
    """Equals a stamp that was taken just after `watching`, if `x` still has the same values."""
    return (
        compat.is_copy_on_write(x) and _watches.get(id(x.untyped_storage())),
        # This tells of a write that another thread had begun before the mark went on.
        x.is_inference() or compat.write_count(x),
        x.shape,
        x.stride(),
        x.storage_offset(),
        x.dtype,
    )


@contextmanager
def watching(tensors: Sequence[Tensor]) -> Iterator[list[Watch]]:
    """Watch these tensors from the end of the block, which may read them and must not write.

    Our kernels take addresses, and so the marks, off what they read. Other users of a watch keep
    it all the same. The list is empty if any tensor cannot be watched.
    """
    with lock:
        if not all(map(_can_watch, tensors)):
            yield []
            return
        watches = [_current_watch(x) for x in tensors]
        try:
            yield watches
        finally:
            for x in tensors:
                compat.mark_copy_on_write(x)


def make_watchable(parameter: Tensor) -> None:
    """Move a parameter that is mapped from a file, and has no alias, into torch's own memory."""
    storage = parameter.untyped_storage()
    is_foreign = parameter.is_cpu and not (storage.resizable() or storage.is_shared())
    with lock:
        if is_foreign and compat.storage_users(storage) == 1:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()


def _can_watch(x: Tensor) -> bool:
    storage = x.untyped_storage()
    # A storage stops being resizable when NumPy gets its address. An array may still hold that.
    if not storage.resizable() and compat.storage_users(storage) > 1:
        return False
    if compat.is_copy_on_write(x):
        return True
    _watches.pop(id(storage), None)
    return compat.mark_copy_on_write(x)


def _current_watch(x: Tensor) -> Watch:
    storage = x.untyped_storage()
    watch = _watches[id(storage)] = _watches.get(id(storage)) or Watch(storage)
    return watch


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _checksum(contents: Tensor) -> Tensor:
    whole = len(contents) // 8 * 8
    return contents[:whole].view(torch.int64).sum() + contents[whole:].sum()
