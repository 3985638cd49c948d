"""The first rank exports a sharded model. The others only join the gathers that it asks for.

They wait for its next request, so an error on the first rank can be sent in the place of one.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch import distributed as dist

_DONE = -1
# The errors that the other ranks raise too. Each is sent as _DONE - 1 - its index.
_ERRORS = (OSError, ValueError, TypeError, ModuleNotFoundError)
_LONGEST_MESSAGE = 4096


class Ranks:
    """All the ranks, which communicate on this type of `device` and have the same `gathers`."""

    def __init__(self, device: str, gathers: dict[Hashable, Callable[[], Tensor]]) -> None:
        self._device, self._gathers = device, list(gathers.values())
        self._numbers = {name: number for number, name in enumerate(gathers)}
        self._is_gathering, self.is_first = False, dist.get_rank() == 0

    def gather(self, name: Hashable) -> Tensor:
        """On the first rank, have all run the gather of this name."""
        number, self._is_gathering = self._numbers[name], True
        self._broadcast([number], torch.int64)
        whole, self._is_gathering = self._gathers[number](), False
        return whole

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The block in which the first rank may `gather`."""
        devices = [] if self._device == "cpu" else [torch.accelerator.current_device_index()]
        try:
            # A stochastic weight draws a seed, and the ranks' generators must stay in step.
            with torch.random.fork_rng(devices, device_type=self._device if devices else "cuda"):
                yield
        except BaseException as error:
            if not self._is_gathering:  # or the others are in a collective, and cannot listen
                place = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), 0)
                self._broadcast([_DONE - 1 - place], torch.int64)
                self._broadcast_text(f"{type(error).__name__}: {error}")
            raise
        self._broadcast([_DONE], torch.int64)

    def follow(self) -> None:
        """On each other rank, return when the first leaves that block, or raise if it does."""
        while (number := self._broadcast([0], torch.int64)[0]) >= 0:
            self._gathers[number]()
        if number != _DONE:
            cause = self._broadcast_text("")
            raise _ERRORS[_DONE - 1 - number](f"the first rank could not export: {cause}")

    def _broadcast(self, values: list[int], dtype: torch.dtype) -> list[int]:
        dist.broadcast(sent := torch.tensor(values, dtype=dtype, device=self._device), 0)
        return sent.tolist()

    def _broadcast_text(self, text: str) -> str:
        """As plain bytes, since torch's collectives on objects unpickle what they receive."""
        padded = text.encode(errors="replace")[:_LONGEST_MESSAGE].ljust(_LONGEST_MESSAGE)
        return bytes(self._broadcast(list(padded), torch.uint8)).decode(errors="replace").rstrip()
