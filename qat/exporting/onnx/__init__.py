"""The "onnx" format: any model as a graph, with its weights as codes and its inputs cast."""

import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat._utils.imports import after_import, require
from qat.exporting import packed
from qat.exporting.exporter import Draft, Exporter, Keep, Request
from qat.exporting.onnx.call import Call
from qat.exporting.onnx.refusals import check_model
from qat.exporting.onnx.stand_ins import cpu_copy, standing_in
from qat.exporting.state import ModelState
from qat.model import families
from qat.model.modes import evaluating

_SERVING = """\
```python
import onnxruntime

session = onnxruntime.InferenceSession("FOLDER/model.onnx", providers=["CPUExecutionProvider"])
outputs = session.run(None, {{{feeds}}})  # NumPy arrays
```

| | name | type | shape |
|---|---|---|---|
{rows}

Weights are decoded from their trained codes, and the graph casts activations as training did. The
products are in fp32. This file was run in onnxruntime's CPU provider, and in no other. To decode
the weights once and not at each call, set the session's entry `session.disable_quant_qdq` to "1".
"""


def _check(request: Request) -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        require(name, "onnx")
    check_model(request.model)


def _draft(request: Request, _: None, state: ModelState, keep: Keep) -> Draft:
    from qat.exporting.onnx import graph, verify

    model = request.model
    if request.example_inputs is None:
        raise ValueError("format='onnx' needs example_inputs, the arguments of one call")
    if state.ranks is not None or any(x.is_meta for x in model.parameters()):
        raise ValueError(
            "ONNX needs a whole model to trace, not one that is sharded or on the meta device; "
            "load its checkpoint into a prepared model in one process, and export that"
        )
    for key, x in state.tensors.items():
        if isinstance(x, nn.Parameter) or key.endswith("amax"):
            state.values(key)  # which refuses NaN and Inf
    # The model is tried at sizes that it may not take, and an index error would end a GPU's use.
    if not all(x.is_cpu for x in model.parameters()):
        model = cpu_copy(model)
    call = Call(model, request.example_inputs)
    with evaluating(model), torch.autocast("cpu", enabled=False):
        # An example that does not fit raises the model's own error, and hooks make their weights.
        call(*(x.clone() for x in call.examples.values()))
        with standing_in(model, state.weights()) as codes:
            exported = verify.verified_graph(call, codes)
    inputs = exported.graph.inputs
    if all(isinstance(size, int) for x in inputs for size in (x.shape or ())[:1]):
        shapes = ", ".join(f"{x.name} as {x.shape}" for x in inputs)
        message = f"the model's code fixes its batch size, so the graph takes {shapes}"
        warnings.warn(message, stacklevel=3)

    def write(folder: Path) -> None:
        verify.check_file(graph.save(exported, folder), call.examples)
        for pretrained in families.pretrained_models(model)[:1]:
            pretrained.config.save_pretrained(folder)
        request.save_tokenizer(folder)

    return Draft(write, _serving(exported.graph))


def _serving(graph: Any) -> str:
    rows = [
        f"| {side} | `{x.name}` | {x.dtype.numpy()} | `{x.shape}` |"
        for side, values in (("input", graph.inputs), ("output", graph.outputs))
        for x in values
    ]
    feeds = ", ".join(f'"{x.name}": {x.name}' for x in graph.inputs)
    return _SERVING.format(feeds=feeds, rows="\n".join(rows))


def install() -> None:
    """Teach `torch.onnx.export` our operators, once the program imports what it translates with."""
    library = "onnxscript.function_libs.torch_lib.ops"
    after_import(library, lambda _: import_module(f"{__name__}.translations"))


EXPORTER = Exporter(("onnxruntime",), _check, _draft, packed.size)
