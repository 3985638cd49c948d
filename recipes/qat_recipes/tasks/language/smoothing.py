"""Per-channel smoothing (SmoothQuant, Xiao et al., 2023), folded into the weights.

A few activation channels are far larger than the rest, and a block's shared scale then flushes
their neighbours. Dividing a channel where it is made and multiplying the weights that read it
leaves the float model's function as it was, and its layout too.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.model import evaluating


class Fold(NamedTuple):
    """A place where a scale can be folded in without changing the model's function.

    Attributes:
        producer: The norm or linear layer whose output channels are divided.
        consumers: The linear layers that read those channels, and whose weights are multiplied.
        repeats: How many query heads share each value head, under grouped-query attention.
        head_dim: The channels in each of those heads.
    """

    producer: Any
    consumers: list[Any]
    repeats: int = 1
    head_dim: int = 1


def smooth(model: Any, batches: list[Tensor], strength: float) -> int:
    """Smooth each fold that leaves its block's output unchanged, and return how many there were."""
    blocks = {block: list(_folds(block)) for block in model.modules() if any(_folds(block))}
    with evaluating(model):
        power, calls = _measure(model, blocks, batches)
        return sum(
            _try_fold(block, calls[block], fold, _scales(fold, power[fold.consumers[0]], strength))
            for block, folds in blocks.items()
            for fold in folds
        )


def _folds(block: nn.Module) -> Iterator[Fold]:
    """The folds of a Llama-shaped block, which most causal models follow."""
    attention, mlp = getattr(block, "self_attn", None), getattr(block, "mlp", None)
    projections: list[Any] = [getattr(attention, f"{name}_proj", None) for name in "qkvo"]
    q, k, v, o = projections
    gate, up, down = (getattr(mlp, f"{name}_proj", None) for name in ("gate", "up", "down"))
    if all(isinstance(layer, nn.Linear) for layer in (q, k, v, o)):
        yield from _after_norm(block, "input_layernorm", [q, k, v])
        yield Fold(v, [o], o.in_features // v.out_features, getattr(attention, "head_dim", 1))
    if all(isinstance(layer, nn.Linear) for layer in (gate, up, down)):
        yield from _after_norm(block, "post_attention_layernorm", [gate, up])
        yield Fold(up, [down])


def _after_norm(block: nn.Module, name: str, consumers: list[Any]) -> Iterator[Fold]:
    norm = getattr(block, name, None)
    if isinstance(getattr(norm, "weight", None), Tensor):
        yield Fold(norm, consumers)


def _measure(
    model: Any, blocks: dict[Any, list[Fold]], batches: list[Tensor]
) -> tuple[dict[Any, Tensor], dict[Any, Any]]:
    """Each consumer's mean square by input channel, and the arguments of one call of each block."""
    power: dict[Any, Tensor] = {}
    calls: dict[Any, Any] = {}

    def add_power(consumer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Each token counts alike, or the few with huge activations would set every scale.
        squares = inputs[0].flatten(0, -2).float().square()
        power[consumer] = power.get(consumer, 0) + (
            squares / squares.mean(1, keepdim=True).clamp(min=1e-30)
        ).mean(0)

    def keep_call(block: nn.Module, args: Any, kwargs: Any) -> None:
        calls[block] = args, kwargs

    with ExitStack() as hooks:
        for block, folds in blocks.items():
            hooks.enter_context(block.register_forward_pre_hook(keep_call, with_kwargs=True))
            for fold in folds:
                hooks.enter_context(fold.consumers[0].register_forward_pre_hook(add_power))
        for input_ids in batches:
            model(input_ids=input_ids, use_cache=False)
    return power, calls


def _scales(fold: Fold, power: Tensor, strength: float) -> Tensor:
    """What to divide each of the producer's channels by."""
    weights = torch.cat([consumer.weight for consumer in fold.consumers]).float().square().mean(0)
    power, weights = (
        x.view(-1, fold.repeats, fold.head_dim).mean(1).flatten() for x in (power, weights)
    )
    power, weights = (x.clamp(min=1e-6 * float(x.mean()) + 1e-30) for x in (power, weights))
    scales = power ** (strength / 2) / weights ** ((1 - strength) / 2)
    return scales / scales.log().mean().exp()


def _try_fold(block: nn.Module, call: Any, fold: Fold, scales: Tensor) -> bool:
    """Names can mislead, as with a norm that adds one to its weight, so the output decides."""

    def output() -> Tensor:
        result = block(*call[0], **call[1])
        return result[0] if isinstance(result, tuple) else result

    changed = [*fold.producer.parameters(), *(consumer.weight for consumer in fold.consumers)]
    if any(len(parameter) != len(scales) for parameter in fold.producer.parameters()):
        return False
    before, saved = output(), [parameter.clone() for parameter in changed]
    for parameter in fold.producer.parameters():
        parameter.div_(scales.view(-1, *[1] * (parameter.dim() - 1)))
    for consumer in fold.consumers:
        consumer.weight.mul_(
            scales.view(-1, 1, fold.head_dim).expand(-1, fold.repeats, -1).flatten()
        )
    if ((output() - before).norm(dim=-1) <= 1e-4 * before.norm(dim=-1)).all():
        return True
    for parameter, values in zip(changed, saved, strict=True):
        parameter.copy_(values)
    return False
