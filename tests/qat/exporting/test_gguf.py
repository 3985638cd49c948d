"""GGUF exports, read back by the gguf package and by transformers. tests/runtimes runs them."""

import sys
from contextlib import ExitStack

import gguf
import pytest
import torch
import transformers
from torch import distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import qat
from qat import Cast, Spec
from support.gguf_models import (
    CONFIGS,
    GEMMA4_EXPERTS,
    MULTIMODAL,
    VOCABULARY,
    YARN,
    File,
    check,
    exported,
    on_meta,
    rope,
    sentencepiece,
    tiny,
)

TYPES = {
    "mxfp4_weights": "MXFP4",
    "nvfp4_weights": "NVFP4",
    "int4_weights": "Q4_0",
    "int8_weights": "Q8_0",
}
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)


def weights(*arguments, **fields):
    return Spec(weight=Cast(*arguments, **fields))


@pytest.mark.parametrize(
    ("spec", "type"),
    [
        *TYPES.items(),
        (weights("int4", 32, "fp16"), "Q4_0"),
        (weights("int4", 64, "fp16"), "Q4_0"),
        (weights("int8", "row", "fp16"), "Q8_0"),
        (weights("e2m1", (48, 32), "e8m0", "mse"), "MXFP4"),
        (weights("e2m1", (16, 16), "e4m3fn"), "NVFP4"),
    ],
    ids=str,
)
def test_each_weight_is_what_training_computed_with(spec, type, tmp_path):
    model = qat.prepare(tiny("qwen3"), spec)
    file = File(model, tmp_path)
    expected = model.state_dict()
    expected |= {f"{x.name}.weight": x.pack().unpack() for x in qat.quantized_weights(model)}
    for key, values in expected.items():
        name = NAMES.get_name(key, [".weight"])
        assert file.types[name] == (type if "_proj" in key else "F32")
        file.assert_holds(name, values)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "README.md",
        "model.gguf",
        "qat.json",
    ]


def test_rules_mix_the_types(tmp_path):
    rules = dict(zip(("*.q_proj", "*.k_proj", "*.v_proj", "*.o_proj"), TYPES, strict=True))
    file = File(qat.prepare(tiny("qwen3"), rules=rules), tmp_path)
    found = [file.types[f"blk.1.attn_{name}.weight"] for name in ("q", "k", "v", "output")]
    assert (found, file.types["blk.1.ffn_up.weight"]) == ([*TYPES.values()], "F32")


