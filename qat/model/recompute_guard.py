"""Refuses to let activation checkpointing repeat a pass on the other side of `qat.disabled`.

A checkpointed pass runs again during the backward pass. If the layers were off the first time and
are on the second, or the reverse, the gradient is wrong and torch may not notice.

Autograd numbers its nodes as it makes them, so a `disabled` block is a range of numbers. The node
that asks for a repeat then tells on which side of the block its forward pass ran.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from qat._utils import compat
from qat.layers.base import QuantLayer

# How many closed blocks a backward pass can reach back over.
_KEPT_BLOCKS = 256


class _Guard:
    """What a layer calls in each forward pass, from the first time that it is disabled.

    Attributes:
        closed: The nodes made in each past block.
        open: Those of the block that is open now, or None.
        checked: Whether the node that is running has been checked.
    """

    def __init__(self) -> None:
        self.closed: deque[range] = deque(maxlen=_KEPT_BLOCKS)
        self.open: range | None = None
        self.checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, ()  # a copy of the model has made no pass

    def __call__(self) -> None:
        if torch.compiler.is_compiling():
            return
        if (node := compat.running_node()) is None:
            self.checked = False
        elif not self.checked:
            number = compat.node_number(node)
            was_off = any(number in nodes for nodes in (*self.closed, self.open or ()))
            if was_off != (self.open is not None):
                raise RuntimeError(
                    "activation checkpointing is repeating a forward pass on the other side of "
                    "qat.disabled, so the gradient would be wrong. Call backward inside the block "
                    "for a pass made in it and outside for any other, or move the block into the "
                    "checkpointed function"
                )
            # A checkpoint nested in this one gets its node now, perhaps on a device's thread,
            # whose numbers are not ours. It repeats a part of what has just been checked.
            self.checked = True
            node.register_hook(self._node_finished)

    def _node_finished(self, *_: object) -> None:
        self.checked = False


@contextmanager
def guarding(layers: Sequence[QuantLayer]) -> Iterator[None]:
    """Note that these layers are off for the autograd nodes that are made within the block."""
    # A block that a checkpointed function opens is opened again when the function repeats.
    if torch.compiler.is_compiling() or compat.in_backward() or compat.in_nonreentrant_checkpoint():
        yield
        return
    for layer in layers:
        layer.recompute_guard = layer.recompute_guard or _Guard()
    guards: list[Any] = [layer.recompute_guard for layer in layers]
    start = compat.next_node_number()
    for guard in guards:
        guard.open, guard.checked = range(start, sys.maxsize), False
    try:
        yield
    finally:
        nodes = range(start, compat.next_node_number())
        for guard in guards:
            guard.open, guard.checked = None, False
            if nodes:
                guard.closed.append(nodes)
