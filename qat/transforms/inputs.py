"""What GPTQ solves each layer on: its inputs in the cast model, beside those in the float one."""

import inspect
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.distillation.logits import is_causal
from qat.layers.base import Block, QuantLayer
from qat.transforms.batches import Batches, Seen, as_rows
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
        data.feed(batch)
    except (AttributeError, TypeError, ValueError):  # some models take no text without an image
        return False
    return True


def calls_in_order(
    data: Batches,
    opened: Openings | None,
    pending: dict[QuantLayer, str],
    mode: Block,
    stack: ExitStack,
) -> Iterator[tuple[QuantLayer, list[Call]]]:
    """Each layer as the batches reach it, with the calls that wait for it. It leaves `pending`.

    `mode` is the block of `switched` within which this runs.
    """

    def wait(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in pending and isinstance(thread := threading.current_thread(), Pass):
            given = inspect.signature(layer.forward).bind(*args, **kwargs)
            inputs: list[Tensor] = [*given.args, *given.kwargs.values()]
            x, real = inputs[0], data.real_rows(inputs[0])
            if opened and thread is cast[-1]:
                real = torch.arange(len(as_rows(x)), device=x.device).repeat(opened.repeats)
            thread.wait_before(layer, Call(inputs, real, x))

    def advance_in_float(each: Pass) -> None:
        if pending:  # or else the rest of the model is not needed
            with _in_float(mode):
                each.advance()

    def calls_at(layer: QuantLayer) -> list[Call]:
        """Those of the cast passes. The float ones go through the layer before it changes."""
        calls = {twin: each.call for each, twin in pairs if each.layer is layer}
        is_paired = bool(calls) and all(twin.layer is layer for twin in calls)
        shifts = is_paired and drift.is_known(list(calls.values()), list(calls))
        for twin in in_float:
            if twin.layer is layer:
                if shifts and twin in calls:
                    calls[twin] = drift.undone(twin, calls[twin])
                advance_in_float(twin)
        return list(calls.values())

    for layer in pending:
        stack.enter_context(layer.register_forward_pre_hook(wait, with_kwargs=True))
    batches = [*data.each, opened.batch] if opened else data.each
    cast, in_float = (
        [Pass(partial(data.feed, batch), data.device) for batch in batches] for _ in range(2)
    )
    for each in (*cast, *in_float):
        stack.callback(each.end)
    for each in in_float:
        advance_in_float(each)
    traces = cache(lambda: [_trace(mode, data, batch, pending) for batch in batches])
    pairs, drift = list(zip(cast, in_float, strict=True)), _Drift()
    order: dict[Any, int] = {layer: number for number, layer in enumerate(pending)}
    ready = cast
    while pending:
        for each in ready:
            each.advance()
        reached = {each.layer for each in (*cast, *in_float)}
        waiting: list[Any] = sorted((x for x in reached if x in pending), key=order.__getitem__)
        if not waiting:
            return
        # Passes part ways where tokens choose their experts, or where only some have an image.
        layer = _earliest(waiting, traces()) if waiting[1:] else waiting[0]
        ready = [each for each in cast if each.layer is layer]
        if ready:
            del pending[layer]
            yield layer, calls_at(layer)
        else:
            calls_at(layer)


@contextmanager
def _in_float(mode: Block) -> Iterator[None]:
    mode.enabled = False
    try:
        yield
    finally:
        mode.enabled = True


def _trace(
    mode: Block, data: Batches, batch: Any, layers: Collection[QuantLayer]
) -> dict[nn.Module, int]:
    """Those of the layers that a batch reaches in float, numbered as it does."""
    places: dict[nn.Module, int] = {}

    def note(layer: nn.Module, _: object) -> None:
        places.setdefault(layer, len(places))

    with _in_float(mode), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        data.feed(batch)
    return places


def _earliest(layers: list[QuantLayer], traces: list[dict[nn.Module, int]]) -> QuantLayer:
    """The first that follows none of the others in any trace, so that every pass can get to it."""
    later = {
        layer
        for places in traces
        for layer in sorted((x for x in layers if x in places), key=places.__getitem__)[1:]
    }
    return next((layer for layer in layers if layer not in later), layers[0])


class _Drift:
    """How a layer's inputs differ from the float model's. Siblings such as q, k and v share it."""

    def __init__(self) -> None:
        self._seen, self._is_known = Seen(()), False
        self._wanted: dict[Pass, Tensor] = {}

    def is_known(self, calls: list[Call], twins: list[Pass]) -> bool:
        """Turn to these calls, and say whether their twins in float have the same tokens."""
        exact = [twin.call.inputs[0] for twin in twins]
        inputs = [*(call.inputs[0] for call in calls), *exact]
        if not self._seen.are(inputs):
            self._wanted.clear()
            self._seen, self._is_known = Seen(inputs), _have_same_tokens(calls, exact)
        return self._is_known

    def undone(self, twin: Pass, call: Call) -> Call:
        """One of those calls, with part of its drift undone."""
        if twin not in self._wanted:
            self._wanted[twin] = call.wanted.lerp(twin.call.inputs[0], _DRIFT_SHARE)
        return call._replace(wanted=self._wanted[twin])


def _have_same_tokens(calls: list[Call], in_float: list[Tensor]) -> bool:
    pairs = list(zip(calls, in_float, strict=True))
    if any(call.inputs[0].shape != x.shape or not x.isfinite().all() for call, x in pairs):
        return False
    # A router or a random mask may have picked as many tokens, but others.
    drifts, spreads = list[Tensor](), list[Tensor]()
    for call, x in pairs:
        own, exact = (as_rows(y)[call.real] for y in (call.inputs[0], x))
        for found, other in ((drifts, exact), (spreads, exact.roll(len(exact) // 2 + 1, 0))):
            found.append((own - other).float().norm(dim=1))
    return bool(torch.cat(drifts).median() < 0.9 * torch.cat(spreads).median())
