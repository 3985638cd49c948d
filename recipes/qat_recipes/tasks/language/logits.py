"""A model's own logits, for a few positions at a time where that is known to give the same."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat.model import evaluating, switched
from qat_recipes.tasks.language.inputs import step_inputs

_can_defer: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Outputs(NamedTuple):
    """One forward pass.

    Attributes:
        features: What `to_logits` takes, for each position.
        to_logits: Gives the model's logits for any rows of the features.
        states: The hidden states, if they were asked for.
    """

    features: Tensor
    to_logits: Callable[[Tensor], Tensor]
    states: tuple[Tensor, ...]


def outputs_of(model: Any, batch: Mapping[str, Tensor], with_states: bool) -> Outputs:
    """Run the model, and leave its head for later if the logits can be had that way."""
    if model not in _can_defer:
        _can_defer[model] = _logits_follow_from_head(model, batch["input_ids"][:1, :2])
    inputs = step_inputs(model, batch)
    if not _can_defer[model]:
        output = model(**inputs, output_hidden_states=with_states)
        return Outputs(output.logits, lambda logits: logits, output.hidden_states)

    head, seen = model.get_output_embeddings(), []

    def keep_one_position(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][:, -1:]

    with head.register_forward_pre_hook(keep_one_position):
        output = model(**inputs, output_hidden_states=with_states)
    return Outputs(seen[0], lambda rows: _after_head(model, head(rows)), output.hidden_states)


def _after_head(model: Any, logits: Tensor) -> Tensor:
    """What most models do to their head's output: a scale, and a soft cap."""
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    scale /= getattr(config, "logits_scaling", None) or 1
    logits = logits if scale == 1 else logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def _logits_follow_from_head(model: Any, input_ids: Tensor) -> bool:
    """Whether `_after_head` is what this model does, tried on values that would meet any cap."""
    head, probes = model.get_output_embeddings(), []
    if head is None:
        return False

    def probe(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        probes.append(
            torch.linspace(-200, 200, output.numel()).view(output.shape).to(input_ids.device)
        )
        return probes[-1].clone()

    with evaluating(model), switched(model, enabled=False), head.register_forward_hook(probe):
        own = model(input_ids=input_ids, use_cache=False).logits
    return (
        len(probes) == 1
        and probes[0].shape == own.shape == (*input_ids.shape, own.shape[-1])
        and torch.allclose(own.float(), _after_head(model, probes[0]), atol=1e-5)
    )