@pytest.mark.parametrize("spec", TYPES)
def test_extreme_blocks(spec, tmp_path):
    model = qat.prepare(tiny("qwen3"), spec)
    layers = model.model.layers[0].mlp
    magnitudes = [0, 2.0**-149, 2.0**-130, 2.0**-126, 2.0**-124, 2.0**-24, 1e4]
    with torch.no_grad():
        layers.down_proj.weight[: len(magnitudes)] = torch.tensor(magnitudes)[:, None]
        if spec == "mxfp4_weights":
            layers.down_proj.weight[-1] = 2.0**127
        model.model.layers[0].self_attn.o_proj.weight.zero_()
    file = File(model, tmp_path)
    cast = Spec.preset(spec).weight
    file.assert_holds("blk.0.ffn_down.weight", qat.fake_quant(layers.down_proj.weight, cast))
    file.assert_holds("blk.0.attn_output.weight", torch.zeros(128, 256))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.layers.1.mlp.up_proj.weight", torch.nan),
        ("model.layers.1.mlp.up_proj.weight", torch.inf),
        ("model.layers.1.mlp.up_proj.weight", torch.finfo().max),  # its code times its scale is Inf
        ("model.norm.weight", torch.nan),
    ],
)
def test_weights_that_are_not_finite_are_refused(key, value, tmp_path):
    model = qat.prepare(tiny("qwen3"), "mxfp4_weights")
    model.state_dict()[key].view(-1)[5] = value
    with pytest.raises(ValueError, match="NaN or Inf"):
        exported(model, tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("spec", TYPES)
def test_experts_are_stacked_with_their_own_scales(spec, tmp_path):
    model = qat.prepare(tiny("qwen3_moe"), spec)
    file, experts = File(model, tmp_path), model.model.layers[1].mlp.experts
    gate_up, down = (
        torch.stack([qat.fake_quant(x, Spec.preset(spec).weight) for x in stack])
        for stack in (experts.gate_up_proj, experts.down_proj)
    )
    for name, values in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
        file.assert_holds(f"blk.1.ffn_{name}_exps.weight", values)


@pytest.mark.parametrize("spec", [*TYPES, None])
def test_value_heads_move_whole(spec, tmp_path):
    model = qat.prepare(tiny("qwen3_5_text"), "mxfp4_weights", {"*.out_proj": spec})
    weight = model.model.layers[0].linear_attn.out_proj.weight
    cast = qat.fake_quant(weight, Spec.preset(spec).weight) if spec else weight
    dealt = cast.view(128, 6, 32)[:, [0, 3, 1, 4, 2, 5]].flatten(1)
    File(model, tmp_path).assert_holds("blk.0.ssm_out.weight", dealt)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": False, "mlp_bias": False, "head_dim": 32}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),
    ],
)
def test_transformers_loads_the_same_model(model_type, changes, tmp_path):
    model, ids = qat.prepare(tiny(model_type, **changes), "mxfp4_weights"), torch.arange(24)[None]
    path = exported(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [*((name, {}) for name in (*CONFIGS, *MULTIMODAL)), ("gemma4_text", GEMMA4_EXPERTS)],
)
def test_every_value_of_the_text_model_is_stored_once(model_type, changes, tmp_path):
    check(on_meta(model_type, "mxfp4_weights", changes=changes))
    model = qat.prepare(tiny(model_type, **changes), "mxfp4_weights")
    file = File(model, tmp_path)
    parts = model.get_decoder(), model.get_output_embeddings()
    own = {x for part in parts for x in part.state_dict(keep_vars=True).values()}
    stored = [x.n_elements for name, x in file.tensors.items() if name != "rope_freqs.weight"]
    assert sum(stored) == sum(x.numel() for x in own)
    assert ("vision" in file.readme) == (model_type in MULTIMODAL)


@pytest.mark.parametrize(
    ("embedding", "head", "types"),
    [
        (None, None, ["F32", None]),
        ("int8_weights", "int8_weights", ["Q8_0", None]),
        ("int8_weights", None, ["Q8_0", "F32"]),
        (None, "nvfp4_weights", ["F32", "NVFP4"]),
    ],
)
def test_a_tied_head_is_stored_only_if_its_cast_differs(embedding, head, types, tmp_path):
    rules = {"*.embed_tokens": embedding, "lm_head": head}
    model = qat.prepare(tiny("qwen3", tie_word_embeddings=True), "mxfp4_weights", rules)
    file = File(model, tmp_path)
    assert [file.types.get(f"{name}.weight") for name in ("token_embd", "output")] == types


