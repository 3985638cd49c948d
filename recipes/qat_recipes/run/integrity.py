"""Checking that a checkpoint is whole and holds only data, before torch or Lightning reads it."""

import errno
import hashlib
import io
import mmap
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from qat.utils import require, write_text
from qat_recipes import ranks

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
    """Raise ValueError, naming the file, unless the checkpoint is undamaged and safe to load.

    The ranks share the work, and none returns before all of it is done.
    """
    file = checkpoint
    try:
        is_sharded, parts = checkpoint.is_dir(), []
        for file in ranks.share_of([checkpoint / "meta.pt" if is_sharded else checkpoint]):
            _check_archive(file)
        if is_sharded:
            file = checkpoint / _INDEX
            parts = list(dict.values(read_index(checkpoint).storage_data))
        for part in ranks.share_of(parts):
            file = checkpoint / part.relative_path
            # Torch would load the parts that are not tensors with no restriction.
            _check_archive(part_of(checkpoint, part))
    except (PermissionError, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:  # damaged bytes raise every kind
        # Torch's own message advises loading it unchecked.
        unsafe = isinstance(error, pickle.UnpicklingError)
        raise ValueError(
            f"{file} is cut short or damaged ({'it is not plain data' if unsafe else error}); "
            f"delete {checkpoint}, and the run's command trains again"
        ) from None
    ranks.wait_for_all()


def read_index(folder: Path) -> Any:
    """Torch's `Metadata` of a sharded checkpoint, which says where each stored value lies."""
    # If it cannot use the index, torch unpickles one of these.
    if others := [path.name for path in folder.glob(f"?*{_INDEX}")]:
        raise ValueError(f"{others[0]} stands beside it")
    with (folder / _INDEX).open("rb") as file:
        index = _IndexUnpickler(file).load()
    checksum = folder / _CHECKSUM  # format version 1 has none
    if checksum.exists() and checksum.read_text() != _sha256(folder / _INDEX):
        raise ValueError("it does not match its checksum")
    for part in dict.values(index.storage_data):
        if Path(part.relative_path).name != part.relative_path or part.transform_descriptors:
            raise ValueError("it points to something other than a plain file of its own")
    return index


def part_of(folder: Path, part: Any) -> io.BytesIO:
    """The archive that an entry of the index's `storage_data` points to."""
    with (folder / part.relative_path).open("rb") as shard:
        shard.seek(part.offset)
        return io.BytesIO(shard.read(part.length))


def load_data(source: Path | io.BytesIO) -> Any:
    """What `torch.save` wrote, if it is plain data. A file's tensors are mapped, and not read."""

    def load() -> Any:
        if isinstance(source, Path):
            return _mapped(source)
        source.seek(0)
        return torch.load(source, "cpu", weights_only=True)

    try:
        return load()
    except pickle.UnpicklingError as error:
        if "torchao.optim." not in str(error):
            raise
    require("torchao.optim", "torchao")  # which tells torch that its optimizers' state is data
    return load()


def _mapped(file: Path) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    except RuntimeError as error:
        if os.strerror(errno.ENOMEM) not in str(error):
            raise
    # Linux refuses a private map that is larger than its memory. A shared one takes none, but the
    # file must be writable, and nothing may write to these tensors.
    try:
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
    except RuntimeError as error:
        if "unable to" not in str(error):
            raise
        raise PermissionError(
            f"{file} is larger than memory, so it can be mapped only if it is writable ({error})"
        ) from None


def _check_archive(source: Path | io.BytesIO) -> None:
    """Torch writes a checksum for each record, and does not compare it on loading."""
    with zipfile.ZipFile(source) as archive:
        if archive.testzip() is not None:
            raise ValueError("it does not match its checksum")
    load_data(source)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
