"""The files that a path, a folder or a glob stands for."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from qat_recipes.tasks.folders import SPLITS, files_under, is_hidden
from qat_recipes.tasks.language.records import READERS
from qat_recipes.tasks.text_files import uncompressed

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_FILE_SUFFIXES = (*_TEXT_SUFFIXES, *READERS, ".gz", ".bz2", ".xz")
# What describes a data set, and is no part of it.
_METADATA = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
# As in train.txt, wiki.train.raw and c4-train.00001-of-01024.json, and not the_train_robbery.txt.
_SPLIT_FILE = re.compile(rf"(?:.*[-._ ])?({'|'.join(SPLITS)})(?:[-._ ]?\d+(?:-of-\d+.*)?)?")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")


def files_of(source: str, splits: Sequence[str]) -> list[Path] | None:
    """The files in the order that they are read, or None for a source that `datasets` must load."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    located, _, split = (source, "", "") if path.is_dir() else source.partition("@")
    if (folder := Path(located).expanduser()).is_dir():
        return None if _declares_splits(folder) else _in_folder(folder, split, splits)
    if ":" in located and Path(located.partition(":")[0]).expanduser().is_dir():
        return None
    if glob.escape(source) != source:
        return _matches(path)
    if path.suffix.lower() in _FILE_SUFFIXES or source.startswith(("/", ".", "~")):
        path.open("rb").close()  # raises the system's own error
        return [path]
    return None


def _matches(pattern: Path) -> list[Path]:
    # A glob passes over names that start with a dot, but not over __MACOSX.
    found = [
        match
        for match in map(Path, glob.glob(str(pattern), recursive=True))
        if not any(is_hidden(part) and part not in pattern.parts for part in match.parts)
    ]
    files = {match for match in found if not match.is_dir()}
    if "**" not in pattern.parts:  # which has gone into the folders already
        files.update(file for match in found if match.is_dir() for file in _data_files(match))
    if not files:
        raise ValueError(f"no file matches {pattern}")
    return sorted(files)


def _declares_splits(folder: Path) -> bool:
    """Whether it has a data set's card, which says what files each split has."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"(?s)\W*---.*?\nconfigs:", card.read_bytes()))


def _data_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if not _METADATA.fullmatch(file.name)]


def _in_folder(folder: Path, named: str, defaults: Sequence[str]) -> list[Path]:
    """One split if every file belongs to one, and otherwise all the files."""
    split_of = {file: _split_of(file.relative_to(folder)) for file in _data_files(folder)}
    if not split_of:
        raise ValueError(f"{folder} is empty")
    wanted = [SPLITS.get(named, named)] if named else defaults
    splits = sorted(
        {split for split in split_of.values() if split}, key=lambda s: (s != "train", s)
    )
    loose = [file for file, split in split_of.items() if not split]
    others = [file for file, split in split_of.items() if split and split not in wanted]
    if loose and others and not named:
        raise ValueError(
            f"{others[0]} is named as the {split_of[others[0]]} split, but {loose[0]} is in no "
            f"split; give {folder}@SPLIT for one split, or '{folder}/**' for every file"
        )
    chosen = next((split for split in wanted if split in splits), None)
    if (loose and not named) or (not splits and named == "train"):  # as `datasets` calls them
        files = list(split_of)
    elif chosen:
        files = [file for file, split in split_of.items() if split == chosen]
    elif splits:
        raise ValueError(
            f"{folder} has the splits {', '.join(splits)}; name one, as in {folder}@SPLIT"
        )
    else:
        raise ValueError(f"{folder} has no splits; leave out @{named}")
    suffixes = {uncompressed(file).suffix: file for file in files}
    strays = [file for suffix, file in suffixes.items() if suffix not in _FILE_SUFFIXES]
    if strays and (kinds := [suffix for suffix in suffixes if suffix in READERS]):
        raise ValueError(
            f"{strays[0]} lies among {kinds[0]} files, and may not be data; choose the files "
            f"with a glob, as in '{folder}/**/*{kinds[0]}'"
        )
    return files


def _split_of(file: Path) -> str | None:
    for part in file.parent.parts:
        if part.lower() in SPLITS:
            return SPLITS[part.lower()]
    stem = uncompressed(file).stem
    if match := _SPLIT_FILE.fullmatch(stem):
        return SPLITS[match[1]]
    # The Hub's shards may have any split's name, such as train_sft.
    match = _SHARD.fullmatch(stem)
    return match[1] if match and SPLITS.keys() & match[1].split("_") else None
