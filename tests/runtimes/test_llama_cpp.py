"""GGUF exports in llama.cpp itself. QAT_LLAMA_CPP names the folder of its programs."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import qat
from qat.exporting.gguf.families import FAMILIES
from qat.exporting.gguf.families import MULTIMODAL as COVERED_MULTIMODAL
from support import ROOT, run_python
from support.gguf_models import (
    CONFIGS,
    GEMMA4_EXPERTS,
    MULTIMODAL,
    TEXT,
    YARN,
    byte_level,
    exported,
    qwen,
    rope,
    sentencepiece,
    tiny,
)

PROGRAMS = os.environ.get("QAT_LLAMA_CPP", "")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="QAT_LLAMA_CPP is not set")

SPECS = ("mxfp4_weights", "nvfp4_weights", "int4_weights", "int8_weights")
ATTENTION_ONLY = {"*.self_attn.?_proj": "mxfp4_weights"}
# With BLAS, llama.cpp multiplies a prompt in fp32. Gemma's GELU comes from an fp16 table. It rounds
# the inputs of experts and of matrices under 32 rows to 8 bits, which also flips some routing.
EXACT, GELU_TABLE, ROUNDED_INPUTS = 2e-5, 2e-3, 4e-2
_ROUNDED = re.compile(r"(experts|\.gate|expert_gate|router\.proj|in_proj_(a|b|ba))$")
MODELS = {name: (name, {}) for name in (*CONFIGS, *MULTIMODAL)} | {
    "llama, no biases": ("llama", {"attention_bias": False, "mlp_bias": False}),
    "gemma3_text, untied": ("gemma3_text", {"tie_word_embeddings": False}),
    "gemma4_text, experts": ("gemma4_text", GEMMA4_EXPERTS),
}


def run(program, *arguments, text=""):
    command = [Path(PROGRAMS) / program, *map(str, arguments)]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def error(model, folder):
    """The median, over positions, of the relative distance between llama.cpp's logits and ours."""
    path, results = exported(model, folder / "export"), folder / "results.gguf"
    exact_cache = "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    options = "-c", 256, "-t", 1, "--fit", "off", "--no-escape", *exact_cache
    run("llama-results", "-m", path, "-p", TEXT, "-o", results, *options)
    found = {x.name: torch.tensor(x.data) for x in gguf.GGUFReader(results).tensors}
    with torch.no_grad():
        ours = model(found["tokens"].long()[None]).logits[0]
    distances = (found["logits"].view_as(ours) - ours).norm(dim=-1) / ours.norm(dim=-1)
    return float(distances.nan_to_num(1.0).median())


def tolerance(model):
    if any(map(_ROUNDED.search, (weight.name for weight in qat.quantized_weights(model)))):
        return ROUNDED_INPUTS
    return GELU_TABLE if "gemma" in model.config.model_type else EXACT


def refusal(model):
    try:
        qat.exporting.check_exportable(model, "gguf", tokenizer=byte_level())
    except ValueError as refused:
        return str(refused)
    return None


def test_every_covered_family_is_run():
    assert (set(CONFIGS), set(MULTIMODAL)) == (set(FAMILIES), set(COVERED_MULTIMODAL))


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_computed_as_in_transformers(name, tmp_path):
    model_type, changes = MODELS[name]
    model = qat.prepare(tiny(model_type, **changes), rules=ATTENTION_ONLY)
    assert error(model, tmp_path) < tolerance(model) < ROUNDED_INPUTS


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", MODELS)
def test_each_family_in_each_type(name, spec, tmp_path):
    model_type, changes = MODELS[name]
    model, rules = tiny(model_type, **changes), {}
    qat.prepare(model, spec)
    while spec == "nvfp4_weights" and (message := refusal(model)):  # do as it says
        assert "NVFP4's tensor scale" in message
        rules[re.sub(r"\d+", "*", message.split()[2])] = "mxfp4_weights"
        qat.prepare(model, spec, rules)
    assert error(model, tmp_path) < tolerance(model)


