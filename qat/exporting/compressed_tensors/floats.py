"""The tensors that are not cast, under the source's names and in its dtypes."""

import re
from collections import defaultdict
from typing import Any

from torch import Tensor

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.plan import expert_names
from qat.exporting.compressed_tensors.values import Values
from qat.exporting.state import extremes, meta_copy
from qat.layers.base import quantized_layers

_BLOCK = re.compile(r".*?\.\d+\.")


def with_floats(
    model: Any, checkpoint: Checkpoint, coded: dict[str, Tensor], values: Values
) -> tuple[dict[str, Tensor], set[str]]:
    """`coded` with the model's other tensors and the source's, and the keys of the source's."""
    state, floats = model.state_dict(keep_vars=True), dict[str, Tensor]()
    keys = _float_keys(model, checkpoint, state)
    for together in _converted_together(keys, checkpoint):
        floats |= _kept(model, checkpoint, together, values)
    # The config lists layers in the order in which transformers converts a whole model's.
    order = _as_stored(model, checkpoint, {key: meta_copy(state[key]) for key in keys})
    files = coded | {key: floats[key] for key in order}
    inherited = {key: values.keep(x) for key, x in checkpoint.inherited(files)}
    return files | inherited, set(inherited)


def _converted_together(keys: list[str], checkpoint: Checkpoint) -> list[list[str]]:
    """The files may merge tensors, but never those of different blocks."""
    groups = defaultdict(list)
    for key in keys:
        block = _BLOCK.match(key)
        groups[block[0] if block else key if checkpoint.holds_as_it_is(key) else ""].append(key)
    return list(groups.values())


def _kept(model: Any, checkpoint: Checkpoint, keys: list[str], values: Values) -> dict[str, Tensor]:
    floats = _as_stored(model, checkpoint, {key: values.read(key) for key in keys})
    for key, x in floats.items():
        stored = x.to(checkpoint.dtype_of(key, x.dtype))
        if extremes(stored).isinf().any() and (stored.isinf() & x.isfinite()).any():
            raise ValueError(f"cannot export {key}: it overflows its source's {stored.dtype}")
        floats[key] = values.keep(stored)
    return floats


def _float_keys(model: Any, checkpoint: Checkpoint, state: dict[str, Tensor]) -> list[str]:
    if lacking := sorted(checkpoint.expected_keys - state.keys()):
        raise ValueError(f"the model lacks {lacking[0]}, which its config asks for")
    left_out = set()
    for name, layer in quantized_layers(model).items():
        parts = {part.name for part in layer.weight_parts()} if layer.quantizing else ()
        left_out |= {f"{name}.{leaf}" for leaf in (*parts, *layer.amax_buffers)}
    # A tied weight is stored once, unless the source stores it twice.
    in_source = checkpoint.source.dtypes if checkpoint.source else {}
    for key, first in checkpoint.tied.items():
        if state.get(key) is state.get(first) and checkpoint.key_of(key) not in in_source:
            left_out.add(key)
    return [key for key in state if key not in left_out]


def _as_stored(model: Any, checkpoint: Checkpoint, floats: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as the files hold them, with float experts apart where a runtime needs that."""
    apart: dict[str, Tensor] = {}
    if model.config.get_text_config().model_type in runtimes.UNSTACKED:
        for name in [key.rpartition(".")[0] for key in floats if key.endswith("experts.down_proj")]:
            experts = expert_names(name, model.get_submodule(name), checkpoint)
            for (leaf, expert), names in experts.items():
                rows = floats[f"{name}.{leaf}"][expert].T.chunk(len(names))
                apart |= {f"{n}.weight": x for n, x in zip(names, rows, strict=True)}
            del floats[f"{name}.gate_up_proj"], floats[f"{name}.down_proj"]
    return checkpoint.convert(floats) | apart
