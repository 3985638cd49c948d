"""Where an export's finished tensors wait, on disk, until its files can be written.

A file's header lists all its tensors, and their dtypes can depend on their values.
"""

import mmap
import os
import tempfile
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from qat._utils.heap import trim_heap

_ALIGNMENT = 64
# Each file keeps a descriptor open, so files get larger as the export grows. A file frees its disk
# space only when its last tensor is dropped, so each holds a small share of the export.
_LEAST_BYTES, _SHARE = 2**26, 8
_TRIM_BYTES = 2**21


class Spool:
    """Files with no name in `folder`, which even a kill does not leave behind."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._total, self._used = folder, 0, 0
        self._file: IO[bytes] | None = None
        self._map: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def keep(self, x: Tensor) -> Tensor:
        """A contiguous copy of `x` that is mapped from a file. It outlives the spool."""
        if x.numel() == 0:
            return torch.empty(x.shape, dtype=x.dtype, device="cpu")
        data = x.cpu().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
        if self._file is None or self._used + len(data) > len(self._map):
            self._close()
            self._file = file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            size = file.truncate(max(len(data), _LEAST_BYTES, self._total // _SHARE))
            self._map, self._used = mmap.mmap(file.fileno(), size), 0
        # Through the map, a full disk would be a SIGBUS and not an OSError.
        start, written = self._used, 0
        while written < len(data):
            written += os.pwrite(self._file.fileno(), data[written:].numpy().data, start + written)
        self._used += -(-written // _ALIGNMENT) * _ALIGNMENT
        # The small tensor objects that stay would keep glibc from releasing each layer's memory.
        if (self._total + written) // _TRIM_BYTES > self._total // _TRIM_BYTES:
            trim_heap()
        self._total += written
        kept = torch.frombuffer(self._map, dtype=torch.uint8, count=written, offset=start)
        return kept.view(x.dtype).view(x.shape)

    def _close(self) -> None:
        file, self._file, self._map = self._file, None, None
        if file is not None:
            with file:
                os.fsync(file.fileno())  # NFS reports a full disk no sooner
