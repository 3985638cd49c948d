"""Which passes ran inside `qat.disabled`, so that checkpointing cannot repeat one differently.

Autograd numbers its nodes as it makes them, so a block is a range of numbers. The node whose
backward pass asks for a repeat then says on which side of the block its forward pass was.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from qat.ops.amax import REPLAYS, in_backward

_STILL_OPEN = sys.maxsize


@dataclass(eq=False)
class _Block:
    layers: frozenset[int]
    start: int
    end: int = _STILL_OPEN


_blocks: deque[_Block] = deque(maxlen=REPLAYS)


@contextmanager
def recording(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Note that these layers are off for the nodes made within the block."""
    if torch.compiler.is_compiling() or _inside_checkpoint():
        yield
        return
    _blocks.append(block := _Block(frozenset(map(id, layers)), _next_node()))
    try:
        yield
    finally:
        block.end = _next_node()
        if block.start == block.end and block in _blocks:
            _blocks.remove(block)


def check_repeat(layer: nn.Module) -> None:
    """Refuse to repeat a float pass with the casts on, or a quantized one with them off."""
    if torch.compiler.is_compiling() or not _blocks:
        return
    if (node := torch._C._current_autograd_node()) is None:
        return
    number, own = node._sequence_nr(), [b for b in tuple(_blocks) if id(layer) in b.layers]
    if any(b.start <= number < b.end for b in own) != any(b.end == _STILL_OPEN for b in own):
        raise RuntimeError(
            "activation checkpointing is repeating a forward pass on the other side of "
            "qat.disabled, so the gradient would be wrong. Call backward inside the block for a "
            "pass made in it and outside for any other, or move the block into the checkpointed "
            "function"
        )


def _inside_checkpoint() -> bool:
    """A block that a checkpointed function opens is opened again when the function repeats."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return in_backward() or (hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint")


def _next_node() -> int:
    return torch.autograd._get_sequence_nr()
