"""Writing a file or a folder so that a kill or a full disk leaves the earlier one whole."""

import ctypes
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or a folder whole or not at all.

    Args:
        path: Where it should end up. Its parent is made if need be.

    Yields:
        A path at which to write it. Unless the block raises, that takes the place of `path`.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        _publish(draft, path)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file whole or not at all.

    Args:
        path: The file.
        text: Its contents. Line endings are kept as they are.
    """
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def _publish(draft: Path, path: Path) -> None:
    """Flush `draft` to disk and move it to `path`. An earlier folder ends up at `draft`."""
    for written in (*draft.rglob("*"), draft) if draft.is_dir() else (draft,):
        _flush(written)
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        _exchange(draft, path)
    _flush(path.parent)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists.

    Args:
        path: The file or folder.
    """
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the file system can, and on NFS by three renames."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is not None:
        if rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise OSError(code, os.strerror(code), str(second))
    earlier = second.with_name(f"{second.name}.{uuid.uuid4().hex[:8]}.earlier")
    os.rename(second, earlier)
    try:
        os.rename(first, second)
    except OSError:
        os.rename(earlier, second)
        raise
    os.rename(earlier, first)
