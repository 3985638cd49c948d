"""Text as windows of tokens. They lie in a temporary file, so a corpus need not fit in memory."""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

IGNORED = -100


class Windows:
    """A stream of tokens, cut into consecutive windows. A token stored as ~id has no loss."""

    def __init__(
        self, pieces: Iterable[Sequence[int]], source: str, length: int, whole_only: bool
    ) -> None:
        digest, count = hashlib.sha256(), 0
        with tempfile.TemporaryFile() as file:
            for piece in pieces:
                data = np.asarray(piece, np.int32).tobytes()
                digest.update(data)
                count += file.write(data) // 4
            if count < length:
                problem = (
                    f"is too short: {count} tokens, and --seq-len is {length}"
                    if count
                    else "is empty"
                )
                raise ValueError(f"{source} {problem}")
            file.flush()
            self.tokens = np.memmap(file, np.int32, "r")
        self.digest, self.length = digest.hexdigest(), length
        # A last window of one token would predict nothing.
        self.windows = count // length + (not whole_only and count % length > 1)

    def __len__(self) -> int:
        return self.windows

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        # Padding comes last and has no loss, so a causal model's other outputs do not see it.
        stored = torch.full((self.length,), ~0)
        window = self.tokens[index * self.length : (index + 1) * self.length]
        stored[: len(window)] = torch.from_numpy(window.astype(np.int64))
        return {
            "input_ids": torch.where(stored < 0, ~stored, stored),
            "labels": stored.masked_fill(stored < 0, IGNORED),
        }
