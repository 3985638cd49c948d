"""Checking that a checkpoint is whole and holds only data, before torch or Lightning reads it."""

import hashlib
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from qat.utils import write_text

_INDEX, _CHECKSUM = ".metadata", "metadata.sha256"
# All that torch's index of a sharded checkpoint names, as the file spells it, beside the dtypes.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise ValueError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


def seal(folder: Path) -> None:
    """Add a checksum of a sharded checkpoint's index, the only part that has none of its own."""
    write_text(folder / _CHECKSUM, _sha256(folder / _INDEX))


def check_checkpoint(checkpoint: Path) -> None:
    """Raise ValueError, naming the file, unless the checkpoint is undamaged and safe to load."""
    file = checkpoint
    try:
        if not checkpoint.is_dir():
            _check_archive(checkpoint)
            return
        _check_archive(file := checkpoint / "meta.pt")
        for part in _parts(file := checkpoint / _INDEX):
            with (file := checkpoint / part.relative_path).open("rb") as shard:
                shard.seek(part.offset)
                # Torch would load the parts that are not tensors with no restriction.
                _check_archive(io.BytesIO(shard.read(part.length)))
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # damaged bytes raise every kind
        # Torch's own message advises loading it unchecked.
        unsafe = isinstance(error, pickle.UnpicklingError)
        raise ValueError(
            f"{file} is cut short or damaged ({'it is not plain data' if unsafe else error}); "
            f"delete {checkpoint}, and the run's command trains again"
        ) from None


def _parts(index: Path) -> list[Any]:
    """Where each stored value lies."""
    # If it cannot use the index, torch unpickles one of these.
    if others := [path.name for path in index.parent.glob(f"?*{_INDEX}")]:
        raise ValueError(f"{others[0]} stands beside it")
    with index.open("rb") as file:
        parts = list(dict.values(_IndexUnpickler(file).load().storage_data))
    checksum = index.with_name(_CHECKSUM)  # format version 1 has none
    if checksum.exists() and checksum.read_text() != _sha256(index):
        raise ValueError("it does not match its checksum")
    for part in parts:
        if Path(part.relative_path).name != part.relative_path or part.transform_descriptors:
            raise ValueError("it points to something other than a plain file of its own")
    return parts


def _check_archive(source: Path | io.BytesIO) -> None:
    """Torch writes a checksum for each record, and does not compare it on loading."""
    with zipfile.ZipFile(source) as archive:
        if archive.testzip() is not None:
            raise ValueError("it does not match its checksum")
    if isinstance(source, io.BytesIO):
        source.seek(0)
    torch.load(source, "cpu", weights_only=True, mmap=isinstance(source, Path))


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
