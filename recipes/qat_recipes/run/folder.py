"""A run's folder: what the run is, what it has finished, and its result."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qat.utils import write_text
from qat_recipes.ranks import is_main_process

# Version 1 knew a model's files by their sizes and times, and wrote NaN, which JSON lacks.
FORMAT_VERSION = 2
GENERATED = "generated.jsonl"
_OUTPUTS = (
    *("result.json", "scores.json", "checkpoints", "control", "pretraining", "trained-with"),
    GENERATED,
)


class DamagedFileError(ValueError):
    """One of our own files cannot be read."""

    def __init__(self, path: Path) -> None:
        advice = "use another --out" if path.name == "run.json" else "delete it to make it again"
        super().__init__(f"{path} is damaged, or was not written by qat; {advice}")


def say(message: str) -> None:
    """Print a note beside the results, once for all the ranks."""
    if is_main_process():
        print(message, file=sys.stderr)


def printable(text: str) -> str:
    """The text on one line, with an escape for each character that a terminal would act on."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write one of our own files, whole or not at all, with its format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **_valid(values)}, indent=2)
    write_text(path, text + "\n")


def read_json(path: Path, *keys: str) -> dict[str, Any] | None:
    """One of our own files, which has a mapping under each of `keys`; None if it is not there."""
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        version = values.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedFileError(path) from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}; this release reads up to {FORMAT_VERSION}"
        )
    if not all(isinstance(values.get(key), dict) for key in keys):
        raise DamagedFileError(path)
    return values


def with_nan(figures: Any) -> Any:
    """Stored figures, with NaN for each null."""
    if isinstance(figures, dict):
        return {name: with_nan(value) for name, value in figures.items()}
    if isinstance(figures, list):
        return [with_nan(value) for value in figures]
    return math.nan if figures is None else figures


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`."""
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
        yield
    finally:
        lock.release()


def claim(
    folder: Path, spellings: list[dict[str, Any]], details: dict[str, Any], *more: str
) -> None:
    """Record that a locked folder is one run's. Any other run there is left alone.

    `spellings` are the run's identity and its earlier forms, `details` go in run.json beside it,
    and `more` are patterns of any other files that it writes.
    """
    path, identity = folder / "run.json", spellings[0]
    earlier = read_json(path, "identity")
    found = [path.name for pattern in (*_OUTPUTS, *more) for path in folder.glob(pattern)]
    if not found:  # an earlier attempt that made nothing has no claim
        write_json(path, {"identity": identity, **details})
    elif earlier is None:
        raise ValueError(
            f"{folder} already holds {found[0]}, which would be overwritten; use another --out"
        )
    elif changed := min((differences(earlier["identity"], s) for s in spellings), key=len):
        raise ValueError(
            f"{folder} holds a run that differs in {', '.join(changed)}; use another --out, "
            "or delete it"
        )
    elif differences(earlier["identity"], identity):
        write_json(path, earlier | {"identity": identity})


def has_outputs(folder: Path) -> bool:
    """Whether a run has made anything there."""
    return any((folder / name).exists() for name in _OUTPUTS)


def differences(earlier: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """What differs from a recorded identity. A run is the same on any devices."""
    then, now = _valid(earlier), _valid(identity)
    for values in (then, now):
        values["rules"] = repr(values.get("rules"))  # their order matters, and no other does
        if isinstance(trainer := values.get("trainer", {}), dict):
            values["trainer"] = {n: x for n, x in trainer.items() if not _only_places(n, x)}
    return [name for name in then | now if then.get(name) != now.get(name)]


def _only_places(name: str, value: Any) -> bool:
    """Whether a setting of the trainer says only where it runs."""
    is_plain_strategy = name == "strategy" and "precision" not in str(value)
    return is_plain_strategy or name in ("devices", "num_nodes")


def _valid(values: dict[str, Any]) -> dict[str, Any]:
    """The values as JSON holds them, with null for a number that is not finite."""
    return json.loads(json.dumps(values), parse_constant=lambda _: None)
