"""What every quantized layer shares: a spec, and the quantizers that are built from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.quantizers import LayerQuantizers
from qat.ops.autograd import quantized_product
from qat.ops.local import local
from qat.ops.products import as_tokens, matmul_for, shaped_like
from qat.ops.quantizer import UNKNOWN, KnownAmax
from qat.ops.reuse import is_capturing, may_reuse
from qat.ops.weight_cache import WeightCache
from qat.spec import Spec, SpecLike, as_spec

# Under one converted layer in a Lightning checkpoint. A float layer's error then quotes it.
CHECKPOINT_MARKER = "<quantized: load this with qat.lightning.load_from_checkpoint>"

_INSTANCE_STATE = (
    *("quantizers", "_enabled", "_calibrating", "_blocks", "recompute_guard"),
    *("lora_link", "lora_links", "_spec", "_casts_something"),
)


class WeightPart(NamedTuple):
    """A parameter, or a part of one, that is cast as one tensor.

    Attributes:
        name: The parameter's name in its layer.
        view: From the parameter to a view of the part, with the summed dimensions last.
        product: Which of the layer's `product_names` uses it.
        expert: Which of several stacked experts it belongs to.
        summed: How many of the view's last dimensions the product sums.
    """

    name: str = "weight"
    view: Callable[[Tensor], Tensor] = torch.ops.aten.alias
    product: str = ""
    expert: int = 0
    summed: int = 1

    def matrix(self, parameter: Tensor) -> Tensor:
        """The part of `parameter` as the matrix that is cast, with blocks along its rows."""
        view = self.view(parameter)
        split = view.dim() - self.summed
        return view.reshape(math.prod(view.shape[:split]), math.prod(view.shape[split:]))


class Block:
    """One opening of a block such as `qat.disabled`, with the mode that it puts layers in."""

    def __init__(self, enabled: bool, calibrating: bool) -> None:
        self.enabled, self.calibrating = enabled, calibrating


class OpenBlocks:
    """The blocks that a layer is in, oldest first. Threads may close them in any order.

    Attributes:
        blocks: Those that set its mode.
        cache: What those of `qat.cached_weights` keep.
    """

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.cache = WeightCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenBlocks, ()  # no block would ever let go of a copy


# Stays empty: a layer gets its own before it enters a block.
_NO_BLOCKS = OpenBlocks()


class QuantLayer(compat.SkipsEntry):
    """The base of every quantized layer. List it first: `class Mine(QuantLayer, Original)`.

    `qat.prepare` swaps classes without calling `__init__`, so a subclass keeps no state of its
    own. Its `forward` runs the original's unless `self.quantizing`, and otherwise does its
    products with `self.linear`. To have its weights packed in an export, it overrides
    `weight_parts`.

    Args:
        *args: The original layer's arguments.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The original layer's keyword arguments.

    Attributes:
        product_names: One name for each product in the layer, so that each stores its own amax.
        quantizers: One `Quantizer` for each tensor that the layer casts. Iterate over it.
    """

    product_names: tuple[str, ...] = ("",)
    quantizers: LayerQuantizers = LayerQuantizers(Spec())
    recompute_guard: Callable[[], None] | None = None
    skipped_entry = CHECKPOINT_MARKER
    _enabled: bool = True
    _calibrating: bool = False
    _blocks: OpenBlocks = _NO_BLOCKS
    _spec: Spec = Spec()
    _casts_something: bool = False

    def __init__(self, *args: Any, spec: SpecLike = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spec = spec

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A shallow copy would otherwise share these with its original.
        super().__setstate__(state | {"_blocks": OpenBlocks(), "recompute_guard": None})

    @property
    def spec(self) -> Spec:
        """The layer's casts. Assign a `Spec` or a preset's name to change them."""
        return self._spec

    @spec.setter
    def spec(self, value: SpecLike) -> None:
        spec = self.usable_spec(self, as_spec(value))
        quantizers = self.build_quantizers(spec)
        quantizers.install(self, replaced=self.quantizers)
        self._spec, self.quantizers, self._casts_something = spec, quantizers, not spec.is_float
        # Made now, so that two threads cannot each make their own.
        open_blocks(self).cache.clear()
        compat.remove_hook(self, _stay_visible)
        if self._casts_something and isinstance(self, nn.Linear | nn.MultiheadAttention):
            self.register_forward_pre_hook(_stay_visible)

    @property
    def enabled(self) -> bool:
        """False inside `qat.disabled`. What is assigned holds outside such blocks."""
        enabled = self._enabled
        for block in self._blocks.blocks:
            enabled = block.enabled
        return enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value

    @property
    def calibrating(self) -> bool:
        """True inside `qat.calibrate`. What is assigned holds outside it."""
        calibrating = self._calibrating
        for block in self._blocks.blocks:
            calibrating = calibrating or block.calibrating
        return calibrating

    @calibrating.setter
    def calibrating(self, value: bool) -> None:
        self._calibrating = value

    @property
    def quantizing(self) -> bool:
        """Whether `forward` must cast: the spec casts something, and the layer is enabled.

        Raises:
            RuntimeError: A checkpointed pass is being repeated across `qat.disabled`. Every
                forward pass reads this property, so it is where that is found out. The same goes
                for a trace by `torch.onnx.export(..., dynamo=False)`.
        """
        if self.recompute_guard is not None:
            self.recompute_guard()
        if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "torch's older ONNX exporter cannot trace a prepared model; pass dynamo=True, or "
                "call qat.export(model, folder, 'onnx', example_inputs=...)"
            )
        return self.enabled and self._casts_something

    @property
    def weight_cache(self) -> WeightCache | None:
        """What `qat.cached_weights` keeps for the layer, or None if this call may not use it."""
        if torch.is_grad_enabled() or not may_reuse():
            return None
        cache = self._blocks.cache
        return cache if cache.blocks and not is_capturing() else None

    @property
    def amax_buffers(self) -> dict[str, Tensor]:
        """The buffers that hold a stored amax, by name."""
        # Torch's tensor-parallel styles turn each buffer into a replicated DTensor.
        return {name: local(getattr(self, name)) for name in self.quantizers.buffers}

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        """The part of `spec` that applies to `layer`.

        Args:
            layer: The layer. Its class has not been swapped yet, so an error changes nothing.
            spec: The spec that was asked for.

        Returns:
            The spec that the layer gets.

        Raises:
            ValueError: The layer cannot follow the spec.
        """
        return spec

    def build_quantizers(self, spec: Spec) -> LayerQuantizers:
        """The quantizers for `spec`: by default, those of a matrix product for each name."""
        return LayerQuantizers(spec, self.product_names)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        product: str = "",
        expert: int = 0,
        input_amax: KnownAmax = UNKNOWN,
        weight_amax: KnownAmax = UNKNOWN,
    ) -> Tensor:
        """`torch.nn.functional.linear` under this layer's spec.

        Args:
            x: The input, [..., in].
            weight: The weight, [out, in].
            bias: Added in float.
            product: Which of `product_names` this is.
            expert: Which of several stacked experts it belongs to.
            input_amax: What this pass has measured of `x` already.
            weight_amax: The same for the weight, with any amax that it shares with others.

        Returns:
            Q(x) @ Q(weight).T + bias, after any `output` cast.

        Raises:
            ValueError: `x` does not have the weight's number of features.
        """
        quantizers, tokens = (
            self.quantizers.products[product, expert],
            as_tokens(x, weight.shape[-1]),
        )
        result = quantized_product(
            *(matmul_for(weight), quantizers, self, (tokens,), weight, bias),
            input_amax=input_amax,
            weight_amax=weight_amax,
        )
        return shaped_like(x, quantizers.cast_output(result, self))

    def weight_parts(self) -> list[WeightPart]:
        """How the weights are cast. With no parts, an export stores them in float."""
        return []

    def effective_weight(self, stored: Tensor, name: str = "weight") -> Tensor:
        """What is cast, from the `stored` values of the parameter `name`. Under LoRA, W + BA."""
        return stored

    def scale_group(self) -> list[tuple["QuantLayer", WeightPart]]:
        """The weight parts, of this layer or of others, that share its tensor-level scale."""
        return []

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), str(self._spec)]))

    def around_move(self, move: Callable[[], object]) -> None:
        # A stored amax follows the model to another device, but never to another dtype.
        before = self.amax_buffers
        move()
        for name, values in before.items():
            device = getattr(self, name).device
            moved = torch.zeros_like(values, device=device) if values.is_meta else values.to(device)
            setattr(self, name, moved)
        self.quantizers.reset_replays(self)

    def after_load(self, state_dict: dict[str, Any], prefix: str, missing: list[str]) -> None:
        if any(prefix + part.name in state_dict for part in self.weight_parts()):
            self.quantizers.weights_are_precast = False
        weights = dict(self.named_parameters())
        all_replaced = weights and all(prefix + name in state_dict for name in weights)
        for name, values in self.amax_buffers.items():
            if prefix + name in missing:
                missing.remove(prefix + name)
            if all_replaced and prefix + name not in state_dict:
                # A float checkpoint has no amax, and its weights make the old one stale.
                values = torch.zeros_like(values, device=next(iter(weights.values())).device)
            # `assign=True` takes the file's dtype and strides.
            setattr(self, name, values.float().contiguous())
        self.quantizers.reset_replays(self)


def _stay_visible(*_: object) -> None:
    """Torch's encoder layers have a fast path that skips their children, unless one has a hook."""


