"""Compares what a runtime holds with what was trained.

Runtimes rename, fuse and reorder weights. So the runtime is first given the same model in float,
whose rows are all different: where each row turns up is where its cast values belong.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

import qat
from qat.layers.huggingface.kv_cache import QuantKVCache
from runtimes.served import Inputs

_KINDS = {
    ("e4m3fn", "tensor"): "fp8 tensor",
    ("e4m3fn", "row"): "fp8 token",
    ("e4m3fn", 128): "fp8 1x128",
    ("e4m3fn", 32): "mxfp8",
    ("e2m1", 32): "mxfp4",
    ("e2m1", 16): "nvfp4",
}
# Relative errors. transformers rounds each scale to bf16, and then each decoded weight.
TOLERANCES = {"vllm": 1e-6, "transformers": 2**-7 + 2**-16}
_BF16_NOISE = 0.025  # between the logits of two implementations of one float model


class Row(NamedTuple):
    layer: str
    values: Tensor
    inputs: Inputs


class Fault(NamedTuple):
    what: str  # "unloaded", "missing", "weights", "inputs", "cache" or "logits"
    where: str
    detail: str = ""

    @property
    def is_float_input(self):
        return self.what == "inputs" and self.detail.startswith("float for")


class Trained:
    """What a prepared model computes with."""

    def __init__(self, model, batch):
        self.rows = {}
        for weight in qat.quantized_weights(model):
            values = dataclasses.replace(weight.pack(), dtype=torch.float32).unpack()
            inputs = _inputs(weight.layer, weight.part.product, weight.part.expert)
            for key, row in zip(_keys(weight.matrix), values, strict=True):
                self.rows[key] = Row(weight.name, row, inputs)
        caches = [layer for layer in model.modules() if isinstance(layer, QuantKVCache)]
        self.caches = [(_inputs(layer, "k", 0), _inputs(layer, "v", 0)) for layer in caches]
        with torch.no_grad():
            self.logits = model(**batch).logits.float().flatten(0, -2)

    def rows_of(self, layer):
        """What puts a float layer's inputs last, and for each row then, the cast one or None."""
        weight = layer.weight
        # An embedding stays in float, even where it has the rows of a head that is cast.
        for view in () if layer.is_embedding else (lambda x: x, lambda x: x.mT):
            rows = [self.rows.get(key) for key in _keys(view(weight))]
            if any(rows):
                return view, rows
        return (lambda x: x), [None] * (weight.numel() // weight.shape[-1])

    def faults(self, served, in_float, tolerance):
        """How `served` differs from this. `in_float` is the float model in its runtime."""
        faults = [Fault("unloaded", name) for name in served.unloaded]
        placed = set()
        for name, plain in in_float.layers.items():
            view, rows = self.rows_of(plain)
            placed |= {row.layer for row in rows if row}
            layer = served.layers.get(name)
            if layer is None or layer.weight.shape != plain.weight.shape:
                faults.append(Fault("missing", name))
                continue
            floats = view(plain.weight).flatten(0, -2)
            wanted = torch.stack([row.values if row else floats[i] for i, row in enumerate(rows)])
            held = view(layer.weight).flatten(0, -2)
            if not torch.allclose(held, wanted, rtol=tolerance, atol=0):
                error = (held - wanted).norm() / wanted.norm()
                faults.append(Fault("weights", name, f"{error:.2g} off, under {layer.method}"))
            for inputs in {row.inputs if row else Inputs() for row in rows}:
                if not _same(layer.inputs, inputs, tolerance):
                    faults.append(Fault("inputs", name, f"{layer.inputs} for {inputs}"))
        faults += [Fault("missing", x) for x in {row.layer for row in self.rows.values()} - placed]
        for name, values in in_float.others.items():
            if name not in served.others:
                faults.append(Fault("missing", name))
            elif not torch.equal(served.others[name], values):
                faults.append(Fault("weights", name))
        return faults + self._cache_faults(served, tolerance) + self._logit_faults(served, in_float)

    def _cache_faults(self, served, tolerance):
        casts = [x for pair in served.caches.values() for x in pair if x != Inputs()]
        wanted = [x for pair in self.caches for x in pair]
        if len(casts) == len(wanted) and all(
            _same(*pair, tolerance) for pair in zip(casts, wanted, strict=True)
        ):
            return []
        return [Fault("cache", "attention", f"{casts} for {wanted}")]

    def _logit_faults(self, served, in_float):
        if served.logits is None:
            return []
        # A cast input turns bf16's noise into whole steps, so such logits are a loose check.
        casts_inputs = self.caches or any(row.inputs != Inputs() for row in self.rows.values())
        allowed = _BF16_NOISE + (distance(in_float.logits, self.logits) if casts_inputs else 0)
        error = distance(served.logits, self.logits)
        return [] if error <= allowed else [Fault("logits", "", f"{error:.3f} > {allowed:.3f}")]


def distance(logits, expected):
    """The median over tokens, as a few may go to other experts."""
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def _keys(weight):
    return [row.tobytes() for row in weight.float().flatten(0, -2).contiguous().numpy()]


def _inputs(layer, product, expert):
    (quantizer,) = layer.quantizers.products[product, expert].input
    if quantizer is None:
        return Inputs()
    kind = _KINDS[quantizer.cast.format.name, quantizer.cast.block]
    if quantizer.stored is None:
        return Inputs(kind)
    # The amax that the layer reads in eval mode, which a block's experts share.
    amax = float(quantizer.state(torch.ones(1, 16), layer, "eval", "reference").amax)
    return Inputs("fp8 static" if kind == "fp8 tensor" else kind, amax)


def _same(served, trained, tolerance):
    return served.kind == trained.kind and math.isclose(
        served.amax or 0, trained.amax or 0, rel_tol=tolerance
    )
