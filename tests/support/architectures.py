"""Tiny bf16 models of many architectures, with widths that every format and runtime can take."""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

VOCABULARY = 256
_IMAGE = VOCABULARY - 1  # the tokens of `batch` stay below the special ones at the top


class Architecture(NamedTuple):
    kind: str  # "dense", "experts", "hybrid", "multimodal", "encoder" or "encoder-decoder"
    model_class: str
    config: dict[str, Any]


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = _TOKENS | {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_GROUPED = _PLAIN | {"num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 64}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 128}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "topk_method": "noaux_tc",  # vLLM reads these two, which released configs have
    "scoring_func": "sigmoid",
    **dict.fromkeys(("n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"), 1),
}
_LATENT = {
    "num_key_value_heads": 4,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 128),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 64),
}
_DELTA_NET = _HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LLAMA_4 = _HEADS | _LOCAL | {"intermediate_size_mlp": 384, "num_experts_per_tok": 1}
_GEMMA = _HEADS | {"query_pre_attn_scalar": 64, "sliding_window": 64}
_GEMMA_3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}

_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "patch_size": 8,
    "out_hidden_size": 256,
}
_QWEN_3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN_IMAGES = {
    "image_token_id": _IMAGE,
    "video_token_id": _IMAGE - 1,
    "vision_start_token_id": _IMAGE - 2,
    "vision_end_token_id": _IMAGE - 3,
}


def _rope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}
    return {"rope_parameters": rope}


_QWEN_3_5 = _DELTA_NET | _rope(4, 2, 2, mrope_interleaved=True, partial_rotary_factor=0.25)


def _of(kind, **entries):
    return {name: Architecture(kind, *entry) for name, entry in entries.items()}


