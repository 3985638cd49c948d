"""A model's own logits, for a few positions at a time where that is known to give the same."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.model.families import pretrained_models
from qat.model.modes import evaluating, switched
from qat.model.swap import unwrapped
from qat_kernels.functional import is_dtensor

_can_defer: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Outputs(NamedTuple):
    """One forward pass.

    Attributes:
        features: What `to_logits` takes, for each position.
        to_logits: Gives the model's logits for any rows of the features.
        output: What the model returned. Where its head is left for later, the logits are not whole.
    """

    features: Tensor
    to_logits: Callable[[Tensor], Tensor]
    output: Any


def own_model(model: nn.Module) -> Any:
    """The model inside the wrappers of DDP, the compiler and PEFT."""
    inner: Any = unwrapped(model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is one of transformers' models, perhaps wrapped."""
    own = own_model(model)
    return pretrained_models(own)[:1] == [own]


def is_causal(model: Any) -> bool:
    """Whether it is one that predicts the next token of its own input."""
    if not (isinstance(model, nn.Module) and is_pretrained(model)):
        return False
    own = own_model(model)
    return own.can_generate() and not own.config.is_encoder_decoder


def outputs_of(model: Any, input_ids: Tensor, run: Callable[[], Any]) -> Outputs:
    """Call `run`, and leave the model's head for later if the logits can be had that way."""
    own = own_model(model)
    if model not in _can_defer:
        # Compiled code does not notice new hooks.
        is_compiled = any(compat.compiled_original(m) is not None for m in _wrappers(model))
        probe = input_ids[:1, :2]
        _can_defer[model] = not is_compiled and _logits_follow_from_head(unwrapped(model), probe)
    if not _can_defer[model]:
        output = run()
        return Outputs(output.logits, lambda logits: logits, output)

    head, seen = own.get_output_embeddings(), []

    def keep_one_position(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][:, -1:]

    with head.register_forward_pre_hook(keep_one_position):
        output = run()
    if compat.fsdp_policy(head) is None and any(map(is_dtensor, head.parameters())):
        # With `reshard_after_forward=True`, FSDP2 has put the head's weight away already.
        for unit in dict.fromkeys((unwrapped(model), own)):
            if compat.fsdp_policy(unit) is not None:
                unit.unshard()  # type: ignore[operator]
    return Outputs(seen[0], lambda rows: _after_head(own, head(rows)), output)


def _wrappers(model: nn.Module) -> list[nn.Module]:
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    return [model, *model.children()] if is_ddp else [model]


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
        values = torch.linspace(-200, 200, output.numel(), dtype=torch.float32)
        probes.append(values.view(output.shape).to(input_ids.device))
        return probes[-1].clone()

    with evaluating(model), switched(model, enabled=False), head.register_forward_hook(probe):
        own = model(input_ids=input_ids, use_cache=False).logits
    return (
        len(probes) == 1
        and probes[0].shape == own.shape == (*input_ids.shape, own.shape[-1])
        and torch.allclose(own.float(), _after_head(model, probes[0]), atol=1e-5)
    )
