"""Refuses to let activation checkpointing repeat a pass on the other side of `qat.disabled`.

A checkpointed pass runs again during the backward pass. If the layers were off the first time and
are on the second, or the reverse, the gradient is wrong and torch may not notice.

Autograd numbers its nodes as it makes them, so a `disabled` block is a range of numbers. The node
that asks for a repeat then tells on which side of the block its forward pass ran.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat_kernels.ops.library import register

# How many closed blocks a backward pass can reach back over.
_KEPT_BLOCKS = 256

_guards: WeakValueDictionary[int, "_Guard"] = WeakValueDictionary()
_handles = itertools.count()
_lock = threading.Lock()


class _Guard:
    """What a layer calls in each forward pass, from the first time that it is disabled.

    Attributes:
        closed: The nodes made in each past block.
        open: Those of each block that is open now.
        is_off: Whether `open` holds any. The compiler reads this and `was_off`, since it would
            compile again for each change to the ranges.
        was_off: Whether `closed` holds any.
        checked: Whether the node that is running has been checked.
        handle: Leads a compiled graph to this guard. As an input, it lets layers share a graph.
    """

    def __init__(self) -> None:
        self.closed: deque[range] = deque(maxlen=_KEPT_BLOCKS)
        self.open: list[range] = []
        self.is_off = self.was_off = self.checked = False
        number = next(_handles)
        _guards[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, ()  # a copy of the model has made no pass

    def __call__(self) -> None:
        if not torch.compiler.is_compiling():
            self.check(self.is_off)
        elif (self.is_off or self.was_off) and _may_be_repeated():
            _check_in_graph(self.handle, self.is_off)

    def check(self, is_off: bool) -> None:
        """Raise if this pass repeats one, and only one of the two is in a block."""
        if (node := compat.running_node()) is None:
            self.checked = False
        elif not self.checked:
            number = compat.node_number(node)
            if is_off != any(number in nodes for nodes in (*self.open, *self.closed)):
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

    def enter(self, onwards: range) -> None:
        """Open a block, which holds the nodes in `onwards`."""
        self.open.append(onwards)
        self.is_off, self.checked = True, False

    def leave(self, onwards: range, made: range) -> None:
        """Close that block, in which the nodes in `made` were made."""
        if made:
            self.closed.append(made)
        self.open.remove(onwards)
        self.is_off, self.was_off, self.checked = bool(self.open), bool(self.closed), False

    def _node_finished(self, *_: object) -> None:
        self.checked = False


def _may_be_repeated() -> bool:
    """Checkpointing repeats a pass with gradients on. An exported graph leaves this process."""
    return torch.is_grad_enabled() and not compat.is_exporting()


def _check_by_handle(handle: Tensor, is_off: bool) -> None:
    # `is_off` is how the graph was compiled, which a checkpoint within it repeats faithfully.
    if (guard := _guards.get(int(handle))) is not None:
        guard.check(is_off)


# It is declared to write to the handle, or the compiler would drop it for having no result.
_check_in_graph = register(
    "check_recompute(Tensor(a!) handle, bool is_off) -> ()",
    _check_by_handle,
    lambda *_: None,
    replayable=False,
)


@contextmanager
def guarding(layers: Sequence[QuantLayer]) -> Iterator[None]:
    """Note that these layers are off for the autograd nodes that are made within the block."""
    # A block that a checkpointed function opens is opened again when the function repeats.
    if torch.compiler.is_compiling() or compat.in_backward() or compat.in_nonreentrant_checkpoint():
        yield
        return
    onwards = range(compat.next_node_number(), sys.maxsize)
    with _lock:
        for layer in layers:
            layer.recompute_guard = layer.recompute_guard or _Guard()
        guards: list[Any] = [layer.recompute_guard for layer in layers]
        for guard in guards:
            guard.enter(onwards)
    try:
        yield
    finally:
        made = range(onwards.start, compat.next_node_number())
        with _lock:
            for guard in guards:
                guard.leave(onwards, made)
