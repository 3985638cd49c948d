"""`Quantizer`: the cast of one tensor in one layer, with that tensor's state."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from qat._utils import compat
from qat.ops.amax import Phase, StoredAmax
from qat.ops.rotation import padded, rotated
from qat.spec import FORWARD_ROLES, ROLES, Spec
from qat.wire import Codec
from qat_kernels import Cast
from qat_kernels.functional import (
    CastState,
    apply_cast,
    cast_shard,
    checked_amax,
    clip_gradient,
    default_backend,
    draw_seed,
    measure_amax,
    shard_state,
)
from qat_kernels.shards import Shard

# Is shown a tensor, its cast, and the mask of the elements that were clipped.
Observer: TypeAlias = Callable[[Tensor, Tensor, Tensor], None]


class KnownAmax(NamedTuple):
    """What this pass has measured of a tensor already, so that it is not measured again.

    Attributes:
        own: The tensor's amax.
        shared: The amax of a group that the tensor is in, and whose scale it takes.
    """

    own: Tensor | None = None
    shared: Tensor | None = None


class Uncast(CastState):
    """The state of a tensor that is only measured."""


UNKNOWN = KnownAmax()
_UNCAST = Uncast()
_STATELESS = CastState()


class Quantizer:
    """Casts one tensor of a layer. A layer builds its quantizers when its spec is set.

    A cast takes two steps. `state` measures the tensor, updates any stored amax and picks a
    seed; `apply` casts with that state, and gives the same result each time. A tensor that is
    to be rotated goes through `operand` first.

    Args:
        role: The field of `Spec` that it carries out, such as "input" or "grad_output".
        cast: That field's cast.
        stored: Its running or delayed amax, or None.

    Attributes:
        measures: Whether its tensor-level scale comes from a measured amax.
        is_precast: True for a weight that `qat.load` has filled with its cast values.
        observer: What `observed` has set, or None.
        is_repeatable: Whether an earlier cast can stand in for a new one, as it can unless casts
            are random or observed.
        shard: Which part of the tensor it is given, under tensor parallelism. None for all of it.
    """

    shard: Shard | None = None

    def __init__(self, role: str, cast: Cast, stored: StoredAmax | None = None) -> None:
        self.role, self.cast, self.stored = role, cast, stored
        self._casts_stack = False  # whether each x[i] is a tensor of its own
        self._kernel_cast = cast  # the part of the cast that `operand` leaves to the kernels
        self.measures = cast.measures_amax
        self.is_precast, self.is_repeatable = False, not cast.is_random
        self.observer: Observer | None = None
        # Even with a fixed amax, a single block's own amax decides whether it holds NaN.
        self._needs_own_amax = self.measures or cast.block == "tensor"
        self._is_random = cast.is_random
        self._casts_activations = role in ("input", "output")
        self._stateless = not (cast.has_tensor_scale or cast.is_random)

    def __repr__(self) -> str:
        return f"Quantizer({self.role}={self.cast})"

    def __call__(self, x: Tensor, layer: Any, dim: int = -1) -> Tensor:
        """Cast a tensor that meets no other in a product, with a straight-through gradient."""
        backend = default_backend(x)
        state = self.state(x, layer, phase_of(layer), backend)
        return self.apply(x, dim, state, backend)

    def of_shard(self, shard: Shard) -> Self:
        """A copy, for one call, that casts this rank's shard of the tensor."""
        result = copy.copy(self)
        result.shard = shard
        result._stateless = self._stateless and self.cast.block != "row"
        return result

    def operand(self, x: Tensor, dim: int) -> Tensor:
        """`x` as the other methods take it: padded for any rotation along `dim`."""
        return padded(x, self.cast, dim)

    def state(
        self,
        x: Tensor,
        layer: Any,
        phase: Phase,
        backend: str,
        known: KnownAmax = UNKNOWN,
        dim: int = -1,
    ) -> CastState:
        """The seed and the amax with which to cast `x`.

        Args:
            x: The tensor.
            layer: The layer whose buffer holds the stored amax, if there is one.
            phase: What to do with that amax.
            backend: The back end that casts `x`.
            known: What has been measured of `x` already.
            dim: The dimension along which it is rotated, if it is.
        """
        if self._stateless:
            return _STATELESS
        own, amax = known
        if own is None and self._needs_own_amax:
            own = measure_amax(x, backend, self._kernel_cast.hadamard, dim)
            own = own if self.shard is None else self.shard.maximum(own)
        if not self.measures:
            amax = checked_amax(x, self.cast, None)
        elif self.stored is not None:
            current = own if amax is None else amax
            assert current is not None
            amax = self.stored.step(current, layer, phase, self.role in FORWARD_ROLES, backend)
            if phase == "calibrate" and self._casts_activations:
                # A cast with this batch's amax would make later layers depend on the batching.
                return _UNCAST
        seed = draw_seed(self.cast, x.device) if self._is_random else None
        if self.shard is None:
            return CastState(seed, amax, own)
        state = CastState(None if seed is None else self.shard.agreed(seed), amax, own)
        covers = amax is own or self.cast.amax == "current"
        return shard_state(x, self._kernel_cast, dim, state, self.shard, covers)

    def apply(
        self, x: Tensor, dim: int, state: CastState, backend: str, rows: Tensor | None = None
    ) -> Tensor:
        """The cast of `x`, or of those `rows` of it, along `dim`, with a `state` and `backend`."""
        result = self.values(x, dim, state, backend, rows)
        if self.observer is not None and x.dim() > 0:
            passed = self.clip(torch.ones_like(result), x, dim, state, rows, always=True)
            seen = rotated(x, self._kernel_cast, dim) if rows is None else x[rows]
            self.observer(seen, result, passed == 0)
        return result

    def values(
        self,
        x: Tensor,
        dim: int,
        state: CastState,
        backend: str,
        rows: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        """`apply` without telling any observer, as the backward pass repeats it.

        Args:
            x: The tensor.
            dim: The dimension along which blocks run.
            state: What `state` returned for `x`.
            backend: The back end that casts `x`.
            rows: The rows to take, if `x` is a table.
            after: A compiled graph runs the cast no earlier than it has this tensor.
        """
        if isinstance(state, Uncast):
            return rotated(x, self._kernel_cast, dim)
        if self.shard is not None:
            return cast_shard(x, self._kernel_cast, dim, state, backend, self.shard)
        return apply_cast(x, self._kernel_cast, dim, state, backend, rows, after, self._casts_stack)

    def clip(
        self,
        grad: Tensor,
        x: Tensor,
        dim: int,
        state: CastState,
        rows: Tensor | None = None,
        always: bool = False,
    ) -> Tensor:
        """`grad` with zeros where `x`, after any rotation, is out of range, if that is clipped.

        Args:
            grad: The gradient of the result.
            x: The tensor that was cast.
            dim: The dimension along which blocks run.
            state: What `state` returned for `x`.
            rows: The rows that were taken, if `x` is a table.
            always: Clip even if the cast's gradient is the identity.
        """
        if isinstance(state, Uncast):
            return grad
        cast = self._kernel_cast.replace(gradient="clipped") if always else self._kernel_cast
        if self.shard is not None and cast.gradient == "clipped":
            return cast_shard(x, cast, dim, state, default_backend(x), self.shard, grad)
        return clip_gradient(grad, x, cast, dim, state, rows, self._casts_stack)

    def measure(self, matrix: Tensor) -> Tensor:
        """The amax of a matrix as this quantizer sees it: after any rotation of its rows."""
        matrix = padded(matrix.detach(), self.cast, -1)
        return measure_amax(matrix, default_backend(matrix), self.cast.hadamard)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Within the block, call `observer(tensor, its_cast, clipped_mask)` at each cast."""
        earlier = self.observer, self.is_repeatable
        self.observer, self.is_repeatable = observer, False
        try:
            yield
        finally:
            self.observer, self.is_repeatable = earlier


class TokenQuantizer(Quantizer):
    """Casts a tensor of activations so that no row's result depends on another row.

    A row is a run along the whole of the cast's dimension. Where a tensor-level scale would come
    from the current amax, each row takes its own. Training with a stored amax is the exception,
    as it measures the whole tensor. Its arguments are those of `Quantizer`.
    """

    def __init__(self, role: str, cast: Cast, stored: StoredAmax | None = None) -> None:
        super().__init__(role, _within_rows(cast), stored)
        self._kernel_cast = self.cast.replace(hadamard=None)
        self._casts_activations = True

    def operand(self, x: Tensor, dim: int) -> Tensor:
        """`x` after any rotation along `dim`, which comes before each row is measured."""
        return rotated(x, self.cast, dim)

    def state(
        self,
        x: Tensor,
        layer: Any,
        phase: Phase,
        backend: str,
        known: KnownAmax = UNKNOWN,
        dim: int = -1,
    ) -> CastState:
        """As `Quantizer.state`, with an amax of zero where each row is to take its own."""
        if self.measures and (self.stored is None or phase == "eval"):
            zero = x.new_zeros((), dtype=torch.float32)
            known = KnownAmax(zero, zero)
        state = super().state(x, layer, phase, backend, known, dim)
        # What was measured here is not the amax of the tensor that the backward pass casts.
        return state if isinstance(state, Uncast) else CastState(state.seed, state.amax)

    def values(
        self,
        x: Tensor,
        dim: int,
        state: CastState,
        backend: str,
        rows: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        """As `Quantizer.values`."""
        if not self.measures or state.amax is None:
            return super().values(x, dim, state, backend, rows, after)
        divisor, state = _row_divisors(x, dim, state.amax), _after_division(state)
        return (super().values(x / divisor, dim, state, backend, rows, after) * divisor).to(x.dtype)

    def clip(
        self,
        grad: Tensor,
        x: Tensor,
        dim: int,
        state: CastState,
        rows: Tensor | None = None,
        always: bool = False,
    ) -> Tensor:
        """As `Quantizer.clip`."""
        if self.measures and state.amax is not None:
            x, state = x / _row_divisors(x, dim, state.amax), _after_division(state)
        return super().clip(grad, x, dim, state, rows, always).to(grad.dtype)


def _within_rows(cast: Cast) -> Cast:
    """The nearest cast whose blocks, and whose choice of their scales, stay within a row."""
    if isinstance(cast.block, tuple):
        return cast.replace(block=cast.block[1])
    if cast.block != "tensor":
        return cast
    if cast.amax == "current" or cast.scale == "e4m3fn":
        return cast.replace(block="row")
    # One scale from a stored or fixed amax is kept, but `mse` would try it on every row.
    return cast.replace(scale_rounding="rceil") if cast.scale_rounding == "mse" else cast


def _row_divisors(x: Tensor, dim: int, amax: Tensor) -> Tensor:
    """Each row's amax if `amax` is zero, or else ones. They are at least fp32."""
    own = x.detach().abs().amax(dim, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
    return torch.where((amax == 0) & (own > 0), own, 1.0)


def _after_division(state: CastState) -> CastState:
    assert state.amax is not None
    return CastState(state.seed, torch.where(state.amax == 0, 1.0, state.amax))


class ProductQuantizers:
    """The quantizers of one product, named as in `Spec`. One is None where nothing is cast.

    The two roles of the input hold a tuple, since a bilinear product has two inputs.

    Attributes:
        casts_backward: Whether the backward pass has casts of its own, or is straight-through.
    """

    def __init__(
        self, spec: Spec, build: Callable[[str, Cast, int], Quantizer], inputs: int = 1
    ) -> None:
        def quantizer(role: str, index: int = 0) -> Quantizer | None:
            cast = spec.cast_for(role)
            return None if cast is None else build(role, cast, index)

        self.input = tuple([quantizer("input", i) for i in range(inputs)])
        self.weight = quantizer("weight")
        self.grad_output = quantizer("grad_output")
        self.output = quantizer("output")
        self.input_for_grad_weight = tuple(
            [quantizer("input_for_grad_weight", i) for i in range(inputs)]
        )
        self.weight_for_grad_input = quantizer("weight_for_grad_input")
        self.grad_output_for_grad_weight = quantizer("grad_output_for_grad_weight")
        self.output_codec = spec.output if isinstance(spec.output, Codec) else None
        self.casts_backward = spec.grad_output is not None
        self.compute_dtype = spec.compute_dtype

    @classmethod
    def stateless(cls, spec: Spec) -> "ProductQuantizers":
        """For a function, which has nowhere to store an amax and so uses the current one."""
        return cls(spec, lambda role, cast, _: Quantizer(role, cast))

    def __iter__(self) -> Iterator[Quantizer]:
        first = *self.input, self.weight, self.grad_output, self.output
        backward = self.weight_for_grad_input, self.grad_output_for_grad_weight
        return filter(None, (*first, *self.input_for_grad_weight, *backward))

    def of_shards(self, shard_of: Callable[[str], Shard]) -> Self:
        """A copy, for one call, in which each role casts the shard that `shard_of` gives it."""
        result = copy.copy(self)

        def split(quantizer: Quantizer | None) -> Quantizer | None:
            return quantizer and quantizer.of_shard(shard_of(quantizer.role))

        for role in ROLES:
            held = getattr(self, role)
            setattr(result, role, tuple(map(split, held)) if type(held) is tuple else split(held))
        return result

    @property
    def weight_unless_precast(self) -> Quantizer | None:
        """The weight's quantizer, unless the weight holds its cast values already."""
        return None if self.weight is None or self.weight.is_precast else self.weight

    def cast_output(self, x: Tensor, layer: Any, dim: int = -1) -> Tensor:
        """`x` after the spec's `output` cast or codec, if it has one."""
        if self.output is not None:
            return self.output(x, layer, dim)
        if self.output_codec is not None:
            rows = torch.atleast_1d(x).movedim(dim, -1)
            return self.output_codec(rows).movedim(-1, dim).reshape(x.shape)
        return x


def phase_of(layer: Any) -> Phase:
    """What a call of `layer` does with its stored amax."""
    if layer is None or not (layer.training or layer.calibrating):
        return "eval"
    if compat.is_exporting_onnx():
        return "eval"  # an ONNX graph has nowhere to store one
    return "calibrate" if layer.calibrating else "train"


def sharing_one_scale(amaxes: Sequence[Tensor]) -> list[KnownAmax]:
    """For tensors with these amaxes that take one scale: each one's own, and the largest."""
    shared = torch.stack(list(amaxes)).max()
    return [KnownAmax(own, shared) for own in amaxes]
