"""Per-channel smoothing (SmoothQuant, Xiao et al., 2023), folded into the weights.

A few activation channels are far larger than the rest, and a block's shared scale then flushes
their neighbours. Dividing a channel where it is made and multiplying the weights that read it
leaves the float model's function as it was, and its layout too.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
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
        first_row: Where those channels start, in a producer that is several projections fused.
    """

    producer: Any
    consumers: list[Any]
    repeats: int = 1
    head_dim: int = 1
    first_row: int = 0


def smooth(model: Any, batches: Sequence[Tensor | Mapping[str, Tensor]], strength: float) -> int:
    """Smooth each fold that leaves its block's output unchanged. Say and return how many did.

    A batch is token ids, or a mapping with `input_ids` and perhaps an `attention_mask`.
    """
    blocks = {block: list(_folds(block)) for block in model.modules() if any(_folds(block))}
    mappings = [{"input_ids": batch} if isinstance(batch, Tensor) else batch for batch in batches]
    with evaluating(model):
        power, calls = _measure(model, blocks, mappings)
        kept = [
            _try_fold(block, calls[block], fold, _scales(fold, power[fold.consumers[0]], strength))
            for block, folds in blocks.items()
            for fold in folds
            if fold.consumers[0] in power  # text does not reach a vision tower
        ]
    why = "" if kept else ", as the model has no Llama-shaped block"
    print(f"smoothing: kept {sum(kept)} of {len(kept)} folds{why}", file=sys.stderr)
    return sum(kept)


def _folds(block: nn.Module) -> Iterator[Fold]:
    """The folds of a Llama-shaped block, which most causal models follow."""
    attention, mlp = getattr(block, "self_attn", None), getattr(block, "mlp", None)
    if layers := _linears(attention, "q", "k", "v", "o") or _linears(attention, "qkv", "o"):
        *readers, o = layers
        yield from _after_norm(block, "input_layernorm", readers)
        rows = readers[-1].out_features
        values = rows if readers[1:] else (rows - o.in_features) // 2
        head_dim = getattr(attention, "head_dim", 1)
        yield Fold(readers[-1], [o], o.in_features // values, head_dim, rows - values)
    if layers := _linears(mlp, "gate", "up", "down") or _linears(mlp, "gate_up", "down"):
        *readers, down = layers
        yield from _after_norm(block, "post_attention_layernorm", readers)
        yield Fold(readers[-1], [down], first_row=readers[-1].out_features - down.in_features)


def _linears(parent: nn.Module | None, *names: str) -> list[Any]:
    """These projections, or none unless they are all linear layers."""
    layers = [getattr(parent, f"{name}_proj", None) for name in names]
    return layers if all(isinstance(layer, nn.Linear) for layer in layers) else []


def _after_norm(block: nn.Module, name: str, consumers: list[Any]) -> Iterator[Fold]:
    norm = getattr(block, name, None)
    if isinstance(getattr(norm, "weight", None), Tensor):
        yield Fold(norm, consumers)


def _measure(
    model: Any, blocks: dict[Any, list[Fold]], batches: list[Mapping[str, Tensor]]
) -> tuple[dict[Any, Tensor], dict[Any, Any]]:
    """Each consumer's mean square by input channel, and the arguments of one call of each block."""
    power: dict[Any, Tensor] = {}
    calls: dict[Any, Any] = {}
    masks = [batch.get("attention_mask", torch.ones_like(batch["input_ids"])) for batch in batches]
    average = sum(int(mask.sum()) for mask in masks) / len(masks)

    def add_power(consumer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Each token counts alike, or the few with huge activations would set every scale.
        squares = inputs[0].flatten(0, -2).float().square()
        squares = squares[real] if len(squares) == len(real) else squares  # some add positions
        shares = squares / squares.mean(1, keepdim=True).clamp(min=1e-30)
        power[consumer] = power.get(consumer, 0) + shares.mean(0) * (len(shares) / average)

    def keep_call(block: nn.Module, args: Any, kwargs: Any) -> None:
        calls[block] = args, kwargs

    with ExitStack() as hooks:
        for block, folds in blocks.items():
            hooks.enter_context(block.register_forward_pre_hook(keep_call, with_kwargs=True))
            for fold in folds:
                hooks.enter_context(fold.consumers[0].register_forward_pre_hook(add_power))
        for batch, mask in zip(batches, masks, strict=True):
            real = mask.flatten().bool()
            model(batch["input_ids"], attention_mask=batch.get("attention_mask"), use_cache=False)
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

    rows = [parameter[fold.first_row :] for parameter in fold.producer.parameters()]
    weights = [consumer.weight for consumer in fold.consumers]
    if any(len(part) != len(scales) for part in rows):
        return False

    def move(by: Tensor) -> None:
        for part in rows:
            part.div_(by.view(-1, *[1] * (part.dim() - 1)))
        for weight in weights:
            weight.mul_(by.view(-1, 1, fold.head_dim).expand(-1, fold.repeats, -1).flatten())

    before, saved = output(), [part.clone() for part in (*rows, *weights)]
    # Powers of two change no rounding, so the trial holds under TF32 as it does in fp32.
    exponents = scales.log2()
    move((exponents.sign() * exponents.abs().ceil()).exp2())
    holds = bool(((output() - before).norm(dim=-1) <= 1e-4 * before.norm(dim=-1)).all())
    for part, values in zip((*rows, *weights), saved, strict=True):
        part.copy_(values)
    if holds:
        move(scales)
    return holds
