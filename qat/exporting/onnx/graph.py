"""Tracing a call into an ONNX graph."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset21, optimizer
from torch import Tensor

from qat.exporting.onnx import translations
from qat.exporting.onnx.call import Call
from qat.exporting.onnx.codes import WeightReader, is_stored
from qat.exporting.onnx.operators import Operators, Value
from qat.exporting.onnx.stand_ins import stored_weight
from qat_kernels import Packed
from qat_kernels.ops.casting import fake_quant

FILE = "model.onnx"
# Protobuf holds 2 GiB, of which the nodes need a little.
LARGEST_FILE = 2 * 10**9
# In characters, of the formula for a dynamic size.
_LONGEST_SIZE = 300

# An input's name, and one of its dimensions.
Axis: TypeAlias = tuple[str, int]


class Trace(NamedTuple):
    """The graphs of one call.

    Attributes:
        model: The one to publish.
        uncast: The same without its casts of activations. A cast turns the last bit of a float
            sum into a whole step, so only this one can be held to a tight tolerance.
        ranges: The least and the greatest size for which torch traced each dynamic axis.
    """

    model: ir.Model
    uncast: ir.Model
    ranges: dict[Axis, tuple[float, float]]


def trace(
    call: Call, inputs: dict[str, Tensor], weights: Mapping[str, Packed], dynamic: Collection[Axis]
) -> Trace:
    """Trace a call in which the `dynamic` axes may have any size, unless the model fixes them."""
    op, operands = Operators(opset21), {}
    readers = {name: WeightReader(op, name, packed) for name, packed in weights.items()}

    def read(data: Any, rows: Any, name: str, cast: str, shape: list[int], dim: int) -> Any:
        return readers[name].read(shape, dim, rows)

    def convert(
        x: Any, cast: str, dim: int, seed: Any, amax: Any, own_amax: Any, rows: Any, backend: str
    ) -> Any:
        operand, result = translations.operand_and_cast(op, x, cast, dim, amax, rows)
        operands[result] = operand
        return result

    shapes = [
        {dim: torch.export.Dim.AUTO for dim in range(x.dim()) if (name, dim) in dynamic}
        for name, x in inputs.items()
    ]
    output_names = list(call.outputs(*inputs.values()))
    try:
        with _simple_sizes(call):
            program: Any = torch.onnx.export(
                call,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=output_names,
                opset_version=opset21.version,
                dynamic_shapes=(tuple(shapes),),
                custom_translation_table={stored_weight: read, fake_quant: convert},
                # Its rewrites take a constant near one for one, and fold a weight's decoding.
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(
            f"torch cannot export this {type(call.model).__name__} to ONNX: {_cause(error)}"
        ) from error
    passes.NameFixPass()(model := program.model)
    uncast = _without_casts(model, operands)
    known = {str(symbol): x for symbol, x in program.exported_program.range_constraints.items()}
    ranges = {
        (str(value.name), dim): (float(known[str(size)].lower), float(known[str(size)].upper))
        for value in model.graph.inputs
        for dim, size in enumerate(value.shape)
        if str(size) in known
    }
    _name_dimensions(model)
    return Trace(_tidied(model), _tidied(uncast), ranges)


def save(model: ir.Model, folder: Path) -> Path:
    """Write the graph, with its tensors in a second file if they do not fit."""
    size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
    ir.save(model, folder / FILE, external_data=f"{FILE}.data" if size > LARGEST_FILE else None)
    return folder / FILE


@contextmanager
def _simple_sizes(call: Call) -> Iterator[None]:
    """End a trace in which the formula for a size has grown long.

    Padding that is worked out from a size multiplies the formula at each layer, and torch's time
    with it.
    """
    too_long: list[str] = []

    def check(_: object, __: object, output: object) -> None:
        # After a failure torch tries again under its compiler, which does not show the formulas.
        if isinstance(output, Tensor) and not torch.compiler.is_dynamo_compiling():
            too_long.extend(x for x in map(str, output.shape) if len(x) > _LONGEST_SIZE)
        if too_long:
            raise ValueError("a dynamic size is too hard to follow")

    with ExitStack() as hooks:
        for module in call.modules():
            hooks.enter_context(module.register_forward_hook(check))
        yield


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _without_casts(model: ir.Model, operands: dict[Value, Value]) -> ir.Model:
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph)
    for result, operand in operands.items():
        if result.name in values and (node := values[result.name].producer()) is not None:
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, values[str(operand.name)])
    return copy


def _name_dimensions(model: ir.Model) -> None:
    """Call the first input's first axis "batch", and each other one after its input."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for dim, size in enumerate(value.shape or ()):
            if str(size).isidentifier():
                is_batch = dim == 0 and not names
                names.setdefault(str(size), "batch" if is_batch else f"{value.name}_{dim}")

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    for value in ir.convenience.create_value_mapping(model.graph).values():
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])


@contextmanager
def _quietly() -> Iterator[None]:
    """The passes log a warning for each node that they leave as it is."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@_quietly()
def _tidied(model: ir.Model) -> ir.Model:
    """Only passes that change no bit. Runtimes fuse the rest when they load the file."""

    def should_fold(node: ir.Node) -> bool | None:
        return False if any(map(is_stored, node.inputs)) else None

    optimizer.inline(model)
    passes.RemoveUnusedNodesPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        # Torch's notes hold the paths of source files.
        passes.ClearMetadataAndDocStringPass(),
    )(model)
    return model
