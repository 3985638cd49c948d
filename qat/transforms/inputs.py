"""What GPTQ solves each layer on: its inputs in the cast model, beside those in the float one."""

import inspect
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.distillation.logits import is_causal
from qat.layers.base import QuantLayer
from qat.model.modes import switched
from qat.transforms.batches import Batches, as_rows
from qat.transforms.lockstep import Pass
from qat.transforms.solver import Call

# How much of its inputs' drift from the float model a layer makes up for (as in GPTAQ, Li et al.,
# 2025). Most of the drift is noise, and a layer that aims at all of it overfits.
_DRIFT_SHARE = 0.3
_TOKENS_PER_OPENING = 16


class Openings(NamedTuple):
    """The first token of each row, and how many times each one counts.

    The model gets each once, since state-space layers pad a row to hundreds of tokens.
    """

    batch: dict[str, Tensor]
    repeats: int


def openings(model: nn.Module, data: Batches) -> Openings | None:
    """For a causal language model, one more batch: the first token of each row, many times over.

    That token becomes the attention sink, on which all the others depend, so an error in it costs
    far more than its share of the text.
    """
    if not is_causal(model):
        return None
    firsts, tokens, has_more = [], 0, False
    for batch in data.each:
        given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        if not (isinstance(ids, Tensor) and ids.dim() == 2):
            return None
        real = torch.ones_like(ids) if mask is None or mask.shape != ids.shape else mask.ne(0).int()
        firsts.append(ids.gather(1, real.argmax(1, keepdim=True))[real.any(1)])
        tokens += int(real.sum())
        has_more |= any(isinstance(x, Tensor) and x.is_floating_point() for x in given.values())
    rows = torch.cat(firsts)
    repeats = tokens // max(len(rows) * _TOKENS_PER_OPENING, 1)
    if not repeats or (has_more and not _runs(data, {"input_ids": rows[:1]})):
        return None
    return Openings({"input_ids": rows}, repeats)


def _runs(data: Batches, batch: Any) -> bool:
    try:
        data.run(batch)
    except (AttributeError, TypeError, ValueError):  # some models take no text without an image
        return False
    return True


def calls_in_order(
    model: nn.Module,
    data: Batches,
    opened: Openings | None,
    pending: dict[QuantLayer, str],
    stack: ExitStack,
) -> Iterator[tuple[QuantLayer, list[Call]]]:
    """Each layer as the batches reach it, with the calls that wait for it. It leaves `pending`."""

    def wait(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in pending and isinstance(thread := threading.current_thread(), Pass):
            given = inspect.signature(layer.forward).bind(*args, **kwargs)
            inputs: list[Tensor] = [*given.args, *given.kwargs.values()]
            x, real = inputs[0], data.real_rows(inputs[0])
            if opened and thread is cast[-1]:
                real = torch.arange(len(as_rows(x)), device=x.device).repeat(opened.repeats)
            thread.wait_before(layer, Call(inputs, real, x))

    def advance_in_float(passes: list[Pass]) -> None:
        with switched(model, enabled=False):
            for each in passes:
                each.advance()

    for layer in pending:
        stack.enter_context(layer.register_forward_pre_hook(wait, with_kwargs=True))
    batches = [*data.each, opened.batch] if opened else data.each
    cast, in_float = (
        [Pass(partial(data.run, batch), data.device) for batch in batches] for _ in range(2)
    )
    for each in (*cast, *in_float):
        stack.callback(each.end)
    advance_in_float(in_float)
    traces = cache(lambda: [_trace(model, data, batch, pending) for batch in batches])
    ready = cast
    while pending:
        for each in ready:
            each.advance()
        reached = {each.layer for each in (*cast, *in_float)}
        waiting = [layer for layer in pending if layer in reached]
        if not waiting:
            return
        # Passes part ways where tokens choose their experts, or where only some have an image.
        layer = _earliest(waiting, traces()) if waiting[1:] else waiting[0]
        ready = [each for each in cast if each.layer is layer]
        twins = [twin for each, twin in zip(cast, in_float, strict=True) if each in ready]
        calls = [each.call for each in ready]
        if ready:
            del pending[layer]
            if all(twin.layer is layer for twin in twins):
                calls = _toward_float(calls, [twin.call.inputs[0] for twin in twins])
        advance_in_float([each for each in in_float if each.layer is layer])  # before it changes
        if ready:
            yield layer, calls


def _trace(
    model: nn.Module, data: Batches, batch: Any, layers: Collection[QuantLayer]
) -> dict[nn.Module, int]:
    """Those of the layers that a batch reaches in float, numbered as it does."""
    places: dict[nn.Module, int] = {}

    def note(layer: nn.Module, _: object) -> None:
        places.setdefault(layer, len(places))

    with switched(model, enabled=False), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        data.run(batch)
    return places


def _earliest(layers: list[QuantLayer], traces: list[dict[nn.Module, int]]) -> QuantLayer:
    """The first that follows none of the others in any trace, so that every pass can get to it."""
    later = {
        layer
        for places in traces
        for layer in sorted((x for x in layers if x in places), key=places.__getitem__)[1:]
    }
    return next((layer for layer in layers if layer not in later), layers[0])


def _toward_float(calls: list[Call], in_float: list[Tensor]) -> list[Call]:
    """The calls with part of their drift undone, if the float model has the same tokens there."""
    pairs = list(zip(calls, in_float, strict=True))
    if any(call.inputs[0].shape != x.shape or not x.isfinite().all() for call, x in pairs):
        return calls
    # A router or a random mask may have picked as many tokens, but others.
    drifts, spreads = list[Tensor](), list[Tensor]()
    for call, x in pairs:
        own, exact = (as_rows(y)[call.real] for y in (call.inputs[0], x))
        for found, other in ((drifts, exact), (spreads, exact.roll(len(exact) // 2 + 1, 0))):
            found.append((own - other).float().norm(dim=1))
    if not torch.cat(drifts).median() < 0.9 * torch.cat(spreads).median():
        return calls
    return [call._replace(wanted=call.wanted.lerp(x, _DRIFT_SHARE)) for call, x in pairs]
