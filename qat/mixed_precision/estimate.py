"""The loss that casting each layer adds, estimated for all layers in one pass.

Casting a layer moves its output by some d, and to second order the loss rises by d'Hd / 2. With
the outer product of the loss's gradient g for H, that is (g . d)^2 / 2, summed over positions.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import qat
from qat.model import evaluating, switched


def added_losses(module: Any, batches: list[Any]) -> dict[str, float]:
    """For each converted layer of the module's model, the estimate with only that layer cast."""
    layers = qat.quantized_layers(module.model)
    # An attention layer counts with its output projection, which it does not call while in float.
    held = {inner for layer in layers.values() for inner in layer.modules() if inner is not layer}
    totals = {name: 0.0 for name, layer in layers.items() if layer not in held}
    outputs: list[tuple[str, Tensor, Tensor]] = []

    def watch(name: str) -> Any:
        def hook(layer: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
            y = _first(result).clone().requires_grad_()
            outputs.append((name, y, _first(_cast_call(layer, args, kwargs)) - y.detach()))
            # A copy, since what follows may work in place.
            return (y.clone(), *result[1:]) if isinstance(result, tuple) else y.clone()

        return layers[name].register_forward_hook(hook, with_kwargs=True)

    terms = 0.0
    with ExitStack() as hooks, evaluating(module), qat.disabled(module.model), torch.enable_grad():
        hooks.enter_context(qat.cached_weights(module.model))
        for name in totals:
            hooks.enter_context(watch(name))
        for batch in batches:
            loss, count, _ = module.predict(batch)
            grads = torch.autograd.grad(loss, [y for _, y, _ in outputs], materialize_grads=True)
            for (name, _, moved), grad in zip(outputs, grads, strict=True):
                channels = 1 if hasattr(layers[name], "out_channels") else -1
                totals[name] += float((grad * moved).float().sum(channels).square().sum()) / 2
            terms += float(count)
            outputs.clear()
    return {name: total / max(terms, 1) for name, total in totals.items()}


@torch.no_grad()
def _cast_call(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    with switched(layer, enabled=True):
        return layer.forward(*args, **kwargs)


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