@pytest.mark.parametrize(("dtype", "type"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_float_matrices_keep_their_16_bits(dtype, type, tmp_path):
    tiny("qwen3_moe").to(dtype).save_pretrained(tmp_path / "source")
    load = transformers.AutoModelForCausalLM.from_pretrained
    widened, trained = (
        tiny("qwen3_moe").to(dtype).float(),
        load(tmp_path / "source", dtype="float32"),
    )
    trained.model.embed_tokens.weight.data.mul_(1.001)
    for model in (tiny("qwen3_moe").to(dtype), widened, trained):
        file = File(qat.prepare(model, "mxfp4_weights"), tmp_path / "export")
        names = "token_embd", "output_norm", "blk.0.ffn_gate_inp"
        assert [file.types[f"{name}.weight"] for name in names] == [type, "F32", "F32"]
        file.assert_holds("token_embd.weight", model.model.embed_tokens.weight.to(dtype).float())


@pytest.mark.parametrize("wrapping", ["checkpointed", "compiled", "sharded", "merged"])
def test_how_a_model_was_trained_does_not_change_its_file(wrapping, tmp_path, monkeypatch):
    model = qat.prepare(tiny("qwen3_moe"), "nvfp4_weights")
    plain = exported(model, tmp_path / "plain").read_bytes()
    with ExitStack() as stack:
        if wrapping == "checkpointed":
            model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        elif wrapping == "compiled":
            model.model.layers[0] = torch.compile(model.model.layers[0])
        elif wrapping == "sharded":
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
            mesh = init_device_mesh("cpu", (1,))
            for module in (*model.model.layers, model.model, model):
                fully_shard(module, mesh=mesh)
        else:
            peft = pytest.importorskip("peft")
            lora = peft.LoraConfig(target_modules=["q_proj"])
            adapted = peft.get_peft_model(qat.restore(model), lora)
            model = qat.prepare(adapted, "nvfp4_weights").merge_and_unload()
        assert exported(model, tmp_path / "wrapped").read_bytes() == plain


def test_a_norms_offset_is_added_in_fp32(tmp_path):
    model = qat.prepare(tiny("gemma").bfloat16(), "mxfp4_weights")
    File(model, tmp_path).assert_holds("output_norm.weight", model.model.norm.weight.float() + 1)


def test_a_sliding_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    file = File(qat.prepare(tiny("mistral", sliding_window=48), "mxfp4_weights"), tmp_path)
    assert file.keys["llama.context_length"] == 48
    assert "48 tokens" in file.readme


def test_qwen2_in_nvfp4_is_written_as_a_llama(tmp_path):
    for spec, architecture in (("mxfp4_weights", "qwen2"), ("nvfp4_weights", "llama")):
        file = File(qat.prepare(tiny("qwen2"), spec), tmp_path)
        assert file.keys["general.architecture"] == architecture
        assert ("ollama create" in file.readme) == (spec != "nvfp4_weights")


def test_the_keys_that_only_ollama_reads(tmp_path):
    def keys(model_type):
        model = qat.prepare(tiny(model_type), "mxfp4_weights")
        return File(model, tmp_path, sentencepiece(transformers.GemmaTokenizer)).keys

    assert keys("gemma3_text")["gemma3.rope.local.freq_base"] == 100
    assert keys("gemma4_text")["tokenizer.ggml.merges"]
    mistral = keys("ministral3")
    assert mistral["mistral3.rope.scaling_beta"] == pytest.approx(0.3)
    assert mistral["mistral3.rope.scaling.mscale_all_dim"] == 1


@pytest.mark.parametrize(
    ("model_type", "spec", "options", "message"),
    [
        ("llama", "mxfp4", {}, "does not cast inputs.*mxfp4_weights"),
        ("llama", "fp8_weights", {}, "no type for weight"),
        ("llama", weights("int4", 32), {}, "scale='fp16'"),
        ("llama", weights("int8", 32, "bf16"), {}, "scale='fp16'"),
        ("llama", weights("int4", 16, "fp16"), {}, "block=32"),
        ("llama", weights("e2m1", 32, "e8m0", rounding="stochastic"), {}, "stochastic"),
        ("llama", Spec(weight="mxfp4", output="mxfp8"), {}, "no output"),
        ("llama", Spec(weight="mxfp4", compute_dtype="bf16"), {}, "no compute_dtype"),
        ("llama", Spec(grad_output="mxfp8"), {}, "casts no weight"),
        ("llama", "mxfp4_weights", {"attention": "mxfp8"}, "without attention="),
        ("llama", "mxfp4_weights", {"kv_cache": "fp8"}, "kv_cache="),
        ("llama", "nvfp4_weights", {}, "mlp.gate_proj.*bias"),
        (
            "qwen3",
            "nvfp4_weights",
            {"changes": {"intermediate_size": 96}},
            "64 do not divide its 96",
        ),
        (
            "qwen3",
            "int4_weights",
            {"changes": {"intermediate_size": 48}},
            "32 do not divide its 48",
        ),
        ("qwen3", None, {"rules": {"*.embed_tokens": "nvfp4_weights"}}, "scale to token_embd"),
        ("gemma3_text", "nvfp4_weights", {}, "scale to ffn_gate.*with a rule"),
        ("gemma2", None, {"rules": {"lm_head": "int8_weights"}}, "embedding as its head"),
        ("qwen3_5_text", None, {"rules": {"*.conv1d": "int8_weights"}}, "convolves in float"),
        (
            "qwen3_5_text",
            "mxfp4_weights",
            {"changes": {"linear_key_head_dim": 16, "linear_value_head_dim": 16}},
            "out_proj.*cut its blocks of 32",
        ),
    ],
)
def test_specs_are_refused_without_weights(model_type, spec, options, message):
    model = on_meta(model_type, spec, **options)
    with pytest.raises(ValueError, match=message):
        check(model)


def test_a_rotation_is_refused():
    model = on_meta("llama", Spec.preset("mxfp4", hadamard=32))
    with pytest.raises(ValueError, match="rotate"):
        check(model)


LONG = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32} | YARN
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | YARN


@pytest.mark.parametrize(
    ("model_type", "changes", "field"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", rope("longrope", **LONG), "rope_type"),
        ("llama", rope("yarn", beta_fast=16.0, **YARN), "beta_fast"),
        ("llama", rope("yarn", truncate=False, **YARN), "truncate"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("qwen3", rope("llama3", **LLAMA3), "rope_type"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 64}, "head_dim"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("gemma2", {"query_pre_attn_scalar": 32}, "query_pre_attn_scalar"),
        ("gemma2", {"num_hidden_layers": 46}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "layer_types"),
        ("gemma4_text", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
    ],
)
def test_configs_that_llama_cpp_would_not_follow_are_refused(model_type, changes, field):
    model = on_meta(model_type, "mxfp4_weights", changes=changes)
    with pytest.raises(ValueError, match=f"llama.cpp's .*{field}"):
        check(model)


def test_other_models_are_refused(tmp_path):
    with torch.device("meta"):
        other = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
    extended, parametrized = tiny("qwen3"), tiny("qwen3")
    extended.model.layers[0].adapter = torch.nn.Linear(32, 32)
    parametrizations.weight_norm(parametrized.model.layers[0].mlp.up_proj)
    for model, message in (
        (other, "model_type='gpt2'.*llama"),
        (torch.nn.Sequential(tiny("qwen3")), "pass that itself"),
        (tiny("qwen3").model, "no language-model head"),
        (extended, "adapter.*has no tensor"),
        (parametrized, "up_proj.*permanent"),
    ):
        with pytest.raises(ValueError, match=message):
            check(qat.prepare(model, "mxfp4_weights"))
    packed = qat.export(qat.prepare(tiny("qwen3"), "mxfp4_weights"), tmp_path, "packed")
    with pytest.raises(ValueError, match="export the trained model"):
        check(qat.load(tiny("qwen3"), packed))


def test_a_model_that_its_config_does_not_describe_is_refused():
    shallow, narrow, biased = (on_meta("qwen3", "int4_weights") for _ in range(3))
    del shallow.model.layers[1]
    narrow.model.layers[1].mlp.up_proj = torch.nn.Linear(128, 64, bias=False)
    biased.lm_head = torch.nn.Linear(128, VOCABULARY)
    for model, message in (
        (shallow, r"layers\.1\..*here it is absent"),
        (narrow, r"up_proj.weight is \(192, 128\), and here it is \(64, 128\)"),
        (biased, "lm_head.bias is absent"),
    ):
        with pytest.raises(ValueError, match=message):
            check(model)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[gguf\]"):
        check(on_meta("llama", "mxfp4_weights"))
