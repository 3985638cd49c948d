"""The text that a model has written for a run: its file, and its rows."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from qat.utils import write_text
from qat_recipes.tasks.language.sources import Piece, Source
from qat_recipes.tasks.language.windows import Windows


class GeneratedRow(dict[str, Tensor]):
    """A row whose labels are the model's own, and not the task's."""


class GeneratedRows(Windows):
    """Each sample in a row of its own and in the file's order, so that more of them move none."""

    def __init__(self, path: Path, tokenizer: Any, length: int) -> None:
        super().__init__(_Samples(path, tokenizer, length), length, True, path.parent)

    def __getitem__(self, index: int) -> GeneratedRow:
        return GeneratedRow(super().__getitem__(index))


class _Samples(Source):
    def __init__(self, path: Path, tokenizer: Any, length: int) -> None:
        super().__init__(str(path), tokenizer, ())
        self.length = length

    def _piece(self, record: Any) -> Piece:
        piece = super()._piece(record)
        return Piece(rows=[piece.text[: self.length]]) if piece.text else piece


def samples_in(path: Path) -> int:
    """How many the file holds, if it is there."""
    return len(_lines(path))


def top_up(path: Path, samples: int, write: Callable[[int, int], list[Any]]) -> None:
    """Add what the file lacks of `samples`, from `write(first, count)`, whole or not at all."""
    if (missing := samples - len(lines := _lines(path))) > 0:
        lines += [json.dumps(record, ensure_ascii=False) for record in write(len(lines), missing)]
        write_text(path, "\n".join(lines) + "\n")


def _lines(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [line for line in text.split("\n") if line.strip()]
