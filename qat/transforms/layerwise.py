"""`gptq`: solving a prepared model's layers, in the order in which they run."""

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.layers.base import QuantLayer, quantized_layers
from qat.model.calibrate import calibrate
from qat.model.modes import switched
from qat.transforms.batches import Batches
from qat.transforms.lockstep import Pass
from qat.transforms.solver import Call, Solver, obstacle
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


def gptq(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    damping: float = 0.1,
) -> GPTQReport:
    """Choose each weight's codes so that its layer's outputs stay close to those in float.

    Layers are solved in the order in which they run, each on the inputs that the solved ones give
    it. A layer first takes the float weight that best makes up for the cast of those inputs, and
    GPTQ then rounds that. Tokens with outlying norms are weighed down, and positions that an
    `attention_mask` marks as padding do not count. The weights are changed in place, to values
    from which the layer's own cast gives those codes, so the model can be trained or exported.

    Each stored amax is calibrated first. The model then runs once on each batch, and all those
    passes are in memory at once. After an error, the layers that were solved stay so.

    Args:
        model: A prepared model. Linear layers, convolutions and stacked experts are solved.
        batches: As in `qat.calibrate`.
        forward: As in `qat.calibrate`. It is called in other threads, one at a time.
        damping: The least that is added to a Hessian's diagonal, as a share of its mean. Less
            fits the batches more closely, and other inputs worse.

    Returns:
        The layers that were solved, and those that were left, of which it also warns.

    Raises:
        ValueError: No layer can be solved, a layer's inputs or weights are not finite, or the
            model is sharded or offloaded.
        TypeError: `batches` is one batch, and not an iterable of them.

    Example:
        >>> layer = qat.prepare(torch.nn.Linear(64, 16), "mxfp4")
        >>> qat.transforms.gptq(layer, [torch.randn(256, 64)]).left
        {}
        >>> torch.equal(qat.fake_quant(layer.weight, "mxfp4"), layer.weight)
        True
    """
    number("damping", damping, 0)
    data = Batches(model, batches, forward)
    names = {x: name for name, x in quantized_layers(model).items() if _casts_weights(x)}
    if not names:
        raise ValueError("the model casts no weight; call qat.prepare before qat.transforms.gptq")
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    left = {name: reason for layer, name in names.items() if (reason := obstacle(layer, owners))}
    pending = {layer: name for layer, name in names.items() if name not in left}
    solver, solved = Solver(damping), []

    if pending:
        calibrate(model, data.each, forward)
    with data.running(), switched(model, enabled=True), ExitStack() as stack:
        for layer, calls in _in_order(data, pending, stack):
            name = names[layer]
            try:
                with torch.autocast(data.device.type, enabled=False):
                    idle = solver.solve(layer, calls)
            except ValueError as error:
                raise ValueError(f"cannot solve {name or 'the model'}: {error}") from None
            left |= {name + part: "no batch gave it an input but zero" for part in idle}
            solved += [] if name in left else [name]
    left |= dict.fromkeys(pending.values(), "no batch reached it")
    if left:
        name, reason = next(iter(left.items()))
        first = f"{name or 'the model'}, as {reason}"
        if not solved:
            raise ValueError(f"GPTQ can solve no layer: not {first}")
        warnings.warn(f"GPTQ left {len(left)} to round to nearest, such as {first}", stacklevel=2)
    return GPTQReport(solved, left)


def _casts_weights(layer: QuantLayer) -> bool:
    return layer.spec.weight is not None and next(layer.parameters(), None) is not None


def _in_order(
    data: Batches, pending: dict[QuantLayer, str], stack: ExitStack
) -> Iterator[tuple[QuantLayer, list[Call]]]:
    """Each layer as the batches reach it, with the calls that wait for it. It leaves `pending`."""

    def wait(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in pending and isinstance(thread := threading.current_thread(), Pass):
            given = inspect.signature(layer.forward).bind(*args, **kwargs)
            inputs: list[Tensor] = [*given.args, *given.kwargs.values()]
            thread.wait_before(layer, Call(inputs, data.real_rows(inputs[0])))

    for layer in pending:
        stack.enter_context(layer.register_forward_pre_hook(wait, with_kwargs=True))
    passes = ready = [Pass(partial(data.run, batch), data.device) for batch in data.each]
    for each in passes:
        stack.callback(each.end)
    order: dict[Any, int] = {layer: place for place, layer in enumerate(pending)}
    while pending:
        for each in ready:
            each.advance()
        waiting: list[Any] = [each.layer for each in passes if each.layer is not None]
        if not waiting:
            return
        # Passes part ways where tokens choose their experts. The model's order joins them again.
        layer = min(waiting, key=order.__getitem__)
        ready = [each for each in passes if each.layer is layer]
        del pending[layer]
        yield layer, [each.call for each in ready]
