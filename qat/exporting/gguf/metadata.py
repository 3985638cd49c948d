"""A model's config as GGUF metadata. What llama.cpp would not follow is refused."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from qat.exporting.gguf.families import Family

Metadata = dict[str, Any]
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OLLAMA_YARN = ("mscale", "mscale_all_dim")  # its Mistral 3 works the magnitude out from these


def model_metadata(decoder: Any, family: Family) -> Metadata:
    """The keys that describe a text model, without the architecture's name before each."""
    config = decoder.config
    for name, values in {**family.fixed, "is_causal": (True, None)}.items():
        _expect(family, name, getattr(config, name, None), *values)
    is_gemma4 = family.architecture == "gemma4"
    varying = set().union(*(config.to_dict().get("per_layer_config") or {}).values())
    if varying := varying - ({"head_dim", "num_key_value_heads"} if is_gemma4 else set()):
        raise ValueError(
            f"llama.cpp's {family.architecture} has one {min(varying)} for all layers, and "
            "per_layer_config sets several. Use another format"
        )
    attention = _attention(decoder, _FULL)
    head, heads = attention.head_dim, config.num_attention_heads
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
        "attention.head_count_kv": heads // attention.num_key_value_groups,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    for key, name in family.fields.items():
        if (value := getattr(config, name)) is None:
            raise ValueError(f"llama.cpp's {family.architecture} needs {name}, which is None")
        metadata[key] = float(value) if key.endswith("softcapping") else value
    kinds = _gemma4_layers(decoder, family) if is_gemma4 else _layer_kinds(config, family)
    return metadata | kinds | _rope(config, family, head)


def check_shapes(config: Any, shapes: dict[str, tuple[int, ...]]) -> None:
    """Raise ValueError unless a text model has the tensors that its config describes."""
    from transformers import AutoModel

    with torch.device("meta"):
        decoder = AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
    expected = {f"model.{key}": tuple(x.shape) for key, x in decoder.state_dict().items()}
    if "lm_head.weight" in shapes:
        expected["lm_head.weight"] = config.vocab_size, config.hidden_size
    for name in expected | shapes:
        found, wanted = (x.get(name, "absent") for x in (shapes, expected))
        if found != wanted:
            raise ValueError(
                f"llama.cpp builds a model from its config, in which {name} is {wanted}, and here "
                f"it is {found}; make the config describe the model"
            )


def rope_divisors(decoder: Any) -> Tensor | None:
    """What each RoPE frequency is divided by, for the kinds that llama.cpp takes as a tensor."""
    from transformers import ROPE_INIT_FUNCTIONS

    config = decoder.config
    rope = config.rope_parameters.get(_FULL, config.rope_parameters)
    if rope["rope_type"] == "proportional":
        # Only a share of the frequencies turn. A huge divisor stops the rest.
        count = _attention(decoder, _FULL).head_dim // 2
        turning = torch.arange(count) < int(rope.get("partial_rotary_factor", 1.0) * count)
        return torch.where(turning, float(rope.get("factor", 1.0)), 1e30)
    if rope["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    steps = torch.arange(len(scaled), dtype=torch.float64) / len(scaled)
    return (rope["rope_theta"] ** -steps / scaled).float()


def _attention(decoder: Any, kind: str) -> Any:
    """The first attention layer of a kind, or else of any. It knows what a config may omit."""
    found = [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]
    if not found:
        raise ValueError("llama.cpp needs a layer with attention, and layer_types has none")
    return next((x for x in found if getattr(x, "layer_type", kind) == kind), found[0])


def _gemma4_layers(decoder: Any, family: Family) -> Metadata:
    """Gemma 4's layers differ in their heads and their MLPs, and the last ones share a cache."""
    config, attention = decoder.config, [layer.self_attn for layer in decoder.layers]
    if shared := config.num_kv_shared_layers:
        sources = config.layer_types[:-shared][-2:]
        _expect(family, "layer_types before the shared ones", sources, [_SLIDING, _FULL])
    for layer in attention:
        _expect(family, "head_dim", layer.head_dim, _attention(decoder, layer.layer_type).head_dim)
    if config.hidden_size_per_layer_input:
        size = config.vocab_size_per_layer_input
        _expect(family, "vocab_size_per_layer_input", size, config.vocab_size)
    local = _attention(decoder, _SLIDING).head_dim
    metadata: Metadata = {
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "attention.head_count_kv": [
            config.num_attention_heads // layer.num_key_value_groups for layer in attention
        ],
        "feed_forward_length": [layer.mlp.intermediate_size for layer in decoder.layers],
        "attention.key_length_swa": local,
        "attention.value_length_swa": local,
        "rope.dimension_count_swa": local,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    if config.enable_moe_block:
        metadata["expert_count"] = config.num_experts
        metadata["expert_used_count"] = config.top_k_experts
        metadata["expert_feed_forward_length"] = config.moe_intermediate_size
    return metadata


def _layer_kinds(config: Any, family: Family) -> Metadata:
    """Which layers attend in full, which in a window, and which are recurrent."""
    kinds = list(getattr(config, "layer_types", None) or ())

    def periodic(kind: str, period: int) -> list[str]:
        return [kind if (i + 1) % period else _FULL for i in range(config.num_hidden_layers)]

    if family.is_hybrid:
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


def _rope(config: Any, family: Family, head: int) -> Metadata:
    rope = config.rope_parameters
    metadata: Metadata = {}
    if _FULL in rope:
        rope, local = rope[_FULL], rope[_SLIDING]
        _expect(family, f"{_SLIDING}'s rope_type", local["rope_type"], "default")
        for key in ("rope.freq_base_swa", "rope.local.freq_base"):  # llama.cpp's, and Ollama's
            metadata[key] = float(local["rope_theta"])
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
    _expect(family, "rope_type", kind, *family.rope_types)
    if not (family.is_hybrid or kind == "proportional"):
        _expect(family, "partial_rotary_factor", share, 1.0)
    rotated = int(head * share) if family.is_hybrid else head
    metadata |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if family.architecture in ("qwen35", "qwen35moe"):
        # These share the frequencies among an image's axes. Text has one position on all three.
        metadata["rope.dimension_sections"] = [11, 11, 10, 0]
    if family.architecture == "mistral3":
        for key in ("attention.temperature_scale", "rope.scaling_beta"):  # the second is Ollama's
            metadata[key] = float(rope["llama_4_scaling_beta"])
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
        **{f"rope.scaling.{x}": float(rope[x]) for x in _OLLAMA_YARN if rope.get(x)},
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
