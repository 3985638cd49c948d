"""Digests of what a result depends on, so that a stale one is never taken for a new one."""

import ast
import hashlib
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# What a run writes. It may have its folder where the model has.
_RUN_FILES = (
    *(".lock", "run.json", "scores.json", "result.json", "curve.svg", "rules*.yaml"),
    *("generated.jsonl", ".generated.jsonl.lock"),
)
# What people keep beside a model, and no model is loaded from.
_NOTES = (
    *(".*", "readme*", "licen[cs]e*", "notice*", "notes*", "*.md", "*.rst", "*.pdf", "*.html"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.log", "*.ipynb", "*~", "thumbs.db"),
)


def digest(values: Any) -> str:
    """The SHA-256 of plain values."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


def file_stamps(*names: str | None) -> str:
    """A digest that changes when one of these files, or one in these folders, is saved again."""
    return _stamps(_files(names))


def model_digest(*names: str | None) -> str:
    """A digest of the contents of these files, and of those in these folders but for notes."""
    files = _files(names)
    notes = _notes(files, names)
    return digest([(file.name, _contents(file)) for file in files if file not in notes])


def earlier_stamps(*names: str | None) -> list[str]:
    """What `file_stamps` gives now, and gave before each of the notes was added."""
    files = _files(names)
    notes = sorted(_notes(files, names), key=lambda file: file.stat().st_mtime_ns)
    return [_stamps(f for f in files if f not in notes[i:]) for i in range(len(notes) + 1)]


def data_digest(source: str | None) -> str | None:
    """A file's digest by its contents, a folder's by its files' stamps, and any other's by name."""
    if not source or not (path := Path(source).expanduser()).exists():
        return source
    if path.is_dir():
        files = sorted(path.rglob("*"))
        return digest([[file.relative_to(path) for file in files], _stamps(files)])
    return _contents(path)


def code_digest(classes: Iterable[type]) -> str:
    """A digest of the files that define these classes. Comments and layout do not count."""
    files = dict.fromkeys(inspect.getfile(cls) for cls in classes)
    return digest([ast.unparse(ast.parse(Path(file).read_bytes())) for file in files])


def _files(names: Iterable[str | None]) -> list[Path]:
    paths = [Path(name).expanduser() for name in names if name]
    found = (f for path in paths for f in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return list(filter(_is_input, found))


def _is_input(path: Path) -> bool:
    return path.is_file() and not any(map(path.match, _RUN_FILES))


def _notes(files: list[Path], names: Iterable[str | None]) -> list[Path]:
    named = {Path(name).expanduser() for name in names if name}
    return [f for f in files if f not in named and any(map(Path(f.name.lower()).match, _NOTES))]


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(paths: Iterable[Path]) -> str:
    files = filter(_is_input, paths)
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
