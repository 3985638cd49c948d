"""The tensors that are not cast, under the source's names and in its dtypes."""

from typing import Any

import torch
from torch import Tensor

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.plan import expert_names
from qat.exporting.compressed_tensors.values import Values
from qat.exporting.state import extremes
from qat.layers.base import quantized_layers


def with_floats(
    model: Any, checkpoint: Checkpoint, coded: dict[str, Tensor], values: Values
) -> tuple[dict[str, Tensor], set[str]]:
    """`coded` with the model's other tensors and the source's, and the keys of the source's."""
    floats = {key: values.read(key) for key in _float_keys(model, checkpoint)}
    floats = _as_stored(model, checkpoint, floats)
    for key, x in floats.items():
        floats[key] = stored = x.to(checkpoint.dtype_of(key, x.dtype))
        if extremes(stored).isinf().any() and (stored.isinf() & x.isfinite()).any():
            raise ValueError(f"cannot export {key}: it overflows its source's {stored.dtype}")
    files = coded | floats
    inherited = checkpoint.inherited(files, values.device)
    return {key: _compact(x) for key, x in (files | inherited).items()}, set(inherited)


def _float_keys(model: Any, checkpoint: Checkpoint) -> list[str]:
    state = model.state_dict(keep_vars=True)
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


def _compact(x: Tensor) -> Tensor:
    """safetensors takes no part of a larger tensor."""
    is_whole = x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
    return x if is_whole else x.clone(memory_format=torch.contiguous_format)
