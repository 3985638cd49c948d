"""The loss that casting each layer adds, estimated for all layers in one pass.

Casting a layer moves its output by some d, and to second order the loss rises by d'Hd / 2. With
the outer product of a gradient g for H, that is (g . d)^2 / 2, summed over positions.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.mixed_precision.groups import outermost_layers
from qat.mixed_precision.objective import Objective, TaskLoss, total_terms
from qat.model.caching import cached_weights
from qat.model.modes import switched
from qat.model.snapshot import borrowed
from qat.rules import RulesLike
from qat.spec import SpecLike
from qat.transforms.batches import tensors_in

# A layer's name, one of its outputs in float, and how far its casts move that.
_Move = tuple[str, Tensor, Tensor]


def sensitivity(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    spec: SpecLike = None,
    rules: RulesLike = None,
    loss: str | None = None,
    task_loss: TaskLoss | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """Estimate the loss that casting each layer alone adds.

    It takes one forward and one backward pass over the batches for all the layers, in eval mode.
    The model is left as it was, also after an error.

    Args:
        model: Any module, with no adapters.
        batches: As in `qat.calibrate`. They need no labels, unless `task_loss` does.
        forward: As in `qat.calibrate`. It must return the output, and leave gradients on.
        spec: As in `qat.prepare`; any stored amax is calibrated on the batches. With neither this
            nor `rules`, the model must be prepared, and its own casts are tried.
        rules: As in `qat.prepare`.
        loss: The divergence from the float model's outputs: "kl", "binary_kl" or "mse", as in
            `qat.distillation.Distiller`. A Hugging Face model with logits needs none.
        task_loss: In place of a divergence, `task_loss(output, batch)` gives the mean loss on the
            batch's labels, and how many examples or tokens it is the mean of.
        seed: Seeds the estimate of a divergence, and stochastic casts.

    Returns:
        Each layer's name with the mean loss that it adds, the largest first. That of a layer which
        no batch reaches is zero.

    Raises:
        ValueError: An argument is wrong, no gradient reaches the layers, or one is not finite.
        TypeError: An argument, or what one returns, has the wrong type.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> batches, rules = [torch.randn(32, 64)], {"0": "mxfp8", "1": "mxfp4"}
        >>> list(qat.mixed_precision.sensitivity(model, batches, rules=rules, loss="kl"))
        ['1', '0']
    """
    objective = Objective(model, batches, forward, loss, task_loss, seed)
    with ExitStack() as stack:
        if spec is not None or rules is not None:
            stack.enter_context(borrowed(model))
            objective.cast(spec, rules)
        if not (layers := outermost_layers(model)):
            raise ValueError("the model has no quantized layer, so sensitivity needs a spec")
        losses = added_losses(objective, layers)
    return dict(sorted(losses.items(), key=lambda pair: -pair[1]))


def added_losses(objective: Objective, names: Collection[str]) -> dict[str, float]:
    """For each of these converted layers, the estimate with only that layer cast."""
    model, moves = objective.model, list[_Move]()
    layers = {name: model.get_submodule(name) for name in names}
    totals, counts, is_reached = dict.fromkeys(names, 0.0), [], False
    with (
        torch.inference_mode(False),
        _frozen(model),
        cached_weights(model),
        switched(model, enabled=False),
        objective.running() as batches,
        torch.enable_grad(),
        ExitStack() as stack,
    ):
        for name, layer in layers.items():
            hook = partial(_record, moves, name)
            # Before any hook of the user's changes the output.
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        for batch in batches:
            value, terms = objective.probe(batch)
            counts.append(terms)
            if terms and moves and value.requires_grad:
                is_reached = True
                for name, product in _products(value, moves):
                    channels = 1 if hasattr(layers[name], "out_channels") else -1
                    totals[name] += float(product.sum(channels).square().sum()) / 2
            moves.clear()
    terms = total_terms(counts)
    if not is_reached:
        raise ValueError("the loss has no gradient at any layer; does forward detach its output?")
    if failed := [name for name, total in totals.items() if not math.isfinite(total)]:
        raise ValueError(f"the output or the gradient of {failed[0] or 'the model'} is not finite")
    return {name: total / terms for name, total in totals.items()}


def _products(value: Tensor, moves: list[_Move]) -> list[tuple[str, Tensor]]:
    """Each move times the gradient of `value` at its output."""
    names, outputs, distances = zip(*moves, strict=True)
    grads = torch.autograd.grad(value, outputs, materialize_grads=True)
    # In place, as there are as many of these as the model has activations.
    return [(n, d.mul_(g)) for n, d, g in zip(names, distances, grads, strict=True)]


def _record(
    moves: list[_Move], name: str, layer: nn.Module, args: Any, kwargs: Any, result: Any
) -> Any:
    """The float result, in tensors at which the gradient can be taken."""
    if not torch.is_grad_enabled():
        raise ValueError(
            f"{name or 'the model'} runs with gradients off, and its estimate needs them; remove "
            "the torch.no_grad or torch.inference_mode around it, or leave it in float by a rule"
        )
    with torch.no_grad(), switched(layer, enabled=True):
        casts = iter(tensors_in(layer.forward(*args, **kwargs)))

    def watched(y: Tensor) -> Tensor:
        cast = next(casts)
        if not y.is_floating_point():
            return y
        y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_()
        moves.append((name, y, cast.float() - y.detach()))
        return y.clone()  # what follows may work in place

    return compat.tree_map_only(Tensor, watched, result)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """No layer keeps its input for the gradient of a weight within the block."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trained:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trained:
            weight.requires_grad_()
