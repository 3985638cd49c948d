"""Digests of what a result depends on, so that a stale one is never taken for a new one."""

import ast
import hashlib
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# What a run writes. It may have its folder where the model has.
_RUN_FILES = (".lock", "run.json", "scores.json", "result.json", "curve.svg", "rules*.yaml")


def digest(values: Any) -> str:
    """The SHA-256 of plain values."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


def file_stamps(*names: str | None) -> str:
    """A digest that changes when one of these files, or one in these folders, is saved again."""
    paths = [Path(name).expanduser() for name in names if name]
    return _stamps(
        f for path in paths for f in (sorted(path.iterdir()) if path.is_dir() else [path])
    )


def data_digest(source: str | None) -> str | None:
    """A file's digest by its contents, a folder's by its files' stamps, and any other's by name."""
    if not source or not (path := Path(source).expanduser()).exists():
        return source
    if path.is_dir():
        files = sorted(path.rglob("*"))
        return digest([[file.relative_to(path) for file in files], _stamps(files)])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_digest(classes: Iterable[type]) -> str:
    """A digest of the files that define these classes. Comments and layout do not count."""
    files = dict.fromkeys(inspect.getfile(cls) for cls in classes)
    return digest([ast.unparse(ast.parse(Path(file).read_bytes())) for file in files])


def _stamps(paths: Iterable[Path]) -> str:
    files = [path for path in paths if path.is_file() and not any(map(path.match, _RUN_FILES))]
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
