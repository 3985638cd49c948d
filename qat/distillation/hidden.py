"""Matching the teacher's hidden states."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.rules import covered_modules


def matching_names(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The outermost modules that each pattern matches, so that "layers.*" is the blocks."""
    names, found = [name for name, _ in model.named_modules()], []
    for pattern in patterns:
        try:
            covered_modules(model, {pattern: None})
        except ValueError as error:  # it has the closest names
            raise ValueError(str(error).replace(" in rules ", " in hidden ")) from None
        matches = dict.fromkeys(fnmatch.filter(names, pattern))
        found += [name for name in matches if name.rpartition(".")[0] not in matches]
    return list(dict.fromkeys(found))


@contextmanager
def recording(model: nn.Module, names: Sequence[str], states: list[Tensor]) -> Iterator[None]:
    """Within the block, add to `states` the first tensor that these modules return at each call."""
    called, wants_gradients = set(), torch.is_grad_enabled()

    def keep(module: nn.Module, _: Any, output: Any) -> None:
        is_trained = any(weight.requires_grad for weight in module.parameters())
        if wants_gradients and is_trained and not torch.is_grad_enabled():
            raise ValueError(
                "a module in hidden runs without gradients, as it does under reentrant "
                "checkpointing; use use_reentrant=False"
            )
        if tensors := [x for x in compat.tree_leaves(output) if isinstance(x, Tensor)]:
            called.add(module)
            states.append(tensors[0].clone())  # the next layer may work in place

    with ExitStack() as stack:
        if names:  # compiled code does not notice new hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(keep))
        yield
    if idle := [name for name in names if model.get_submodule(name) not in called]:
        raise ValueError(f"hidden names {idle[0]}, which is not called or returns no tensor")


def position_weights(counted: Tensor, mask: Tensor | None) -> Tensor:
    """Weights that average 1: a row's share of the labels, spread over its unmasked positions.

    Both losses are then means over the labels, so batches add up to one large batch.
    """
    real = torch.ones_like(counted) if mask is None else mask.bool()
    labels, positions = counted.sum(1, keepdim=True), real.sum(1, keepdim=True)
    return real * (labels * counted.numel()) / (positions * labels.sum()).clamp(min=1)


def hidden_state_loss(
    states: Sequence[Tensor], targets: Sequence[Tensor], weights: Tensor | None, log1p: bool
) -> Tensor:
    """The squared error of each state over its size, on average.

    It is taken token by token where a state has the positions of `weights`, and else by example.
    """
    if [x.shape for x in states] != [x.shape for x in targets]:
        raise ValueError(
            "the teacher's hidden states differ from the model's in number or shape, so "
            "hidden_weight must be 0"
        )
    means = []
    for x, target in zip(states, targets, strict=True):
        if weights is not None and x.shape[:-1] == (weights.numel(),):
            x, target = (state.unflatten(0, weights.shape) for state in (x, target))
        shares = weights if weights is not None and x.shape[-3:-1] == weights.shape else None
        if shares is None:
            x, target = (state.reshape(len(state), -1) for state in (x, target))
        sizes = target.float().square().sum(-1)
        error = (x.float() - target).square().sum(-1) / sizes.clamp(min=1e-12)
        # A state of zeros, as a ReLU may give, has no size to measure by.
        error = (error.log1p() if log1p else error).where(sizes != 0, 0)
        means.append((error if shares is None else error * shares).mean())
    return torch.stack(means).mean()
