"""Where each of a model's tensors goes in the file, and in what type. It needs no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from qat._utils.compat import WRAPPED_CHILDREN
from qat._utils.imports import require
from qat.exporting.gguf.blocks import NVFP4, BlockType, block_type
from qat.exporting.gguf.families import Family
from qat.exporting.gguf.metadata import check_shapes
from qat.layers.base import QuantLayer
from qat_kernels import Cast

_SUFFIXES = (".weight", ".bias", ".scale")
# The endings that `gguf` knows by another name, or as several tensors.
_ALIASES = {
    "experts.gate_up_proj": ("experts.gate_proj.weight", "experts.up_proj.weight"),
    "experts.down_proj": ("experts.down_proj.weight",),
    "in_proj_qkvz.weight": ("in_proj_qkv.weight", "in_proj_z.weight"),
    "dt_bias": ("dt_proj.bias",),
    "router.scale": ("router.proj.scale",),
    "router.per_expert_scale": ("experts.down_proj.scale",),
    "layer_scalar": ("layer_scalar.weight",),
}
_DELTA_NET_CONVERSIONS = {"ssm_a": lambda x: -x.exp(), "ssm_conv1d": lambda x: x.squeeze(1)}


@dataclass(frozen=True)
class Slot:
    """One tensor of the file.

    Attributes:
        name: Its name there.
        type: Its quantized type, or None for a float tensor.
        rows: Which of its source's rows it holds, in order; of each expert's, if they are stacked.
        columns: The order of its source's columns.
        convert: From the source's fp32 values to what llama.cpp multiplies by.
    """

    name: str
    type: BlockType | None = None
    rows: list[int] | None = None
    columns: list[int] | None = None
    convert: Callable[[Tensor], Tensor] | None = None

    @property
    def kind(self) -> str:
        """Its name without the block's number or the suffix, such as attn_q."""
        return self.name.split(".")[2 if self.name.startswith("blk.") else 0]


class Origin(NamedTuple):
    """A tensor of the model. Wrappers may give it another path than its key in the state dict."""

    key: str
    owner: nn.Module
    attribute: str


Layout = dict[Origin, list[Slot]]


def layout(model: Any, family: Family) -> Layout:
    """The slots that each tensor of the text model fills. Raises ValueError if one has none."""
    gguf, config = require("gguf", "gguf"), model.config.get_text_config()
    architecture = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}[family.architecture]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    paths = {module: name for name, module in model.named_modules()}
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    for layer in (*decoder.modules(), head):
        if isinstance(layer, QuantLayer) and layer.quantizing:
            with _about(paths[layer]):
                _check_layer(layer)

    parts = {"model": decoder}
    if not _is_tied(model.get_input_embeddings(), head):
        if not family.has_head:
            raise ValueError(
                f"cannot export {paths[head]} as GGUF: llama.cpp's {family.architecture} takes the "
                "embedding as its head; tie their weights, and give them one spec"
            )
        parts["lm_head"] = head

    slots: Layout = {}
    shapes = {}
    for prefix, part in parts.items():
        for key, values in part.state_dict(keep_vars=True).items():
            path, _, attribute = key.rpartition(".")
            owner = part.get_submodule(path)
            if isinstance(owner, QuantLayer) and attribute in owner.amax_buffers:
                continue
            name = ".".join(x for x in (prefix, *key.split(".")) if x not in WRAPPED_CHILDREN)
            aliases, shapes[name] = _aliases(name, family), tuple(values.shape)
            with _about(paths[owner]):
                found = [names.get_name(x, _SUFFIXES) for x in aliases]
                if None in found:
                    raise ValueError(
                        f"llama.cpp's {family.architecture} has no tensor for its {attribute}; "
                        "remove what was added to the model, or make a parametrization permanent"
                    )
                kind = _type_of(owner, attribute, values)
                slots[Origin(f"{paths[part]}.{key}", owner, attribute)] = [
                    _checked(_arranged(Slot(x, kind), config, family, values), family, owner)
                    for x in found
                ]
    check_shapes(config, shapes)
    return slots


def _aliases(key: str, family: Family) -> list[str]:
    if family.architecture == "gemma4" and key.endswith("gate_up_proj"):
        return [f"{key}.weight"]  # only here are gate and up one tensor
    for ending, others in _ALIASES.items():
        if key.endswith(ending):
            return [key.removesuffix(ending) + other for other in others]
    return [key]


