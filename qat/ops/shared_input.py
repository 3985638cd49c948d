"""One input of several products, as of q, k and v, which is measured and cast once for all."""

from functools import cached_property

import torch
from torch import Tensor

from qat._utils import compat
from qat.ops.quantizer import KnownAmax, Quantizer
from qat.ops.reuse import may_reuse
from qat_kernels.functional import measure_amax


class InputCasts:
    """What has been measured of one tensor, and its casts so far."""

    def __init__(self) -> None:
        self._amaxes: dict[object, KnownAmax] = {}
        self._casts: dict[object, tuple[Tensor | None, Tensor]] = {}

    def amax(self, quantizer: Quantizer, operand: Tensor, backend: str, dim: int) -> KnownAmax:
        """The tensor's amax, after any rotation that `quantizer` gives it."""
        size = quantizer.cast.hadamard
        key = size and (size, dim)
        if key not in self._amaxes:
            self._amaxes[key] = KnownAmax(measure_amax(operand, backend, size, dim))
        return self._amaxes[key]

    def find(self, key: object, amax: Tensor | None) -> Tensor | None:
        """The cast that was kept under `key`, if its `amax` is known to be the same."""
        earlier, values = self._casts.get(key, (None, None))
        if earlier is amax:
            return values
        # On another device, comparing two stored amaxes would wait for it.
        if earlier is None or amax is None or not amax.is_cpu:
            return None
        return values if earlier.item() == amax.item() else None

    def keep(self, key: object, amax: Tensor | None, values: Tensor) -> None:
        """Keep a cast for the products to come."""
        self._casts[key] = amax, values


class SharedBackward:
    """Holds the casts of an input from the first of its products' backward passes to the last.

    Attributes:
        products: How many of them have a weight that needs a gradient.
    """

    def __init__(self) -> None:
        self.products = self._left = 0
        self._casts: InputCasts | None = None

    def take(self) -> InputCasts | None:
        """The casts, for one product's backward pass. None if it has no other to share with."""
        # With gradients on, each cast is a node of a new graph.
        if self.products < 2 or torch.is_grad_enabled() or not may_reuse():
            return None
        casts = self._casts
        if casts is None and compat.in_backward():
            casts = self._casts = InputCasts()
            self._left = self.products
            compat.after_backward(self._release)  # this pass may not reach every product
        self._left -= 1
        if self._left <= 0:
            self._release()
        return casts

    def _release(self) -> None:
        self._casts = None


class SharedInput(InputCasts):
    """The casts of the forward pass. The graph holds only `backward`, so none of them is saved."""

    @cached_property
    def backward(self) -> SharedBackward:
        """What the backward passes of its products share."""
        return SharedBackward()
