"""A run's folder: what the run is, what it has finished, and its result."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qat.utils import write_text

FORMAT_VERSION = 1
_OUTPUTS = ("result.json", "scores.json", "checkpoints", "control", "pretraining")


def is_main_process() -> bool:
    """False in the other ranks, which Lightning and torchrun start with the same command."""
    return all(
        os.environ.get(name, "0") == "0"
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write one of our own files, whole or not at all, with its format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """One of our own files, or None if it is not there."""
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        version = values.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{path} is damaged, or was not written by qat; use another --out"
        ) from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}; this release reads {FORMAT_VERSION}"
        )
    return values


@contextmanager
def claimed(
    folder: Path, identity: dict[str, Any], details: dict[str, Any], *more: str
) -> Iterator[None]:
    """Hold `folder` for the run that `identity` describes. Any other run there is left alone.

    `details` go in run.json beside it, and `more` are patterns of any other files that it writes.
    """
    if not is_main_process():
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another process is running in {folder}") from None
    try:
        _check_or_record(folder, identity, details, (*_OUTPUTS, *more))
        yield
    finally:
        lock.release()


def differences(earlier: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """What differs from a recorded identity. As text, since the order of rules matters."""
    now = json.loads(json.dumps(identity))
    return [name for name in earlier | now if repr(earlier.get(name)) != repr(now.get(name))]


def _check_or_record(
    folder: Path, identity: dict[str, Any], details: dict[str, Any], outputs: tuple[str, ...]
) -> None:
    earlier = read_json(folder / "run.json")
    found = [path.name for pattern in outputs for path in folder.glob(pattern)]
    if not found:  # an earlier attempt that made nothing has no claim
        write_json(folder / "run.json", {"identity": identity, **details})
    elif earlier is None:
        raise ValueError(
            f"{folder} already holds {found[0]}, which would be overwritten; use another --out"
        )
    elif changed := differences(earlier["identity"], identity):
        raise ValueError(
            f"{folder} holds a run that differs in {', '.join(changed)}; use another --out, "
            "or delete it"
        )
