"""Checking, from the operators that really run, that a model is as quantized as it looks."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from qat._utils import compat
from qat.layers.base import QuantLayer, quantized_layers
from qat.model.modes import evaluating
from qat.model.registry import FLOAT_REASON
from qat.model.summary import float_reason, own_weights
from qat.ops.reuse import SeesEveryCast

_PRODUCTS = compat.PRODUCT_OPERATORS | {"grouped_matmul"}


class FloatProduct(NamedTuple):
    """A matrix product that ran on no cast operand, or on a weight that should have been cast.

    Attributes:
        module: The name of the module that ran it.
        weight: The name of the parameter that it used, if any.
        expected: Whether it has no weight, or one that `prepare` chose to leave in float.
    """

    module: str
    operator: str
    weight: str | None
    reason: str
    expected: bool


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` saw. It is true, and `ok`, when nothing ran in float unexpectedly.

    Attributes:
        idle_layers: The names of the converted layers whose cast did not run.
        float_products: Every product that ran in float, the expected ones included.
    """

    idle_layers: tuple[str, ...]
    float_products: tuple[FloatProduct, ...]

    @property
    def ok(self) -> bool:
        return not self.idle_layers and all(product.expected for product in self.float_products)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [
            f"{name or '(model)'}: converted, but its cast did not run" for name in self.idle_layers
        ]
        lines += [
            f"{p.module or '(model)'}: {p.operator} ran in float on {p.weight} ({p.reason})"
            for p in self.float_products
            if not p.expected
        ]
        lines = lines or ["ok: every cast ran, and no weight was multiplied in float unexpectedly"]
        expected = Counter(p.reason for p in self.float_products if p.expected)
        return "\n".join(
            lines + [f"in float as expected: {n} × {why}" for why, n in expected.items()]
        )


def verify(model: nn.Module, *example_inputs: Any, **keyword_inputs: Any) -> Verification:
    """Run `model` once, and report each cast that did not run and each product that ran in float.

    Any module can read a child's weight without calling the child, and so skip its casts. The
    model runs as it would be deployed, in eval mode without gradients, and is left unchanged.

    Args:
        model: A prepared model.
        *example_inputs: The arguments of one call of it.
        **keyword_inputs: That call's keyword arguments.

    Returns:
        A report. It is `ok` if no layer is in `idle_layers` and all `float_products` are expected.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> qat.verify(qat.prepare(torch.nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32))
        ok: every cast ran, and no weight was multiplied in float unexpectedly
    """
    layers = quantized_layers(model)
    watcher = _Watcher(model, compat.tree_leaves((example_inputs, keyword_inputs)))
    gpus = {p.device for p in model.parameters() if p.is_cuda}
    with ExitStack() as stack:
        # Hooks on the modules themselves would turn off the fast paths that this must catch.
        stack.enter_context(register_module_forward_pre_hook(watcher.enter))
        stack.enter_context(register_module_forward_hook(watcher.leave, always_call=True))
        with torch.random.fork_rng(gpus), evaluating(model), watcher:
            model(*example_inputs, **keyword_inputs)
    idle = [
        name
        for name, layer in layers.items()
        if layer not in watcher.casting
        and (layer.spec.input or layer.spec.output or _casts_weight(layer))
    ]
    return Verification(tuple(idle), tuple(watcher.products))


def _casts_weight(layer: QuantLayer) -> bool:
    return layer.spec.weight is not None and not layer.quantizers.weights_are_precast


class _Weight(NamedTuple):
    name: str
    owner: nn.Module


class _Watcher(SeesEveryCast):
    """Follows each tensor's origin: "data", "cast", or the weight that it is made from."""

    def __init__(self, model: nn.Module, inputs: list[Any]) -> None:
        super().__init__()
        self.names = {module: name for name, module in model.named_modules()}
        self.running = [model]
        self.casting: set[nn.Module] = set()
        self.products: dict[FloatProduct, None] = {}
        self.origins = WeakTensorKeyDictionary({x: "data" for x in inputs if isinstance(x, Tensor)})
        self.weight_names = {weight: name for name, weight in model.named_parameters()}
        for module in reversed(self.names):
            self._claim(module)

    def enter(self, module: nn.Module, _: object) -> None:
        if module in self.names:
            self.running.append(module)
            self._claim(module)  # a tied weight belongs to the module that is using it

    def leave(self, module: nn.Module, *_: object) -> None:
        if module in self.names:
            self.running.pop()

    def _claim(self, module: nn.Module) -> None:
        for weight in own_weights(module):
            is_matrix = weight.dim() > 1 and not self.weight_names.get(weight, "").endswith("bias")
            if is_matrix and not isinstance(module, nn.utils.parametrize.ParametrizationList):
                self.origins[weight] = _Weight(self.weight_names.get(weight, "weight"), module)
                self.origins[compat.local_tensor(weight)] = self.origins[weight]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():
            with self:  # composite operators, such as einsum, arrive whole in this mode
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket.__name__
        tensors = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        origins = [self.origins[x] for x in tensors if x in self.origins]
        if operator in _PRODUCTS or "scaled_dot_product" in operator:
            self._judge(operator, origins)

        origin: object = origins[0] if origins else None
        if func.namespace == "qat" and operator in ("fake_quant", "round_trip"):
            self.casting.add(self.running[-1])
            origin = "cast"
        elif not (func.is_view or operator in compat.COPY_OPERATORS) and (
            "data" in origins or "cast" in origins
        ):
            origin = "data"
        for x in compat.tree_leaves(result) if origin is not None else ():
            if isinstance(x, Tensor) and not isinstance(x, nn.Parameter):
                self.origins[x] = origin
        return result

    def _judge(self, operator: str, origins: list[Any]) -> None:
        module = self.running[-1]
        weights = [origin for origin in origins if isinstance(origin, _Weight)]
        if isinstance(module, QuantLayer) and "cast" in origins:
            weights = weights if _casts_weight(module) else []
        elif not weights:
            self._note(operator, None, "a product with no weight", expected=True)
        for name, owner in weights:
            chosen = (
                not _casts_weight(owner)
                if isinstance(owner, QuantLayer)
                else FLOAT_REASON in vars(owner)
            )
            reason = float_reason(owner) or (
                "its spec does not cast it, or it is cast already"
                if chosen
                else "its cast was skipped"
            )
            # Weights with one another, as in a parametrization, make a weight and not an output.
            self._note(operator, name, reason, expected=chosen or len(weights) == len(origins) > 1)

    def _note(self, operator: str, weight: str | None, reason: str, expected: bool) -> None:
        product = FloatProduct(self.names[self.running[-1]], operator, weight, reason, expected)
        self.products[product] = None
