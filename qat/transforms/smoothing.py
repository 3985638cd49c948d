"""Per-channel smoothing (SmoothQuant, Xiao et al., 2023), folded into the weights.

A few activation channels are far larger than the rest, and a block's shared scale then flushes
their neighbours. Dividing a channel where it is made and multiplying the weights that read it
leaves the float model's function as it was, and its layout too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils.seeding import seeded
from qat.layers.base import quantized_layers
from qat.model.calibrate import calibrate
from qat.model.modes import switched
from qat.transforms.batches import Batches, as_rows, tensors_in
from qat.transforms.folds import Fold, find_folds, parameters_by_outputs, weight_by_inputs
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

    Args:
        model: Any model. If it is prepared, it is measured in float and then calibrated again.
        batches: As in `qat.calibrate`.
        forward: As in `qat.calibrate`. It must return the model's output.
        strength: The share of each channel's range that moves, from 0 to 1.

    Returns:
        The name of each layer whose outputs were divided, with those of the layers that read them.

    Raises:
        ValueError: The output holds no tensor or is not repeatable, a layer's inputs are not
            finite, or the model is sharded or offloaded. The weights are then as they were.
        TypeError: `batches` is one batch, and not an iterable of them.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 16))
        >>> qat.transforms.smooth(model, [torch.randn(256, 64)])
        {'0': ['1']}
    """
    number("strength", strength, 0, 1)
    data = Batches(model, batches, forward)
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
        folds = [x for x in find_folds(model, run) if not set(x.consumers) <= set(idle)]
        folds = _proven(folds, run)
        power = _power(folds, data)
        if bad := [names[layer] for layer, x in power.items() if not x.isfinite().all()]:
            raise ValueError(f"cannot smooth {bad[0]}: its inputs hold NaN or Inf")
        for fold in folds:
            scales = _scales(fold, power[fold.consumers[0]], strength)
            for tensor, move in _moves(fold):
                move(tensor, scales)
    if layers and folds:
        calibrate(model, data.each, forward)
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
            data.run(batch)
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


def _moves(fold: Fold) -> Iterator[tuple[Tensor, Callable[[Tensor, Tensor], object]]]:
    """Each tensor of a fold, and what changes it in place, given the scales."""

    def divide(offset: int, x: Tensor, scales: Tensor) -> None:
        rows = x[fold.channels].to(torch.promote_types(x.dtype, torch.float32)) + offset
        x[fold.channels] = (rows / scales.view(-1, *[1] * (x.dim() - 1)) - offset).to(x.dtype)

    for x, offset in zip(parameters_by_outputs(fold.producer), (fold.offset, 0), strict=False):
        yield x, partial(divide, offset)
    for layer in fold.consumers:
        weight: Any = weight_by_inputs(layer)
        yield weight, lambda x, scales: x.mul_(scales[fold.reads].to(x.device))


def _proven(folds: list[Fold], run: Callable[[], object]) -> list[Fold]:
    """The folds that leave the output unchanged. All are tried at once, and halved if they fail."""

    def outputs() -> list[Tensor]:
        found = [x for x in tensors_in(run()) if x.is_floating_point()]
        if not found:
            raise ValueError("smoothing compares outputs, so forward must return the model's")
        return [x.nan_to_num(0, 0, 0) for x in found]

    def distance() -> float:
        return max(map(_distance, outputs(), expected))

    def holding(tried: list[Fold]) -> list[Fold]:
        with _on_trial(tried):
            if not tried or distance() <= tolerance:
                return tried
        half = len(tried) // 2
        return holding(tried[:half]) + holding(tried[half:]) if half else []

    with ExitStack() as stack:
        # 1 + w would be rounded otherwise than a power of two times it.
        for weight in (fold.producer.weight for fold in folds if fold.offset):
            stack.callback(weight.copy_, weight.clone())
            weight.zero_()
        expected = outputs()
        if (noise := distance()) > 1e-2:
            raise ValueError("smoothing compares outputs, and two runs on one batch differ")
        # Sums may be taken in any order on a GPU, and halving loses fp16's smallest values.
        dtypes = {x.dtype for x in (*expected, *(fold.producer.weight for fold in folds))}
        tolerance = max(4 * noise, 1e-2 if torch.float16 in dtypes else 1e-5)
        return holding(folds)


def _distance(x: Tensor, expected: Tensor) -> float:
    if x.shape != expected.shape:
        return 1.0
    return float((x - expected).float().norm() / expected.float().norm().clamp(min=1e-30))


@contextmanager
def _on_trial(folds: list[Fold]) -> Iterator[None]:
    """Fold in powers of two within the block. They change no rounding, in bf16 or under TF32."""
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for fold in folds:
            signs = torch.randint(2, fold.channels.shape, generator=generator, device="cpu") * 2 - 1
            scales = signs.float().exp2().to(fold.channels.device)
            for tensor, move in _moves(fold):
                # A copy is kept only where moving back is not exact, to save memory.
                before = tensor.clone()
                move(tensor, scales)
                move(back := tensor.clone(), 1 / scales)
                if torch.equal(back, before):
                    stack.callback(move, tensor, 1 / scales)
                else:
                    stack.callback(tensor.copy_, before)
        yield
