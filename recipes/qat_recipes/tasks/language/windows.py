"""Tokens as a model's rows."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from qat_recipes.tasks.folders import counted
from qat_recipes.tasks.language.shared_tokens import tokens_of
from qat_recipes.tasks.language.sources import Source

IGNORED = -100
# A batch's width is a multiple of this, so that there are few shapes and blocks stay whole.
_WIDTH_STEP = 128
_BLOCK = 2**22


class Windows:
    """Text cut into consecutive windows, and then each conversation in a row of its own.

    Args:
        shared: A folder that all the ranks see, through which they share the first one's tokens.

    Attributes:
        digest: Of the tokens, and of where the conversations end.
        largest: The largest id of a token.
    """

    def __init__(
        self, source: Source, length: int, whole_only: bool, shared: Path | None = None
    ) -> None:
        if len(source.opening) >= length:
            raise ValueError(f"seq_len must be more than {len(source.opening)} for this tokenizer")
        self._tokens = tokens = tokens_of(source, length, shared)
        self.length, self.digest, self.largest = length, tokens.digest, tokens.largest
        count = len(tokens.text)
        if tokens.too_long and tokens.too_long == tokens.conversations:
            raise ValueError(
                f"no conversation of {source.name} fits in --seq-len {length}; the longest has "
                f"{tokens.longest} tokens"
            )
        if count < length and not tokens.conversations:
            problem = f"is too short: {count} tokens, and --seq-len is {length}"
            raise ValueError(f"{source.name} {problem if count else 'is empty'}")
        # A last window of one token would predict nothing.
        keeps_last = not whole_only or count < length
        self.windows = count // length + (keeps_last and count % length > 1)

    def __len__(self) -> int:
        return self.windows + len(self._tokens.ends) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if (index := range(len(self))[index]) < self.windows:
            row = self._tokens.text[index * self.length : (index + 1) * self.length]
        else:
            start, end = self._tokens.ends[index - self.windows :][:2]
            row = self._tokens.rows[start:end]
        stored = torch.full((self.length,), ~0)
        stored[: len(row)] = torch.from_numpy(row.astype(np.int64))
        return {
            "input_ids": torch.where(stored < 0, ~stored, stored),
            "attention_mask": (torch.arange(self.length) < len(row)).long(),
            "labels": stored.masked_fill(stored < 0, IGNORED),
        }

    def describe(self) -> str:
        """What was read, what has a loss, and what was left out."""
        tokens = self._tokens
        text = tokens.text[: self.windows * self.length]
        # Nothing predicts the first token of a row.
        firsts = _with_loss(text[:: self.length]) + _with_loss(tokens.rows[tokens.ends[:-1]])
        line = (
            f"{tokens.origin}, {counted(len(tokens.text) + len(tokens.rows), 'token')}, "
            f"{_with_loss(text) + _with_loss(tokens.rows) - firsts:,} with a loss, "
            f"in {counted(len(self), 'row')}"
        )
        if tokens.too_long:
            line += (
                f"; {tokens.too_long:,} of {tokens.conversations:,} conversations did not fit in "
                f"--seq-len {self.length} and are left out (the longest has {tokens.longest:,} "
                "tokens)"
            )
        return line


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


def _with_loss(tokens: np.ndarray) -> int:
    return sum(int((tokens[i : i + _BLOCK] >= 0).sum()) for i in range(0, len(tokens), _BLOCK))