def open_blocks(layer: QuantLayer) -> OpenBlocks:
    """The blocks that `layer` is in, for those that open and close one."""
    if layer._blocks is _NO_BLOCKS:
        layer._blocks = OpenBlocks()
    return layer._blocks


def is_switched_off(layer: QuantLayer) -> bool:
    """Whether `layer` is in float now, and will be when every block has closed."""
    return not (layer.enabled or layer._enabled)


def clear_quantization(layer: QuantLayer) -> None:
    """Take off a layer all that it holds beyond the state of the one that it replaced."""
    layer.spec = None
    for name in _INSTANCE_STATE:
        vars(layer).pop(name, None)


def check_model(model: object) -> None:
    """Raise TypeError unless `model` is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def quantized_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """Find the converted layers of a model.

    Args:
        model: Any module.

    Returns:
        Each `QuantLayer` in it, by name.

    Raises:
        TypeError: `model` is not a module.
    """
    check_model(model)
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantLayer)}


def refuse_rotation(spec: Spec, roles: tuple[str, ...], why: str) -> None:
    """Raise ValueError, giving `why` as the reason, if any of these roles has a rotation."""
    for role in roles:
        cast = spec.cast_for(role)
        if cast is not None and cast.hadamard is not None:
            raise ValueError(f"{role} must have hadamard=None here, as {why}; got {cast.hadamard}")