ARCHITECTURES = {
    **_of(
        "dense",
        llama=("LlamaForCausalLM", _GROUPED),
        # Tied, and with one KV head of 64, which is narrower than a 128×128 block.
        llama_tied=(
            "LlamaForCausalLM",
            _PLAIN | {"num_key_value_heads": 1, "tie_word_embeddings": True},
        ),
        mistral=("MistralForCausalLM", _GROUPED),
        qwen2=("Qwen2ForCausalLM", _GROUPED),
        qwen3=("Qwen3ForCausalLM", _HEADS),
        gemma2=("Gemma2ForCausalLM", _GEMMA),
        gemma3_text=("Gemma3ForCausalLM", _GEMMA_3),
        phi=("PhiForCausalLM", _PLAIN),
        phi3=("Phi3ForCausalLM", _GROUPED | {"original_max_position_embeddings": 128}),
        olmo2=("Olmo2ForCausalLM", _GROUPED),
        granite=("GraniteForCausalLM", _GROUPED | {"attention_multiplier": 0.125}),
        cohere=("CohereForCausalLM", _GROUPED),
        gpt_neox=("GPTNeoXForCausalLM", _PLAIN),
        opt=("OPTForCausalLM", _PLAIN | {"ffn_dim": 384}),
        falcon=("FalconForCausalLM", _PLAIN),
        starcoder2=("Starcoder2ForCausalLM", _GROUPED),
        glm4=("Glm4ForCausalLM", _HEADS),
        gpt2=("GPT2LMHeadModel", _TOKENS | {"n_embd": 256, "n_layer": 2, "n_head": 4}),
    ),
    **_of(
        "experts",
        qwen3_moe=("Qwen3MoeForCausalLM", _HEADS | _ROUTED),
        qwen2_moe=("Qwen2MoeForCausalLM", _GROUPED | _SHARED),
        mixtral=("MixtralForCausalLM", _GROUPED | _LOCAL),
        deepseek_v3=("DeepseekV3ForCausalLM", _PLAIN | _DEEPSEEK | _LATENT),
        olmoe=(
            "OlmoeForCausalLM",
            _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
        ),
        glm4_moe=("Glm4MoeForCausalLM", _HEADS | _DEEPSEEK),
        granite_moe=("GraniteMoeForCausalLM", _GROUPED | _LOCAL | {"attention_multiplier": 0.125}),
        llama4_text=("Llama4ForCausalLM", _LLAMA_4),
        gpt_oss=("GptOssForCausalLM", _HEADS | _LOCAL | {"max_position_embeddings": 131072}),
    ),
    **_of(
        "hybrid",
        qwen3_5_text=("Qwen3_5ForCausalLM", _QWEN_3_5),
        qwen3_next=("Qwen3NextForCausalLM", _DELTA_NET | _SHARED),
        lfm2=(
            "Lfm2ForCausalLM",
            _GROUPED
            | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
            | {"conv_dim": 256, "block_dim": 256},
        ),
        jamba=(
            "JambaForCausalLM",
            _GROUPED
            | dict.fromkeys(("attn_layer_period", "expert_layer_period"), 2)
            | dict.fromkeys(("attn_layer_offset", "expert_layer_offset"), 1)
            | {"num_experts": 4, "intermediate_size": 128},
        ),
        nemotron_h=(
            "NemotronHForCausalLM",
            {key: value for key, value in _HEADS.items() if key != "num_hidden_layers"}
            | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 8, "mamba_head_dim": 64}
            | {"n_groups": 1, "ssm_state_size": 64, "chunk_size": 8},
        ),
    ),
    **_of(
        "multimodal",
        gemma3=(
            "Gemma3ForConditionalGeneration",
            {"text_config": _GEMMA_3, "vision_config": _TOWER | {"vision_use_head": False}}
            | {"mm_tokens_per_image": 4, "image_token_index": _IMAGE}
            | {"boi_token_index": _IMAGE - 1, "eoi_token_index": _IMAGE - 2},
        ),
        qwen3_5=(
            "Qwen3_5ForConditionalGeneration",
            {"text_config": _QWEN_3_5, "vision_config": _QWEN_3_TOWER} | _QWEN_IMAGES,
        ),
        qwen3_5_moe=(
            "Qwen3_5MoeForConditionalGeneration",
            {"text_config": _QWEN_3_5 | _SHARED, "vision_config": _QWEN_3_TOWER} | _QWEN_IMAGES,
        ),
        qwen2_5_vl=(
            "Qwen2_5_VLForConditionalGeneration",
            {"text_config": _GROUPED | _rope(16, 8, 8), "vision_config": _QWEN_TOWER}
            | _QWEN_IMAGES,
        ),
        qwen3_vl=(
            "Qwen3VLForConditionalGeneration",
            {"text_config": _HEADS | _rope(12, 10, 10, mrope_interleaved=True)}
            | {"vision_config": _QWEN_3_TOWER | {"deepstack_visual_indexes": [0]}}
            | _QWEN_IMAGES,
        ),
        llava=(
            "LlavaForConditionalGeneration",
            {"text_config": _GROUPED | {"model_type": "llama"}}
            | {"vision_config": _TOWER | {"model_type": "clip_vision_model"}}
            | {"image_token_index": _IMAGE, "vision_feature_layer": -1, "image_seq_length": 16},
        ),
        llama4=(
            "Llama4ForConditionalGeneration",
            {
                "text_config": _LLAMA_4,
                "vision_config": _TOWER
                | {"intermediate_size": 512}
                | dict.fromkeys(
                    ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 128
                ),
                "image_token_index": _IMAGE,
                "boi_token_index": _IMAGE - 1,
                "eoi_token_index": _IMAGE - 2,
            },
        ),
    ),
    **_of("encoder", bert=("BertForSequenceClassification", _PLAIN)),
    **_of(
        "encoder-decoder",
        t5=(
            "T5ForConditionalGeneration",
            {"vocab_size": VOCABULARY, "d_model": 256, "d_ff": 384, "d_kv": 64, "num_heads": 4}
            | {"num_layers": 1, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
        ),
        whisper=(
            "WhisperForConditionalGeneration",
            _TOKENS
            | {"d_model": 256, "num_mel_bins": 16, "decoder_start_token_id": 1}
            | {"max_source_positions": 16, "max_target_positions": 128}
            | {"suppress_tokens": None, "begin_suppress_tokens": None}
            | dict.fromkeys(("encoder_layers", "decoder_layers"), 1)
            | dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4)
            | dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 384),
        ),
    ),
}
# Families that single tests need, and that stay out of the matrix.
_ALL = ARCHITECTURES | {
    "bloom": Architecture(
        "dense", "BloomForCausalLM", _TOKENS | {"hidden_size": 256, "n_layer": 2, "n_head": 4}
    ),
    "granite_hybrid": Architecture(
        "hybrid",
        "GraniteMoeHybridForCausalLM",
        _GROUPED
        | _LOCAL
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 128}
        | {"mamba_n_heads": 8, "mamba_d_state": 128, "mamba_chunk_size": 8},
    ),
    "modernbert": Architecture(
        "encoder",
        "ModernBertForSequenceClassification",
        _PLAIN | {"cls_token_id": 1, "sep_token_id": 2},
    ),
}


def model_class(name):
    import transformers

    return getattr(transformers, _ALL[name].model_class)


def build(name, **changes):
    """The model, in bf16 and eval mode, with the same weights each time."""
    cls = model_class(name)
    config = cls.config_class(**copy.deepcopy(_ALL[name].config | changes))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = cls(config)
        for values in model.parameters():
            if values.ndim > 1:
                # Each matrix, and each expert, has an amax of its own, so a merged scale shows.
                gains = 0.5 + torch.rand(len(values) if values.ndim == 3 else 1)
                values.normal_(std=0.05).mul_(gains.view(-1, *[1] * (values.ndim - 1)))
            else:
                values.add_(torch.randn_like(values), alpha=0.05)
            values.data = values.bfloat16()  # buffers stay as `from_pretrained` leaves them
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        part.dtype = torch.bfloat16
    return model.eval()


def save(model, folder):
    """Write a model under the names that released checkpoints have."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    if hasattr(model.base_model, "vision_tower"):
        # transformers has dropped this level from the names, and vLLM still needs it.
        file = Path(folder, "model.safetensors")
        tensors = {
            re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", key): values.clone()
            for key, values in load_file(file).items()
        }
        save_file(tensors, file, {"format": "pt"})


def batch(name, length=16):
    """The keyword arguments of one call, on one sequence of text."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, _IMAGE - 3, (1, length), generator=generator)
    if name == "whisper":
        features = torch.randn(1, 16, 32, generator=generator).bfloat16()
        return {"input_features": features, "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
