"""An export's folder. It appears whole, and only an earlier export is ever replaced."""

import filecmp
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from qat._utils import atomic
from qat.exporting.exporter import Draft
from qat.exporting.readme import readme
from qat.spec import Spec

MANIFEST = "qat.json"
FORMAT_VERSION = 1
README = "README.md"
# Where the export's own page goes if the user has written the README.
_SECOND_README = "README.qat.md"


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
    manifest = read_manifest(folder) if entries else {"files": []}
    ours = {MANIFEST, *manifest["files"]}
    # People turn the README into their model card.
    if (folder / README).is_file() and _digest(folder / README) != manifest.get("readme_sha256"):
        ours.discard(README)
    return [entry for entry in entries if entry.name not in ours]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_folder(folder: Path, format: str, draft: Draft, specs: dict[str, Spec]) -> None:
    """Write a new folder, with its README and manifest, and put it in the place of `folder`."""
    from safetensors import SafetensorError

    kept = others_files(folder)
    with atomic.replacing(folder) as new:
        new.mkdir()
        try:
            draft.write(new)
        except SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from None
        page = new / (_SECOND_README if folder / README in kept else README)
        page.write_text(readme(folder, format, specs, draft.serving), encoding="utf-8")
        # The model's source, which may be this folder, can have the same file. It stays the user's.
        for entry in kept:
            copy = new / entry.name
            if entry.is_file() and copy.is_file() and filecmp.cmp(entry, copy, shallow=False):
                copy.unlink()
        for weights in new.glob("*.safetensors"):
            shutil.copymode(page, weights)  # safetensors lets only their owner read them
        files = sorted(entry.name for entry in new.iterdir())
        manifest = {
            "format_version": FORMAT_VERSION,
            "format": format,
            "files": files,
            "readme_sha256": _digest(page),
            "specs": {name: spec.to_dict() for name, spec in specs.items()},
        }
        (new / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for entry in kept:
            if entry.name in files:
                raise ValueError(
                    f"the export would overwrite {entry}, which is not its own; move it first"
                )
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, new / entry.name, symlinks=True)
            else:
                shutil.copy2(entry, new, follow_symlinks=False)
