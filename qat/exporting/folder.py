"""An export's folder. It appears whole, and only an earlier export is ever replaced."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

from qat._utils import atomic

MANIFEST = "qat.json"
FORMAT_VERSION = 1
_LONGEST_MESSAGE = 4096


def write_folder(
    folder: Path, format: str, write: Callable[[Path], None], shard_device: str | None
) -> Path:
    """Have `write` fill a new folder, add the manifest, and put it in the place of `folder`."""
    folder = folder.expanduser()
    if shard_device is None:
        _write(folder, format, write)
        return folder
    # The other ranks wait for the first, and fail if it does.
    failure = ""
    try:
        if dist.get_rank() == 0:
            _write(folder, format, write)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        failure = _first_ranks_text(failure, shard_device)
    if failure:
        raise OSError(f"the first rank could not write {folder}: {failure}")
    return folder


def _first_ranks_text(text: str, device: str) -> str:
    """As plain bytes, since torch's collectives on objects unpickle what they receive."""
    padded = text.encode(errors="replace")[:_LONGEST_MESSAGE].ljust(_LONGEST_MESSAGE)
    dist.broadcast(sent := torch.tensor(list(padded), dtype=torch.uint8, device=device), 0)
    return bytes(sent.tolist()).decode(errors="replace").rstrip()


def read_manifest(folder: Path) -> dict[str, Any]:
    """An export's format and its list of files."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version, _, _ = manifest["format_version"], manifest["format"], set(manifest["files"])
    except FileNotFoundError:
        raise ValueError(f"{folder} is not an export: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}; this release reads {FORMAT_VERSION}"
        )
    return manifest


def others_files(folder: Path) -> list[Path]:
    """What people have added to an earlier export in `folder`. Any other contents are an error."""
    if folder.exists() and (not folder.is_dir() or Path.cwd().is_relative_to(folder.resolve())):
        raise ValueError(
            f"{folder} is a file or holds the working directory; export to a folder of its own"
        )
    entries = list(folder.iterdir()) if folder.exists() else []
    if entries and not (folder / MANIFEST).exists():
        raise ValueError(
            f"{folder} is not empty, and is not an earlier export; choose another folder"
        )
    ours = {MANIFEST, *read_manifest(folder)["files"]} if entries else set()
    return [entry for entry in entries if entry.name not in ours]


def _write(folder: Path, format: str, write: Callable[[Path], None]) -> None:
    from safetensors import SafetensorError

    kept = others_files(folder)
    with atomic.replacing(folder) as draft:
        draft.mkdir()
        try:
            write(draft)
        except SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from None
        files = sorted(entry.name for entry in draft.iterdir())
        manifest = {"format_version": FORMAT_VERSION, "format": format, "files": files}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for entry in kept:
            if entry.name in files:
                raise ValueError(
                    f"the export would overwrite {entry}, which is not its own; move it first"
                )
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, draft / entry.name, symlinks=True)
            else:
                shutil.copy2(entry, draft, follow_symlinks=False)
