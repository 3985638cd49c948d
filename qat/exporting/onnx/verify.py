"""Running a graph in onnxruntime beside its model, before it is published."""

import functools
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from qat.exporting.onnx.call import Call
from qat.exporting.onnx.graph import Axis, Trace, save, trace
from qat.ops.reuse import SeesEveryCast
from qat_kernels import Cast, Packed
from qat_kernels.ops import casting

# Of an output's norm. The order of fp32 sums moves it by about a thousandth of this.
_TOLERANCE = 1e-3
_LARGEST_PROBE = 4096


class _Uncast(SeesEveryCast):
    """Runs a model as `Trace.uncast` does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not casting.fake_quant:
            return func(*args, **(kwargs or {}))
        x, key, dim, _, _, _, rows, backend, *_ = args
        x, size = x.clone() if rows is None else x[rows], Cast.from_key(key).hadamard
        return x if size is None else casting.rotate(x, size, dim, False, backend)


def verified_graph(call: Call, weights: Mapping[str, Packed]) -> ir.Model:
    """The graph of a call, with those axes dynamic along which it follows the model."""
    groups = list(_resizable(call, call.examples))
    # Code that broadcasts takes a size of one for a constant, so trace with two.
    ones = [(n, dim) for axes in groups for n, dim in axes if call.examples[n].shape[dim] == 1]
    while True:
        inputs = _resized(call.examples, ones, 2)
        with tempfile.TemporaryDirectory() as folder:
            try:
                traced = trace(call, inputs, weights, {axis for axes in groups for axis in axes})
                session = _matching_session(save(traced.uncast, Path(folder)), call, inputs)
            except ValueError:
                if not groups:
                    raise
                # Torch translates some operators only at fixed sizes. The batch's goes last.
                groups = groups[:1] if len(groups) > 1 else []
                ones = [axis for axis in ones if any(axis in axes for axes in groups)]
                continue
            safe = [axes for axes in groups if _follows(session, call, inputs, axes, traced)]
        # An axis that is fixed must have the example's size.
        dynamic = [axis for axis in ones if axis in traced.ranges and any(axis in x for x in safe)]
        if (safe, dynamic) == (groups, ones):
            return traced.model
        groups, ones = safe, dynamic


def check_file(path: Path, inputs: dict[str, Tensor]) -> None:
    """Raise ValueError unless the file is valid ONNX that onnxruntime runs."""
    try:
        onnx.checker.check_model(path)
        _run(_session(path), inputs)
    except Exception as error:  # neither library's errors have a narrower base
        raise ValueError(f"onnxruntime cannot run the exported graph: {error}") from error


def _resizable(call: Call, inputs: dict[str, Tensor]) -> Iterator[list[Axis]]:
    """The groups of axes that the model takes at some other size, if they change together."""
    sizes = {(name, dim): size for name, x in inputs.items() for dim, size in enumerate(x.shape)}
    left = [axis for axis, size in sizes.items() if size]
    while left:
        first = left[0]
        equal = [axis for axis in left if sizes[axis] == sizes[first]]
        aligned = [axis for axis in equal if axis[1] == first[1]]
        choices = aligned, equal, [first]
        for axes in (axes for i, axes in enumerate(choices) if axes not in choices[:i]):
            others = _other_sizes(sizes[first])
            if any(_accepts(call, _resized(inputs, axes, other)) for other in others):
                yield axes
                break
        left = [axis for axis in left if axis not in axes]


def _matching_session(path: Path, call: Call, inputs: dict[str, Tensor]) -> Any:
    try:
        results = _run(session := _session(path), inputs)
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run the exported graph: {error}") from error
    if (name := _wrong_output(results, _expected(call, inputs))) is not None:
        raise ValueError(
            f"onnxruntime computes another {name} than the model does on example_inputs. The "
            "model may be random in eval mode, or hold an operator that torch translates wrongly"
        )
    return session


def _follows(
    session: Any, call: Call, inputs: dict[str, Tensor], axes: list[Axis], traced: Trace
) -> bool:
    """A trace keeps one side of each branch on a size, so try sizes that may take the other."""
    ranges = [traced.ranges[axis] for axis in axes if axis in traced.ranges]
    if not ranges:
        return True  # torch has fixed them already
    edges = [edge for least, greatest in ranges for edge in (least - 1, greatest + 1)]
    sizes = [int(edge) for edge in edges if 1 <= edge <= _LARGEST_PROBE + 1]
    name, dim = axes[0]
    size = inputs[name].shape[dim]

    @functools.cache
    def outcome(other: int) -> str:
        return _outcome(session, call, _resized(inputs, axes, other))

    outcomes = {other: outcome(other) for other in _other_sizes(size, sizes)}
    if "agrees" not in outcomes.values() or "differs" in outcomes.values():
        return False
    # An error at some sizes misleads nobody. But a graph may be wrong before it fails, as when an
    # adaptive pool has kept the example's window, so find where the failures start.
    for bad in (other for other, found in outcomes.items() if found == "graph fails"):
        good = size
        while abs(bad - good) > 1:
            if (found := outcome(middle := (good + bad) // 2)) == "differs":
                return False
            good, bad = (middle, bad) if found == "agrees" else (good, middle)
    return True


def _other_sizes(size: int, more: Collection[int] = ()) -> list[int]:
    return sorted({1, size + 1, 2 * size, *more} - {size})


def _outcome(session: Any, call: Call, inputs: dict[str, Tensor]) -> str:
    failure = "model fails"
    try:
        expected, failure = _expected(call, inputs), "graph fails"
        results = _run(session, inputs)
    except Exception:
        return failure
    return "agrees" if _wrong_output(results, expected) is None else "differs"


def _accepts(call: Call, inputs: dict[str, Tensor]) -> bool:
    try:
        _expected(call, inputs)
    except Exception:  # a model may raise anything at a size that it does not take
        return False
    return True


def _expected(call: Call, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    with _Uncast():
        return call.outputs(*(x.clone() for x in inputs.values()))


def _wrong_output(results: list[Any], expected: dict[str, Tensor]) -> str | None:
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        found, wanted = torch.as_tensor(result).double(), wanted.double()
        if found.shape != wanted.shape:
            return name
        same = (found == wanted) | (found.isnan() & wanted.isnan())
        # An output near zero is what is left of a sum whose terms are not.
        norm = max(float(wanted.nan_to_num(0, 0, 0).norm()), 0.01 * math.sqrt(wanted.numel()))
        if not (found - wanted)[~same].norm() <= _TOLERANCE * norm:
            return name
    return None


def _resized(inputs: dict[str, Tensor], axes: Collection[Axis], size: int) -> dict[str, Tensor]:
    """Cut short, or with the last entry repeated, so that indices and offsets stay valid."""
    inputs = dict(inputs)
    for name, dim in axes:
        x = inputs[name]
        places = torch.arange(size).clamp(max=x.shape[dim] - 1)
        inputs[name] = x.index_select(dim, places)
    return inputs


def _session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it would print the errors that probes are expected to raise
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run(session: Any, inputs: dict[str, Tensor]) -> list[Any]:
    return session.run(None, {name: x.numpy() for name, x in inputs.items()})
