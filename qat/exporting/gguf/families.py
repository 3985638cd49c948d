"""What llama.cpp does with each family of models, as tests/runtimes/test_llama_cpp.py finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from qat.layers.base import quantized_layers
from qat.model import families
from qat.model.swap import float_class


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers, as llama.cpp computes it.

    Attributes:
        architecture: Its name in llama.cpp.
        fixed: Config fields that llama.cpp does not read, with the values that it computes as.
        fields: Metadata keys beyond the common ones, each with the config field that it holds.
        rope_types: The kinds of RoPE that it follows.
        interleaves_rope: Whether RoPE pairs neighbours, where transformers pairs a head's halves.
        offset_norms: Whether transformers adds 1 to the weight of a norm.
        window_period: Every nth layer attends in full, and the rest in a sliding window. With
            None, llama.cpp has no sliding window.
        depth_of_27b: At this many layers, it scales queries by the model's width per head.
        square_queries: Whether it takes the heads' total width to be the model's.
        has_head: Whether it can read an output head that is not the embedding.
        scaled: The tensors to which it applies NVFP4's tensor scale. For most others it loads the
            scale and ignores it.
        for_nvfp4: Another architecture that computes the same, and applies more of those scales.
    """

    architecture: str
    fixed: Mapping[str, tuple[Any, ...]]
    fields: Mapping[str, str] = field(default_factory=dict)
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    interleaves_rope: bool = False
    offset_norms: bool = False
    window_period: int | None = None
    depth_of_27b: int | None = None
    square_queries: bool = False
    has_head: bool = True
    scaled: tuple[str, ...] = ()
    for_nvfp4: "Family | None" = None

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers are gated delta networks, in the place of attention."""
        return "ssm.state_size" in self.fields


_HEAD_AND_ATTENTION = ("output", "attn_q", "attn_k", "attn_v", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = tuple(f"{name}_exps" for name in _MLP)
_SHARED_EXPERT = tuple(f"{name}_shexp" for name in _MLP)
_DELTA_NET = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")

_SILU = {"hidden_act": ("silu", "swish")}
_GELU = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new")}
_NO_BIAS = {"attention_bias": (False,)}
_CAUSAL = {"use_bidirectional_attention": (False, None)}
_ALL_SPARSE: dict[str, tuple[Any, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}

_ROUTING = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_ROUTING = _ROUTING | {"expert_feed_forward_length": "moe_intermediate_size"}
_SHARED_WIDTH = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA_NET_SIZES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}

_LLAMA = Family(
    "llama",
    _SILU,
    rope_types=(*Family.rope_types, "llama3"),
    interleaves_rope=True,
    scaled=(*_HEAD_AND_ATTENTION, *_MLP, *_EXPERTS),
)
_QWEN3_5 = Family(
    "qwen35",
    _SILU | _NO_BIAS,
    _DELTA_NET_SIZES,
    offset_norms=True,
    scaled=(*_HEAD_AND_ATTENTION, *_MLP, *_EXPERTS, *_SHARED_EXPERT, *_DELTA_NET),
)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, fields=_ROUTING),
    "ministral3": replace(_LLAMA, architecture="mistral3", scaled=_HEAD_AND_ATTENTION),
    "qwen2": Family(
        "qwen2", _SILU, square_queries=True, scaled=_HEAD_AND_ATTENTION, for_nvfp4=_LLAMA
    ),
    "qwen2_moe": Family(
        "qwen2moe",
        _SILU | _ALL_SPARSE | {"norm_topk_prob": (False,)},
        _QWEN_ROUTING | _SHARED_WIDTH,
        square_queries=True,
        scaled=_HEAD_AND_ATTENTION,
    ),
    "qwen3": Family("qwen3", _SILU | _NO_BIAS, scaled=(*_HEAD_AND_ATTENTION, *_MLP)),
    "qwen3_moe": Family(
        "qwen3moe",
        _SILU | _NO_BIAS | _ALL_SPARSE | {"norm_topk_prob": (True,)},
        _QWEN_ROUTING,
        scaled=(*_HEAD_AND_ATTENTION, *_EXPERTS),
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        architecture="qwen3next",
        fixed=_SILU | _NO_BIAS | _ALL_SPARSE | {"norm_topk_prob": (True,)},
        fields=_DELTA_NET_SIZES | _QWEN_ROUTING | _SHARED_WIDTH,
        scaled=("output", "attn_output"),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5, architecture="qwen35moe", fields=_DELTA_NET_SIZES | _QWEN_ROUTING | _SHARED_WIDTH
    ),
    "gemma": Family(
        "gemma",
        # The first release names the exact GELU. It is within the rounding of llama.cpp's table.
        _NO_BIAS | _CAUSAL | {"hidden_act": ("gelu_pytorch_tanh", "gelu_new", "gelu")},
        offset_norms=True,
        has_head=False,
        scaled=_HEAD_AND_ATTENTION,
    ),
    "gemma2": Family(
        "gemma2",
        _GELU | _NO_BIAS | _CAUSAL,
        {name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")},
        rope_types=("default",),
        offset_norms=True,
        window_period=2,
        depth_of_27b=46,
        has_head=False,
        scaled=_HEAD_AND_ATTENTION,
    ),
    "gemma3_text": Family(
        "gemma3",
        _GELU
        | _NO_BIAS
        | _CAUSAL
        | {"attn_logit_softcapping": (None,), "final_logit_softcapping": (None,)},
        rope_types=("default", "linear"),
        offset_norms=True,
        window_period=6,
        depth_of_27b=62,
        scaled=_HEAD_AND_ATTENTION,
    ),
    "gemma4_text": Family(
        "gemma4",
        _GELU | _NO_BIAS | {"use_bidirectional_attention": (None, "vision")},
        {
            "attention.sliding_window": "sliding_window",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        rope_types=("proportional",),
        scaled=(*_HEAD_AND_ATTENTION, *_MLP),
    ),
}
# Multimodal models that, given only text, compute what their text model does.
MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")


def family_of(model: Any) -> Family:
    """The family of a causal language model. Raises ValueError for any other model."""
    if families.pretrained_models(model)[:1] != [model]:
        raise ValueError("GGUF holds a Hugging Face language model; pass that itself")
    outer, text = model.config.model_type, model.config.get_text_config().model_type
    if text not in FAMILIES or outer not in (text, *MULTIMODAL):
        name = text if outer in MULTIMODAL else outer
        raise ValueError(
            f"the GGUF exporter does not cover model_type={name!r}; it covers "
            f"{', '.join(sorted({*FAMILIES, *MULTIMODAL}))}. Use another format"
        )
    if any(cls.__module__.startswith("transformers_modules.") for cls in type(model).__mro__):
        raise ValueError(
            f"llama.cpp computes transformers' own {text}, and this model has code of its own; "
            "load it without trust_remote_code"
        )
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise ValueError(
            f"{float_class(model).__name__} has no language-model head; load the model with "
            "AutoModelForCausalLM"
        )
    family = FAMILIES[text]
    casts = (layer.spec.weight for layer in quantized_layers(model).values() if layer.quantizing)
    if family.for_nvfp4 and any(cast and cast.scale == "e4m3fn" for cast in casts):
        return family.for_nvfp4
    return family
