"""A model's config as GGUF metadata. What llama.cpp would not follow is refused."""

import math
from typing import Any

import torch
from torch import Tensor

from qat.exporting.gguf.families import Family

Metadata = dict[str, Any]
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def model_metadata(config: Any, family: Family) -> Metadata:
    """The keys that describe a text model, without the architecture's name before each."""
    for name, values in {**family.fixed, "is_causal": (True, None)}.items():
        _expect(family, name, getattr(config, name, None), *values)
    _expect(family, "per_layer_config", config.to_dict().get("per_layer_config") or None, None)
    head, heads = head_width(config), config.num_attention_heads
    if family.square_queries:
        _expect(family, "head_dim", head, config.hidden_size // heads)
    if family.depth_of_27b is not None:
        is_27b = config.num_hidden_layers == family.depth_of_27b
        scalar = config.hidden_size // heads if is_27b else head
        _expect(family, "query_pre_attn_scalar", config.query_pre_attn_scalar, scalar)

    metadata = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    for key, name in family.fields.items():
        if (value := getattr(config, name)) is None:
            raise ValueError(f"llama.cpp's {family.architecture} needs {name}, which is None")
        metadata[key] = float(value) if key.endswith("softcapping") else value
    return metadata | _layer_kinds(config, family) | _rope(config, family)


def head_width(config: Any) -> int:
    """The size of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_divisors(config: Any) -> Tensor | None:
    """What each RoPE frequency is divided by, for the kinds that llama.cpp takes as a tensor."""
    from transformers import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope.get("rope_type") != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    steps = torch.arange(len(scaled), dtype=torch.float64) / len(scaled)
    return (rope["rope_theta"] ** -steps / scaled).float()


def _layer_kinds(config: Any, family: Family) -> Metadata:
    """Which layers attend in full, which in a window, and which are recurrent."""
    kinds = list(getattr(config, "layer_types", None) or ())

    def periodic(kind: str, period: int) -> list[str]:
        return [kind if (i + 1) % period else _FULL for i in range(config.num_hidden_layers)]

    if "ssm.state_size" in family.fields:
        period = [*kinds, _FULL].index(_FULL) + 1
        _expect(family, "layer_types", kinds, periodic(_LINEAR, period))
        width = config.linear_value_head_dim
        _expect(family, "linear_value_head_dim", width, config.linear_key_head_dim)
        return {
            "full_attention_interval": period,
            "ssm.inner_size": width * config.linear_num_value_heads,
        }
    window = getattr(config, "sliding_window", None)
    if family.window_period is not None:
        _expect(family, "layer_types", kinds, periodic(_SLIDING, family.window_period))
        return {"attention.sliding_window": window}
    if window and (_SLIDING in kinds or not kinds):
        # llama.cpp attends in full, which is the same until the text outgrows the window.
        return {"context_length": min(window, config.max_position_embeddings)}
    return {}


def _rope(config: Any, family: Family) -> Metadata:
    rope, metadata = config.rope_parameters, {}
    if _FULL in rope:
        rope, local = rope[_FULL], rope[_SLIDING]
        _expect(family, f"{_SLIDING}'s rope_type", local["rope_type"], "default")
        metadata["rope.freq_base_swa"] = float(local["rope_theta"])
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
    _expect(family, "rope_type", kind, *family.rope_types)
    rotated = int(head_width(config) * share)
    metadata |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if "ssm.state_size" in family.fields:
        # Sections give an image's axes their own frequencies. Text has one position on all axes.
        sections = rope.get("mrope_section", (11, 11, 10))
        metadata["rope.dimension_sections"] = [*sections, 0]
    else:
        _expect(family, "partial_rotary_factor", share, 1.0)
    if family.architecture == "mistral3":
        metadata["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
    # "dynamic" changes nothing within the context length.
    if kind == "linear":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        metadata |= _yarn(config, family, rope)
    if kind == "yarn" or family.architecture == "mistral3":
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return metadata


def _yarn(config: Any, family: Family, rope: dict[str, Any]) -> Metadata:
    from transformers import ROPE_INIT_FUNCTIONS

    _expect(family, "beta_fast", rope.get("beta_fast"), 32, None)
    _expect(family, "beta_slow", rope.get("beta_slow"), 1, None)
    _expect(family, "truncate", rope.get("truncate", True), True)
    original = rope["original_max_position_embeddings"]
    factor = rope["factor"] or config.max_position_embeddings / original
    _, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(factor),
        # llama.cpp applies the paper's magnitude by itself, and this on top.
        "rope.scaling.attn_factor": magnitude / (1 + 0.1 * math.log(max(factor, 1))),
    }


def _expect(family: Family, name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(
            f"llama.cpp's {family.architecture} would not follow {name}={value!r}; it computes "
            f"only {' or '.join(map(repr, allowed))}. Use another format"
        )
