"""The ranks that share a model, and making sure that they do the same."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist


class Peers:
    """All ranks of some device meshes. With no mesh there is one rank, and nothing is sent.

    Each collective comes after a call of `agree`. A rank that has failed answers the next one with
    `report_failure`, so none is left waiting for it.

    Attributes:
        groups: Process groups that, one after another, reach them all.
        device: Where this rank computes, or None with no mesh.
    """

    def __init__(self, meshes: Iterable[Any] = (), device: torch.device | None = None) -> None:
        groups = [group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()]
        self.groups = list({tuple(dist.get_process_group_ranks(x)): x for x in groups}.values())
        self.device = device
        self._error: Exception | None = None

    def agree(self, value: object, otherwise: str = "the ranks ran different blocks") -> None:
        """Raise ValueError unless all give an equal value, and RuntimeError if one has failed."""
        if self.groups and self._error is None:
            number = _digest(value)
            highest, lowest, has_failed = self._maximum(number, -number, 0)
            if has_failed:
                self._error = RuntimeError("another rank failed; see its error")
            elif highest != -lowest:
                self._error = ValueError(f"{otherwise}; give every rank the same batches")
        if self._error is not None:
            raise self._error

    def report_failure(self) -> None:
        """Have the others raise, unless they have already."""
        if self.groups and self._error is None:
            self._error = RuntimeError("this rank has failed")
            self._maximum(0, 0, 1)

    def take_first(self, x: Tensor) -> None:
        """Give `x` the values that it has on the first rank."""
        sent = x.contiguous()
        for group in self.groups:
            dist.broadcast(sent, group=group, group_src=0)
        x.copy_(sent)

    def _maximum(self, *numbers: int) -> list[int]:
        joined = torch.tensor(numbers, device=self.device)
        for group in self.groups:
            dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        return joined.tolist()


def _digest(value: object) -> int:
    digest = hashlib.blake2b(digest_size=7)
    for piece in _pieces(value):
        digest.update(piece.encode() if isinstance(piece, str) else piece)
    return int.from_bytes(digest.digest(), "big")


def _pieces(x: Any) -> Iterator[Any]:
    """Text and bytes that tell values apart. An object of another kind counts by its type alone."""
    if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested:
        yield f"{x.dtype}{x.shape}"
        flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().flatten())
        yield flat.view(torch.uint8).numpy()
    elif isinstance(x, np.ndarray) and not x.dtype.hasobject:
        yield from (f"{x.dtype}{x.shape}", x.tobytes())
    elif isinstance(x, Mapping):
        yield from _pieces(sorted(x.items(), key=lambda item: str(item[0])))
    elif dataclasses.is_dataclass(x):
        yield from _pieces([getattr(x, field.name, None) for field in dataclasses.fields(x)])
    elif isinstance(x, list | tuple):
        yield f"[{len(x)}]"
        for item in x:
            yield from _pieces(item)
    else:
        yield f"{x!r}," if isinstance(x, str | bytes | int | float) else type(x).__name__