@pytest.mark.parametrize("spec", SPECS[:3])
@pytest.mark.parametrize("name", [name for name in MODELS if name not in MULTIMODAL])
def test_each_kind_of_tensor_alone_is_right_or_refused(name, spec, tmp_path):
    """NVFP4 in every kind; and the other types in those that the default rules leave in float."""
    model_type, changes = MODELS[name]
    model = qat.prepare(tiny(model_type, **changes), spec)
    by_default = {weight.name for weight in qat.quantized_weights(model)}
    kinds = {
        re.sub(r"\d+", "*", path)
        for path, module in model.named_modules()
        if any(values.dim() > 1 for values in module.parameters(recurse=False))
        and (spec == "nvfp4_weights" or path not in by_default)
        and "ScaledWordEmbedding" not in type(module).__name__  # which prepare cannot convert
    }
    assert "lm_head" in kinds
    for kind in sorted(kinds):
        qat.prepare(model, rules={kind: spec})
        if message := refusal(model):
            assert re.search("NVFP4's tensor scale|embedding as its head|convolves", message)
        else:
            assert error(model, tmp_path) < tolerance(model), kind


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "linear": rope("linear", factor=4.0),
    "dynamic": rope("dynamic", factor=4.0),
    "yarn": rope("yarn", attention_factor=1.4, **YARN),
    "llama3": rope("llama3", original_max_position_embeddings=64, **LLAMA3),
}


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        (model_type, kind)
        for model_type, family in FAMILIES.items()
        for kind in ROPES
        if kind in family.rope_types and family.window_period is None
    ],
)
def test_each_kind_of_rope(model_type, kind, tmp_path):
    parameters = dict(ROPES[kind]["rope_parameters"])
    if model_type == "ministral3":
        parameters |= {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 64}
    model = qat.prepare(tiny(model_type, rope_parameters=parameters), rules=ATTENTION_ONLY)
    assert error(model, tmp_path) < tolerance(model)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 32}),
        ("gemma3_text", {"num_hidden_layers": 62, "query_pre_attn_scalar": 32}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gemma4_text", {"final_logit_softcapping": None}),
        ("qwen2", rope("yarn", **YARN)),
        ("qwen3_5_text", {"linear_num_value_heads": 2}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_other_configs(model_type, changes, tmp_path):
    model = qat.prepare(tiny(model_type, **changes), rules=ATTENTION_ONLY)
    assert error(model, tmp_path) < tolerance(model)


def test_mixed_types_with_a_cast_embedding_and_wider_blocks(tmp_path):
    rules = {
        "*.embed_tokens": "int8_weights",
        "lm_head": "int8_weights",
        "*.mlp": qat.Spec(weight=qat.Cast("int4", 64, "fp16")),
        "*.o_proj": qat.Spec(weight=qat.Cast.preset("nvfp4", block=(16, 16))),
    }
    model = qat.prepare(tiny("qwen3", tie_word_embeddings=True), "mxfp4_weights", rules)
    assert error(model, tmp_path) < EXACT


@pytest.mark.parametrize(
    ("model_type", "spec", "mistake"),
    [
        ("llama", "mxfp4_weights", {"interleaves_rope": False}),
        ("mixtral", "mxfp4_weights", {"interleaves_rope": False}),
        ("gemma2", "mxfp4_weights", {"offset_norms": False}),
        ("qwen3_5_text", "mxfp4_weights", {"offset_norms": False}),
        ("gemma3_text", "nvfp4_weights", {"scaled": FAMILIES["llama"].scaled}),
        ("qwen2_moe", "nvfp4_weights", {"scaled": FAMILIES["qwen3_5_text"].scaled}),
    ],
)
def test_a_wrong_file_is_noticed(model_type, spec, mistake, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, model_type, replace(FAMILIES[model_type], **mistake))
    assert error(qat.prepare(tiny(model_type), spec), tmp_path) > 2 * ROUNDED_INPUTS


def with_template(tokenizer):
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    return tokenizer


_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PLAIN = [
    TEXT.replace("नमस्ते दुनिया", ""),
    "a" + " " * 9 + "b\n\n\n   \t\tthe  \r\n there   ",
    "I'LL they'll 'tis 3.14159 in  2024 12345 x²=½ 🦙 \u00a0 theThe THEN",
]
MARKS, PADDED = ["नमस्ते दुनिया"], ["  the end", "\nthe"]
SPECIAL = ["<s>the<|turn|> the</s>\n<think>there two wörds<|tool|><|tool"]
EVERY = PLAIN + MARKS + PADDED + SPECIAL
# Each with the texts on which the export's README does not say that llama.cpp differs.
TOKENIZERS = {
    "gpt-2": (byte_level, EVERY),
    "smollm": (lambda: byte_level(digits=True), EVERY),
    "llama 3": (lambda: byte_level(_LLAMA3, ignore_merges=True, adds_bos=True), EVERY),
    "llama 3, all merges": (lambda: byte_level(_LLAMA3), EVERY),
    "tekken": (lambda: byte_level(_TEKKEN, ignore_merges=True), PLAIN + PADDED + SPECIAL),
    "qwen2": (lambda: qwen(transformers.Qwen2Tokenizer), EVERY),
    "qwen3.5": (lambda: qwen(transformers.Qwen3_5Tokenizer), EVERY),
    "gemma": (lambda: sentencepiece(transformers.GemmaTokenizer), EVERY),
    "llama 2": (lambda: sentencepiece(transformers.LlamaTokenizer), PLAIN + MARKS),
    "llama 2, adding eos": (
        lambda: sentencepiece(transformers.LlamaTokenizer, add_eos_token=True),
        PLAIN,
    ),
    "llama 2, for chat": (
        lambda: with_template(sentencepiece(transformers.LlamaTokenizer, add_bos_token=False)),
        [f"<s>{text}" for text in EVERY] + PADDED[:1],
    ),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_token_ids(name, tmp_path):
    build, texts = TOKENIZERS[name]
    tokenizer = build()
    path = exported(qat.prepare(tiny("mistral"), "mxfp4_weights"), tmp_path, tokenizer)
    for text in texts:
        ids = run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", text=text)
        assert json.loads(ids) == tokenizer.encode(text), text


def test_a_chat_follows_the_template_and_stops_at_each_eos(tmp_path):
    tokenizer, model = with_template(byte_level()), tiny("qwen3")
    qat.prepare(model, "int8_weights")
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|turn|>", "<|tool|>"])
    path = exported(model, tmp_path, tokenizer)
    options = "-m", path, "-p", "The quick", "-n", 3, "-t", 1, "--temp", 0, "--fit", "off"

    def answer(token):
        bias = f"{tokenizer.convert_tokens_to_ids(token)}+100"
        # A thread prints its output, and on a busy machine it may exit before that has finished.
        for _ in range(20):
            text = run("llama-completion", *options, "--jinja", "-st", "-sp", "-l", bias)
            if text.endswith("\n\n"):
                return text
        pytest.fail(f"llama-completion keeps cutting its output short: {text!r}")

    assert "<s>The quickZZZ" in answer("Z")
    for stop in ("</s>", "<|turn|>", "<|tool|>"):
        assert answer(stop).count(stop) == 1


def test_the_fidelity_benchmark_runs(tmp_path):
    tiny("qwen3").save_pretrained(tmp_path / "model")
    byte_level(adds_bos=True).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT * 4)
    arguments = tmp_path / "model", tmp_path / "text", "--spec", "int4_weights", "--chunks", 2
    row = run_python(ROOT / "benchmarks/llama_cpp_fidelity.py", *arguments).splitlines()[-1]
    ours, theirs = map(float, row.split("|")[2:4])
    assert theirs == pytest.approx(ours, rel=1e-3)