@contextmanager
def _about(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot export {layer} as GGUF: {error}") from None


def _check_layer(layer: QuantLayer) -> None:
    if not layer.weight_parts():
        raise ValueError(
            "llama.cpp holds only weights in our formats; prepare without attention= and kv_cache="
        )
    if layer.spec.input is not None:
        raise ValueError(
            "llama.cpp does not cast inputs as training did, or rotate them; use a weight-only "
            "spec, such as mxfp4_weights, nvfp4_weights or int4_weights"
        )
    for field in ("output", "compute_dtype"):
        if getattr(layer.spec, field) is not None:
            raise ValueError(f"llama.cpp has no {field}; set it to None")
    if layer.quantizers.weights_are_precast:
        raise ValueError("qat.load keeps its values, not its codes; export the trained model")
    if isinstance(layer, nn.Conv1d):
        raise ValueError("llama.cpp convolves in float; give it None with a rule")


def _weight_cast(module: nn.Module) -> Cast | None:
    return module.spec.weight if isinstance(module, QuantLayer) and module.quantizing else None


def _type_of(owner: Any, attribute: str, values: Tensor) -> BlockType | None:
    cast = _weight_cast(owner)
    if cast is None or all(part.name != attribute for part in owner.weight_parts()):
        return None
    return block_type(cast, values.shape[-1])


def _checked(slot: Slot, family: Family, owner: nn.Module) -> Slot:
    if slot.type is NVFP4 and slot.kind not in family.scaled:
        raise ValueError(
            f"llama.cpp's {family.architecture} does not apply NVFP4's tensor scale to "
            f"{slot.kind}; give it mxfp4_weights, int4_weights or None with a rule"
        )
    has_bias = getattr(owner, "bias", None) is not None
    if slot.type is NVFP4 and slot.kind.startswith("ffn_") and has_bias:
        raise ValueError(
            "llama.cpp multiplies an MLP's bias by NVFP4's tensor scale too; give it "
            "mxfp4_weights, int4_weights or None with a rule"
        )
    if slot.type is not None and slot.columns is not None:
        run = slot.type.run
        if any(column % run != place % run for place, column in enumerate(slot.columns)):
            raise ValueError(
                f"llama.cpp reorders the value heads, which would cut its blocks of {run}; give it "
                "None with a rule"
            )
    return slot


def _arranged(slot: Slot, config: Any, family: Family, values: Tensor) -> Slot:
    """`slot`, with whatever llama.cpp lays out differently from transformers."""
    kind = slot.kind
    if kind in ("attn_q", "attn_k") and family.interleaves_rope:
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        width = len(values) // heads
        order = list(_transposed(2, width // 2))
        starts = range(0, len(values), width)
        return replace(slot, rows=[start + row for start in starts for row in order])
    if kind in ("ffn_gate_exps", "ffn_up_exps"):
        half = values.shape[1] // 2
        start = half if kind == "ffn_up_exps" else 0
        return replace(slot, rows=list(range(start, start + half)))
    if "norm" in kind:
        is_offset = family.offset_norms and kind != "ssm_norm"
        return replace(slot, convert=(lambda x: x + 1) if is_offset else None)
    if kind.startswith("ssm_") or kind in ("attn_qkv", "attn_gate"):
        slot = replace(slot, convert=_DELTA_NET_CONVERSIONS.get(kind))
        arrange = _split_heads if family.architecture == "qwen3next" else _dealt_heads
        return arrange(slot, config, len(values))
    return slot


def _split_heads(slot: Slot, config: Any, rows: int) -> Slot:
    """Qwen3-Next projects to each key head's q, k, v and z in turn. llama.cpp gathers each kind."""
    if slot.kind not in ("attn_qkv", "attn_gate"):
        return slot
    key, group = config.linear_key_head_dim, rows // config.linear_num_key_heads
    z = group // 2 + key
    bounds = (0, key, 2 * key, z) if slot.kind == "attn_qkv" else (z, group)
    starts = range(0, rows, group)
    order = [start + row for span in pairwise(bounds) for start in starts for row in range(*span)]
    return replace(slot, rows=order)


def _dealt_heads(slot: Slot, config: Any, rows: int) -> Slot:
    """Qwen3.5 keeps each key head's value heads together. llama.cpp deals them out in turn."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    per_head = slot.kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
    width = 1 if per_head else config.linear_value_head_dim
    order = [head * width + i for head in _transposed(keys, heads // keys) for i in range(width)]
    if slot.kind == "ssm_out":
        return replace(slot, columns=order)
    start = rows - len(order)  # any queries and keys come first
    return replace(slot, rows=[*range(start), *(start + row for row in order)])


def _transposed(rows: int, columns: int) -> Iterator[int]:
    """The indices of a row-major grid, read column by column."""
    return (row * columns + column for column in range(columns) for row in range(rows))


def _is_tied(embedding: Any, head: Any) -> bool:
    """Whether both compute with the same values, so that the file needs them once."""
    return embedding.weight is head.weight and _weight_cast(embedding) == _weight_cast(head)
