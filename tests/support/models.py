"""Small models of the families that people train, built from configs, each with a batch."""

import torch
from torch import nn

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
VOCABULARY = 64


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 48), nn.ReLU(inplace=True), nn.Linear(48, width))


def llama(**changes):
    import transformers

    config = transformers.LlamaConfig(
        **(SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2} | changes)
    )
    return transformers.LlamaForCausalLM(config)


def tokens(length=12):
    ids = torch.randint(VOCABULARY, (2, length))
    return {"input_ids": ids, "labels": ids}


def family(name):
    """A model whose output has a `loss`, and the keyword arguments of one batch."""
    import transformers as hf

    text = SIZES | {"vocab_size": VOCABULARY}
    grouped = text | {"num_key_value_heads": 2}
    experts = grouped | {"num_local_experts": 4, "num_experts_per_tok": 2}
    state_space = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1}
    images = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}
    t5 = {
        "d_model": 32,
        "d_ff": 64,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    }
    builders = {
        "gpt2": lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4)
        ),
        "llama": llama,
        "falcon": lambda: hf.FalconForCausalLM(hf.FalconConfig(**text)),
        "gemma2": lambda: hf.Gemma2ForCausalLM(
            hf.Gemma2Config(**grouped, head_dim=8, attn_implementation="eager")
        ),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**text)),
        "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCABULARY, **t5)),
        "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**experts)),
        "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**experts, head_dim=8)),
        "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
            hf.Qwen3MoeConfig(
                **grouped, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=48
            )
        ),
        "deepseek_v3": lambda: hf.DeepseekV3ForCausalLM(
            hf.DeepseekV3Config(
                **text,
                **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 16),
                **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
                **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
                num_key_value_heads=4,
                n_routed_experts=8,
                num_experts_per_tok=2,
            )
        ),
        "mamba2": lambda: hf.Mamba2ForCausalLM(
            hf.Mamba2Config(**state_space, num_heads=4, head_dim=16, n_groups=1, chunk_size=4)
        ),
        "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**state_space)),
        "qwen3_5": lambda: hf.Qwen3_5ForCausalLM(
            hf.Qwen3_5TextConfig(
                **grouped,
                layer_types=["linear_attention", "full_attention"],
                **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
                **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
            )
        ),
        "vit": lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, image_size=16, patch_size=4)
        ),
        "resnet": lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(
                embedding_size=8,
                hidden_sizes=[16, 32],
                depths=[1, 1],
                problem_type="single_label_classification",
            )
        ),
        "dlrm": Recommender,
    }
    clicks = {
        "dense": torch.randn(8, 4),
        "sparse": torch.randint(50, (2, 8, 3)),
        "labels": torch.rand(8).round(),
    }
    return builders[name](), {"vit": images, "resnet": images, "dlrm": clicks}.get(name) or tokens()


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(4, 16), nn.Linear(48, 1)
        self.tables = nn.ModuleList(nn.EmbeddingBag(50, 16) for _ in range(2))
        self.interaction = nn.Bilinear(16, 32, 32)

    def forward(self, dense, sparse, labels):
        x = self.bottom(dense).relu()
        pooled = torch.cat([table(ids) for table, ids in zip(self.tables, sparse, strict=True)], 1)
        logits = self.top(torch.cat([x, self.interaction(x, pooled)], 1))[:, 0]
        return {"loss": nn.functional.binary_cross_entropy_with_logits(logits, labels)}


def results(model, *inputs, **keywords):
    """The output, then the gradient of each floating-point input and each parameter."""
    inputs = [
        x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for x in inputs
    ]
    output = model(*inputs, **keywords)
    output = (
        output[0]
        if isinstance(output, tuple)
        else output["loss"]
        if isinstance(output, dict)
        else output
    )
    leaves = [x for x in (*inputs, *model.parameters()) if torch.is_tensor(x) and x.requires_grad]
    grad = (
        torch.linspace(-1, 2, output.numel(), device=output.device)
        .view(output.shape)
        .to(output.dtype)
    )
    grads = torch.autograd.grad(output, leaves, grad, materialize_grads=True)
    return [output.detach(), *(g.to_dense() for g in grads)]


class Defined(nn.Module):
    """`function(layer, *inputs)` as a module with the layer's parameters."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *inputs, **keywords):
        return self.function(self.layer, *inputs, **keywords)
