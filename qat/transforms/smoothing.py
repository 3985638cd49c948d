"""Per-channel smoothing (SmoothQuant, Xiao et al., 2023), folded into the weights.

A few activation channels are far larger than the rest, and a block's shared scale then flushes
their neighbours. Dividing a channel where it is made and multiplying the weights that read it
leaves the float model's function as it was, and its layout too.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils.seeding import seeded
from qat.distributed.gathering import Gatherer, gathering
from qat.layers.base import quantized_layers
from qat.model.modes import switched
from qat.transforms.batches import Batches, as_rows, tensors_in
from qat.transforms.fold_checks import proven
from qat.transforms.folds import Fold, find_folds, moves, weight_by_inputs
from qat_kernels.checks import number


def smooth(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    strength: float = 0.4,
) -> dict[str, list[str]]:
    """Move range from outlying activation channels into the weights that read them.

    The first batch is traced, to find each norm or linear layer whose channels go only to linear
    layers, routers or experts. A fold is kept only if trying it leaves the model's output on that
    batch unchanged. So that batch must reach every layer that reads those channels. Every token
    counts alike in the scales, but for padding that an `attention_mask` marks.

    A sharded model is gathered block by block. Every rank must call this, with the same batches.

    Args:
        model: Any model. If it is prepared, it is measured in float and then calibrated again.
        batches: As in `qat.calibrate`.
        forward: As in `qat.calibrate`. It must return the model's output.
        strength: The share of each channel's range that moves, from 0 to 1.

    Returns:
        The name of each layer whose outputs were divided, with those of the layers that read them.

    Raises:
        ValueError: The output holds no tensor or is not repeatable, a layer's inputs are not
            finite, the model does not hold its weights, or the ranks' batches differ. The weights
            are then as they were.
        RuntimeError: Another rank failed.
        TypeError: `batches` is one batch, and not an iterable of them.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 16))
        >>> qat.transforms.smooth(model, [torch.randn(256, 64)])
        {'0': ['1']}
    """
    number("strength", strength, 0, 1)
    with gathering(model) as weights:
        data = Batches(model, batches, forward, weights)
        weights.peers.agree(float(strength), "the ranks have different strengths")
        return _smooth(model, data, weights, strength)


def _smooth(
    model: nn.Module, data: Batches, weights: Gatherer, strength: float
) -> dict[str, list[str]]:
    names = {module: name for name, module in model.named_modules()}
    layers = quantized_layers(model).values()
    if any(layer.quantizers.weights_are_precast for layer in layers):
        raise ValueError("the model holds cast weights, as after qat.load; smooth the float model")
    # A head stays in float unless it is named, and then has nothing to gain.
    heads = [x.get_output_embeddings() for x in names if hasattr(x, "get_output_embeddings")]
    idle = [head for head in heads if getattr(head, "spec", None) is None]

    def run() -> object:
        with seeded(data.device, 0):
            return data.run(data.each[0])

    with data.running(), switched(model, enabled=False):
        folds = [x for x in find_folds(model, run, weights) if not set(x.consumers) <= set(idle)]
        folds = proven(model, folds, run, weights)
        power = _power(folds, data)
        if bad := [names[layer] for layer, x in power.items() if not x.isfinite().all()]:
            raise ValueError(f"cannot smooth {bad[0]}: its inputs hold NaN or Inf")
        for fold in folds:
            with weights.changing([fold.producer, *fold.consumers]):
                scales = _scales(fold, power[fold.consumers[0]], strength)
                for _, tensor, move in moves(fold):
                    move(tensor(), scales)
    if layers and folds:
        data.calibrate()
    found: dict[str, list[str]] = {}
    for fold in folds:
        found.setdefault(names[fold.producer], []).extend(names[x] for x in fold.consumers)
    return found


def _power(folds: list[Fold], data: Batches) -> dict[Any, Tensor]:
    """The mean square of each input channel of each fold's first consumer."""
    means: dict[Any, list[tuple[Tensor, int]]] = {fold.consumers[0]: [] for fold in folds}

    def add(layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = tensors_in((args, kwargs))[0]
        squares = as_rows(x)[data.real_rows(x)].float().square()
        # Each token counts alike, or the few with huge activations would set every scale.
        shares = squares / squares.mean(1, keepdim=True).clamp(min=1e-30)
        means[layer].append((shares.mean(0) if len(shares) else shares.sum(0), len(shares)))

    with ExitStack() as hooks:
        for layer in means:
            hooks.enter_context(layer.register_forward_pre_hook(add, with_kwargs=True))
        for batch in data.each if folds else ():
            data.feed(batch)
    power: dict[Any, Any] = {}
    for layer, each in means.items():
        average = max(sum(count for _, count in each), 1) / len(each)
        power[layer] = sum(mean * (count / average) for mean, count in each)
    return power


def _scales(fold: Fold, power: Tensor, strength: float) -> Tensor:
    """What to divide each of the producer's channels by."""
    matrices: list[Any] = [weight_by_inputs(layer) for layer in fold.consumers]
    # Experts are reduced first, as their stack may not fit twice.
    rows = [x if x.dim() == 2 else x.norm(dim=1) for x in matrices]
    weights = torch.cat(rows).float().square().sum(0) / sum(x[..., 0].numel() for x in matrices)
    places = fold.reads.cpu()  # where sums repeat
    power, weights = (places.bincount(x.cpu()) / places.bincount() for x in (power, weights))
    power, weights = (x.clamp(min=1e-6 * float(x.mean()) + 1e-30) for x in (power, weights))
    scales = power ** (strength / 2) / weights ** ((1 - strength) / 2)
    scales = (scales / scales.log().mean().exp()).to(fold.channels.device)
    if fold.offset:  # a small gain, stored as its distance from 1, would lose its digits in bf16
        gains = (fold.producer.weight[fold.channels].float() + 1).abs()
        scales = scales.minimum((4 * gains).clamp(min=1))
    return scales
