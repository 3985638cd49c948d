"""Tiny models and tokenizers of the families that GGUF export covers."""

import functools
import json

import gguf
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors, trainers

import qat

TEXT = (
    "The quick brown fox jumps over the lazy dog. She said: \"I'm sure they'll be there in 2024, "
    'or 12345 years later." Then there were three of them, in the theatre.\n\n'
    "def main():\n    return x  +  y / 100\n\tNaïve café, привет мир, 你好世界, नमस्ते दुनिया!\n"
)
VOCABULARY = 640
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.02,  # a norm hides a wrong scale before it, but for its epsilon
    "pad_token_id": 0,
}
_WIDE = {"head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {"shared_expert_intermediate_size": 128}
_GEMMA = _WIDE | {"query_pre_attn_scalar": 64, "sliding_window": 16, "rms_norm_eps": 0.1}
_DELTA_NET = _WIDE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
# By model type, with sizes that differ wherever they may.
CONFIGS = {
    "llama": _WIDE | rope("default") | {"attention_bias": True, "mlp_bias": True},
    "mistral": _WIDE | {"sliding_window": None},
    "mixtral": _WIDE | {"num_local_experts": 4},
    "ministral3": _WIDE
    | rope("yarn", factor=16.0, original_max_position_embeddings=16, mscale=1.0,
           mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": _EXPERTS | _SHARED,
    "qwen3": _WIDE,
    "qwen3_moe": _WIDE | _EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _EXPERTS | _SHARED,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | _SHARED,
    "gemma": _WIDE,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        },
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 16,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 64,
        "final_logit_softcapping": 4.0,
        "rms_norm_eps": 0.1,
    },
}  # fmt: skip
GEMMA4_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
# Each multimodal type, with its text model's and the config of its vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", _VISION | _LAYERS),
    "gemma4": ("gemma4_text", _VISION | _LAYERS | {"num_key_value_heads": 2, "head_dim": 16}),
    "mistral3": ("ministral3", _VISION | _LAYERS | {"model_type": "pixtral", "head_dim": 16}),
    "qwen3_5": ("qwen3_5_text", _VISION | _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _VISION | _QWEN_VISION),
}


def tiny(model_type, **changes):
    """A random model in which every tensor matters, and attention is far from uniform."""
    text_type, vision = MULTIMODAL.get(model_type, (model_type, None))
    config = transformers.AutoConfig.for_model(text_type, **SIZES | CONFIGS[text_type] | changes)
    auto = transformers.AutoModelForCausalLM
    if vision is not None:
        auto = transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.for_model(
            model_type, text_config=config.to_dict(), vision_config=dict(vision)
        )
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for values in model.state_dict().values():
            if values.dim() == 1:
                values.add_(0.2 * torch.randn_like(values))
            else:
                values.normal_(std=values.shape[-1] ** -0.5)
            if values.dim() == 3:  # so that each expert has its own tensor scale
                values.mul_(torch.linspace(0.5, 1.25, len(values))[:, None, None])
    return model


@functools.cache
def _trained(byte_level):
    """A vocabulary and its merges, some of which cross every boundary that text is split at."""
    tokenizer = Tokenizer(models.BPE())
    text, alphabet = TEXT.replace(" ", "▁"), []
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        text, alphabet = TEXT, pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600 if byte_level else 300,
        initial_alphabet=alphabet,
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator([text[start:] for start in range(0, len(text), 7)], trainer)
    bpe = json.loads(tokenizer.to_str())["model"]
    return bpe["vocab"], [tuple(pair) for pair in bpe["merges"]]


def _with_tokens(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>", "<|tool|>"]})
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), "two wörds"])
    return tokenizer


def byte_level(pattern=None, *, digits=False, ignore_merges=False, adds_bos=False):
    """A tokenizer that splits at `pattern`, or else as GPT-2's does."""
    backend = Tokenizer(models.BPE(*_trained(True), ignore_merges=ignore_merges))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if digits else []
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        bos = "<s>", backend.token_to_id("<s>")
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    return _with_tokens(
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
        )
    )


def qwen(tokenizer_class):
    vocab, merges = _trained(True)
    return _with_tokens(tokenizer_class(vocab=dict(vocab), merges=merges))


def sentencepiece(tokenizer_class, *, every_split=True, **options):
    """As transformers converts one: any two tokens merge if they make a third."""
    learned, merges = _trained(False)
    if every_split:
        splits = ((text[:cut], text[cut:]) for text in learned for cut in range(1, len(text)))
        merges = [pair for pair in splits if learned.keys() >= set(pair)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    vocab = {text: number for number, text in enumerate(tokens)}
    options = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True} | options
    return _with_tokens(tokenizer_class(vocab=vocab, merges=merges, **options))


def exported(model, folder, tokenizer=None):
    """The path of the model's file."""
    return qat.export(model, folder, "gguf", tokenizer=tokenizer or byte_level()) / "model.gguf"


class File:
    def __init__(self, model, folder, tokenizer=None):
        self.path = exported(model, folder, tokenizer)
        reader = gguf.GGUFReader(self.path)
        self.keys = {name: field.contents() for name, field in reader.fields.items()}
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        self.readme = (folder / "README.md").read_text()

    def __getitem__(self, name):
        tensor = self.tensors[name]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if tensor.tensor_type.name != "NVFP4":
            return values
        return values * self[name.replace(".weight", ".scale")].view(-1, *[1] * (values.dim() - 1))

    def assert_holds(self, name, expected):
        # NVFP4's two scales are multiplied in another order.
        tolerance = 3e-7 if self.types[name] == "NVFP4" else 0
        torch.testing.assert_close(self[name], expected.detach(), rtol=tolerance, atol=0)


def check(model, tokenizer=None):
    qat.exporting.check_exportable(model, "gguf", tokenizer=tokenizer or byte_level())


def on_meta(model_type, *arguments, changes=None, **options):
    with torch.device("meta"):
        model = tiny(model_type, **changes or {})
    return qat.prepare(model, *arguments, **options)
