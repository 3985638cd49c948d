"""What in a folder is data, and which names stand for splits."""

import os
from pathlib import Path

# Each name that people give a split, and the standard one.
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def default_splits(for_training: bool) -> tuple[str, ...]:
    """The splits that --train or --eval stands for, the best first."""
    return ("train",) if for_training else ("validation", "test")


def is_hidden(name: str) -> bool:
    """Whether a system or a tool left this file or folder, as with .DS_Store and __MACOSX."""
    return name.startswith((".", "__")) or name.lower() in ("thumbs.db", "desktop.ini", "@eadir")


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the visible folders in `folder`."""
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and not is_hidden(p.name))


def files_under(folder: Path) -> list[Path]:
    """The visible files at any depth, sorted. Links are followed, and a folder is read once."""

    def fail(error: OSError) -> None:
        raise error  # by default a folder that cannot be read is passed over

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        files += [Path(parent, name) for name in names if not is_hidden(name)]
    return sorted(files)


def counted(number: int, noun: str) -> str:
    """As in "1 file" and "2,000 files"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
