"""A source's tokens. They lie in files, so a corpus need not fit in memory."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np

from qat.utils import replacing
from qat_recipes.tasks.fingerprints import digest
from qat_recipes.tasks.language.sources import Source

_ARRAYS, _FACTS = ("text", "rows", "ends"), "tokens.json"


@dataclass(frozen=True)
class Tokens:
    """Text in which a window starts at each multiple of the length, and conversations.

    Attributes:
        rows: The conversations' rows, one after another.
        ends: Zero, and then where each of those ends.
        origin: The files and the records that were read.
        conversations: How many were read. Those that are `too_long` are left out.
        longest: The tokens in the longest row.
        digest: Of the tokens, and of where the conversations end.
        largest: The largest id of a token.
    """

    text: np.ndarray
    rows: np.ndarray
    ends: np.ndarray
    origin: str
    conversations: int
    too_long: int
    longest: int
    digest: str
    largest: int

    @classmethod
    def read(cls, source: Source, length: int) -> Self:
        """Tokenize the source for rows of `length`, into temporary files."""
        ends, conversations, too_long, longest = array("q", [0]), 0, 0, 0
        with tempfile.TemporaryFile() as text_file, tempfile.TemporaryFile() as rows_file:
            for piece in source:
                _write_text(text_file, piece.text, source.opening, length)
                if not piece.rows:
                    continue
                size = max(map(len, piece.rows))
                conversations, longest = conversations + 1, max(longest, size)
                too_long += size > length
                for row in piece.rows if size <= length else ():
                    rows_file.write(array("i", row))
                    ends.append(ends[-1] + len(row))
            arrays = _mapped(text_file), _mapped(rows_file), np.frombuffer(ends, np.int64)
        largest = max(int(max(x.max(initial=0), ~x.min(initial=0))) for x in arrays[:2])
        counts = conversations, too_long, longest
        return cls(*arrays, source.describe(), *counts, _digest(arrays, conversations), largest)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Map what `save` wrote."""
        arrays = {n: np.load(folder / f"{n}.npy", "r", allow_pickle=False) for n in _ARRAYS}
        return cls(**arrays, **json.loads((folder / _FACTS).read_bytes()))

    def save(self, folder: Path) -> None:
        """Write them whole or not at all."""
        with replacing(folder) as draft:
            draft.mkdir()
            for name in _ARRAYS:
                np.save(draft / f"{name}.npy", getattr(self, name), allow_pickle=False)
            facts = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
            (draft / _FACTS).write_text(json.dumps(facts))

    def is_intact(self) -> bool:
        """Whether they still have their digest."""
        return _digest((self.text, self.rows, self.ends), self.conversations) == self.digest


def _write_text(file: IO[bytes], tokens: Sequence[int], opening: list[int], length: int) -> None:
    """Append the tokens, and start each window as the tokenizer starts a text."""
    done = 0
    while done < len(tokens):
        room = length - file.tell() // 4 % length
        if room == length and list(tokens[done : done + len(opening)]) != opening:
            room -= file.write(array("i", opening)) // 4
        file.write(array("i", tokens[done : done + room]))
        done += room


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.memmap(file, np.int32, "r") if file.tell() else np.zeros(0, np.int32)


def _digest(arrays: Sequence[np.ndarray], conversations: int) -> str:
    parts = [hashlib.sha256(part.data).hexdigest() for part in arrays]
    return digest(parts) if conversations else parts[0]
