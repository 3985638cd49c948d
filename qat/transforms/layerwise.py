"""`gptq`: solving a prepared model's layers, in the order in which they run."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from qat.distributed.gathering import Gatherer, gathering
from qat.layers.base import QuantLayer, quantized_layers
from qat.model.modes import switched
from qat.transforms.batches import Batches
from qat.transforms.inputs import calls_in_order, openings
from qat.transforms.solver import Solver, obstacle
from qat_kernels.checks import number


class GPTQReport(NamedTuple):
    """What `gptq` did with each layer that casts a weight.

    Attributes:
        solved: The names of the layers that it changed, in the order in which they ran.
        left: Each layer, or each expert of one, that keeps its weights, with the reason. Its cast
            still rounds them to the nearest value.
    """

    solved: list[str]
    left: dict[str, str]


class NothingToSolveError(ValueError):
    """No layer of the model casts a weight that `gptq` can solve."""


def gptq(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    damping: float = 0.5,
    for_training: bool = False,
) -> GPTQReport:
    """Choose each weight's codes so that its layer's outputs stay close to those in float.

    Layers are solved in the order in which they run, each on the inputs that the solved ones give
    it. A layer first takes the float weight that best makes up for the cast of those inputs, and
    for part of their drift from the float model's. GPTQ then rounds that. Tokens with outlying
    norms are weighed down, and positions that an `attention_mask` marks as padding do not count.
    The weights are changed in place, to values from which the layer's own cast gives those codes,
    so the model can be trained or exported.

    Each stored amax is calibrated first. The model then runs twice on each batch, cast and in
    float, and all those passes are in memory at once. After an error, the layers that were solved
    stay so.

    A sharded model is gathered block by block. Every rank must call this, with the same batches,
    and each does all the work.

    Args:
        model: A prepared model. Linear layers, convolutions and stacked experts are solved.
        batches: As in `qat.calibrate`.
        forward: As in `qat.calibrate`. It is called in other threads, one at a time. Without it,
            the first tokens of a causal language model count for more, to keep its attention sink.
        damping: The least that is added to a Hessian's diagonal, as a share of its mean. Less
            fits the batches more closely, and other inputs worse.
        for_training: Store each weight as it was just before it was rounded. The codes are the
            same, but a small step can change those that were close. So can a change of dtype,
            which is why each is otherwise stored at its code's own value.

    Returns:
        The layers that were solved, and those that were left, of which it also warns.

    Raises:
        NothingToSolveError: No layer can be solved. The weights are then as they were.
        ValueError: A layer's inputs or weights are not finite, the model does not hold its
            weights, or the ranks' batches differ.
        RuntimeError: Another rank failed.
        TypeError: `batches` is one batch, and not an iterable of them.

    Example:
        >>> layer = qat.prepare(torch.nn.Linear(64, 16), "mxfp4")
        >>> qat.transforms.gptq(layer, [torch.randn(256, 64)]).left
        {}
        >>> torch.equal(qat.fake_quant(layer.weight, "mxfp4"), layer.weight)
        True
    """
    number("damping", damping, 0)
    with gathering(model) as weights:
        data = Batches(model, batches, forward, weights)
        weights.peers.agree((float(damping), for_training), "the ranks have different settings")
        solver = Solver(damping, on_grid=not for_training)
        solved, left = _solve(model, data, weights, solver, may_open=forward is None)
    if left:
        name, reason = next(iter(left.items()))
        first = f"{name or 'the model'}, as {reason}"
        if not solved:
            raise NothingToSolveError(f"GPTQ can solve no layer: not {first}")
        warnings.warn(f"GPTQ left {len(left)} to round to nearest, such as {first}", stacklevel=2)
    return GPTQReport(solved, left)


def _solve(
    model: nn.Module, data: Batches, weights: Gatherer, solver: Solver, may_open: bool
) -> GPTQReport:
    names = {x: name for name, x in quantized_layers(model).items() if _casts_weights(x)}
    if not names:
        raise NothingToSolveError("the model casts no weight; call qat.prepare before gptq")
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    left = {name: reason for layer, name in names.items() if (reason := obstacle(layer, owners))}
    pending = {layer: name for layer, name in names.items() if name not in left}
    solved: list[str] = []

    if pending:
        data.calibrate()
    with data.running(), switched(model, enabled=True) as mode, ExitStack() as stack:
        opened = openings(model, data) if may_open else None
        for layer, calls in calls_in_order(data, opened, pending, mode, stack):
            name = names[layer]
            with weights.changing([layer]), torch.autocast(data.device.type, enabled=False):
                try:
                    idle = solver.solve(layer, calls)
                except ValueError as error:
                    raise ValueError(f"cannot solve {name or 'the model'}: {error}") from None
            del calls  # or its tensors would outlast the passes' next step
            left |= {name + part: "no batch gave it an input but zero" for part in idle}
            solved += [] if name in left else [name]
    left |= dict.fromkeys(pending.values(), "no batch reached it")
    return GPTQReport(solved, left)


def _casts_weights(layer: QuantLayer) -> bool:
    return layer.spec.weight is not None and next(layer.parameters(), None) is not None
