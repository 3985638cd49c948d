"""Writing a file or a folder so that a kill or a full disk leaves the earlier one whole."""

import ctypes
import errno
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or a folder whole or not at all.

    What a killed process left of an earlier attempt at `path` is removed.

    Args:
        path: Where it should end up. Its parent is made if need be.

    Yields:
        A path at which to write it. Unless the block raises, that takes the place of `path`.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), _opened(abandoned) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(abandoned)
    with _workspace(path) as workspace:
        yield (draft := workspace / workspace.name)
        _publish(draft, path)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A new folder beside `path`. Its lock ends with this process, and so shows it is in use."""
    while True:
        folder = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        folder.mkdir()
        with ExitStack() as stack:
            with suppress(OSError):  # where nothing can be locked, nothing is taken for abandoned
                fcntl.flock(stack.enter_context(_opened(folder)), fcntl.LOCK_EX)
            if folder.exists():  # another writer may have removed it before it was locked
                stack.callback(remove, folder)
                yield folder
                return


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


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
