"""A run's folder: what the run is, what it has finished, and its result."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qat import atomic

FORMAT_VERSION = 1


def digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


def is_main_process() -> bool:
    """False in the other ranks, which Lightning and torchrun start with the same command."""
    return all(
        os.environ.get(name, "0") == "0"
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def write_json(path: Path, values: dict[str, Any]) -> None:
    if is_main_process():
        atomic.write_text(
            path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"
        )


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
def claimed(folder: Path, identity: dict[str, Any], record: dict[str, Any]) -> Iterator[None]:
    """Hold `folder` for the run that `identity` describes. Any other run there is left alone."""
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
        _check_or_record(folder, json.loads(json.dumps(identity)), record)
        yield
    finally:
        lock.release()


def _check_or_record(folder: Path, identity: dict[str, Any], record: dict[str, Any]) -> None:
    earlier = read_json(folder / "run.json")
    if earlier is None:
        if found := [
            name
            for name in ("result.json", "scores.json", "checkpoints", "control")
            if (folder / name).exists()
        ]:
            raise ValueError(
                f"{folder} already holds {found[0]}, which would be overwritten; use another --out"
            )
        write_json(folder / "run.json", {"identity": identity, **record})
        return
    changed = [
        name
        for name, value in earlier["identity"].items()
        if repr(identity.get(name)) != repr(value)
    ]
    changed += [name for name in identity if name not in earlier["identity"]]
    if changed:
        raise ValueError(
            f"{folder} holds a run that differs in {', '.join(changed)}; use another --out, "
            "or delete it"
        )
