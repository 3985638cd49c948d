"""Tokens as a model's rows. They lie in temporary files, so a corpus need not fit in memory."""

import hashlib
import tempfile
from array import array
from collections.abc import Sequence
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from qat_recipes.tasks.fingerprints import digest
from qat_recipes.tasks.folders import counted
from qat_recipes.tasks.language.sources import Source

IGNORED = -100
# A batch's width is a multiple of this, so that there are few shapes and blocks stay whole.
_WIDTH_STEP = 128
_BLOCK = 2**22


class Windows:
    """Text cut into consecutive windows, and then each conversation in a row of its own.

    Attributes:
        digest: Of the tokens, and of where the conversations end.
        largest: The largest id of a token.
    """

    def __init__(self, source: Source, length: int, whole_only: bool) -> None:
        self.source, self.length = source, length
        self._ends = array("q", [0])
        self._conversations = self._too_long = self._longest = 0
        if len(source.opening) >= length:
            raise ValueError(f"seq_len must be more than {len(source.opening)} for this tokenizer")
        with tempfile.TemporaryFile() as text, tempfile.TemporaryFile() as rows:
            for piece in source:
                self._write_text(text, piece.text)
                if piece.rows:
                    self._write_conversation(rows, piece.rows)
            self._text, self._rows = _mapped(text), _mapped(rows)
        count = len(self._text)
        if self._too_long and self._too_long == self._conversations:
            raise ValueError(
                f"no conversation of {source.name} fits in --seq-len {length}; the longest has "
                f"{self._longest} tokens"
            )
        if count < length and not self._conversations:
            problem = f"is too short: {count} tokens, and --seq-len is {length}"
            raise ValueError(f"{source.name} {problem if count else 'is empty'}")
        # A last window of one token would predict nothing.
        keeps_last = not whole_only or count < length
        self.windows = count // length + (keeps_last and count % length > 1)
        self.digest = hashlib.sha256(self._text.data).hexdigest()
        if self._conversations:
            parts = [hashlib.sha256(part).hexdigest() for part in (self._rows.data, self._ends)]
            self.digest = digest([self.digest, *parts])
        self.largest = max(
            int(max(part.max(initial=0), ~part.min(initial=0))) for part in (self._text, self._rows)
        )

    def __len__(self) -> int:
        return self.windows + len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if (index := range(len(self))[index]) < self.windows:
            row = self._text[index * self.length : (index + 1) * self.length]
        else:
            row = self._rows[
                self._ends[index - self.windows] : self._ends[index - self.windows + 1]
            ]
        stored = torch.full((self.length,), ~0)
        stored[: len(row)] = torch.from_numpy(row.astype(np.int64))
        return {
            "input_ids": torch.where(stored < 0, ~stored, stored),
            "attention_mask": (torch.arange(self.length) < len(row)).long(),
            "labels": stored.masked_fill(stored < 0, IGNORED),
        }

    def describe(self) -> str:
        """What was read, what has a loss, and what was left out."""
        text = self._text[: self.windows * self.length]
        # Nothing predicts the first token of a row.
        firsts = _with_loss(text[:: self.length]) + _with_loss(self._rows[self._ends[:-1]])
        line = (
            f"{self.source.describe()}, {counted(len(self._text) + len(self._rows), 'token')}, "
            f"{_with_loss(text) + _with_loss(self._rows) - firsts:,} with a loss, "
            f"in {counted(len(self), 'row')}"
        )
        if self._too_long:
            line += (
                f"; {self._too_long:,} of {self._conversations:,} conversations did not fit in "
                f"--seq-len {self.length} and are left out (the longest has {self._longest:,} "
                "tokens)"
            )
        return line

    def _write_text(self, file: IO[bytes], tokens: Sequence[int]) -> None:
        """Append the tokens, and start each window as the tokenizer starts a text."""
        opening, done = self.source.opening, 0
        while done < len(tokens):
            room = self.length - file.tell() // 4 % self.length
            if room == self.length and list(tokens[done : done + len(opening)]) != opening:
                room -= file.write(array("i", opening)) // 4
            file.write(array("i", tokens[done : done + room]))
            done += room

    def _write_conversation(self, file: IO[bytes], rows: Sequence[Sequence[int]]) -> None:
        longest = max(map(len, rows))
        self._conversations += 1
        self._longest = max(self._longest, longest)
        if longest > self.length:
            self._too_long += 1
            return
        for row in rows:
            file.write(array("i", row))
            self._ends.append(self._ends[-1] + len(row))


def batch_of(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The rows stacked, less the padding that they all have."""
    batch = default_collate(rows)
    if "attention_mask" not in batch:  # a subclass's own rows
        return batch
    last = int(batch["attention_mask"].any(0).nonzero().max())
    width = (last // _WIDTH_STEP + 1) * _WIDTH_STEP
    shape = batch["attention_mask"].shape
    return {
        name: value[:, :width].contiguous() if getattr(value, "shape", None) == shape else value
        for name, value in batch.items()
    }


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.flush()
    return np.memmap(file, np.int32, "r") if file.tell() else np.zeros(0, np.int32)


def _with_loss(tokens: np.ndarray) -> int:
    return sum(int((tokens[i : i + _BLOCK] >= 0).sum()) for i in range(0, len(tokens), _BLOCK))
