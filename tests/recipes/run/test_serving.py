"""Runs that name a runtime, that start from a quantized checkpoint, or that score an export."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from qat_recipes.ablation import Study
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.identity import identity_of
from qat_recipes.run.trained_with import kept_task
from qat_recipes.tasks.language.task import LanguageTask
from support import architectures

QUICK = {"steps": 1, "eval_batches": 2, "calibration_batches": 1}


def export(run, out, *flags):
    main(["export", "--run", str(run), "--out", str(out), *flags])
    return json.loads((out / "qat.json").read_text())


def checkpoint(name, folder):
    """A tiny model, with a tokenizer of bytes and a processor."""
    architectures.save(architectures.build(name), folder)
    vocabulary = {token: i for i, token in enumerate(sorted(ByteLevel.alphabet()))}
    Qwen2Tokenizer(vocabulary, []).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    (folder.parent / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    return {"model": folder, **dict.fromkeys(("train", "eval"), folder.parent / "text.txt")}


def test_the_runtime_chooses_the_rule_and_stored_settings_keep_it():
    given = {"rules": {"*.mlp": {"input": "mxfp4", "weight": "mxfp8"}}, "runtime": " vLLM"}
    settings = resolve(given)
    spec, rules = settings.quantization()
    assert spec.input.scale_rounding == rules["*.mlp"].input.scale_rounding == "rceil"
    assert spec.weight.scale_rounding == "even"
    assert resolve(settings.to_dict()).quantization() == (spec, rules)
    assert not {"runtime", "kv_cache"} & identity_of(resolve({}), {}, True).keys()


def test_a_rule_that_was_spelled_out_is_never_overridden(tmp_path):
    even = {"input": {"preset": "mxfp4", "scale_rounding": "even"}, "weight": "mxfp4"}
    (tmp_path / "spec.json").write_text(json.dumps(even))
    for given in ({"spec": even}, {"spec": str(tmp_path / "spec.json")}, {"rules": {"*": even}}):
        resolve(given, {"runtime": "transformers"}).quantization()
        with pytest.raises(ValueError, match="scale_rounding='even', and vllm serves it with"):
            resolve(given, {"runtime": "vllm"}).quantization()

    run = {"runtime": "vllm"}
    *_, variant = Study({"weight.scale_rounding": ["even", "mse"]}, run=run).variants()
    assert (variant.spec.input.scale_rounding, variant.spec.weight.scale_rounding) == (
        "rceil",
        "mse",
    )
    with pytest.raises(ValueError, match=r"scale_rounding=even: .* vllm serves it with 'rceil'"):
        Study({"scale_rounding": ["rceil", "even"]}, run=run).variants()


def test_a_model_that_the_runtime_cannot_serve_is_refused_first(flags, monkeypatch, tmp_path):
    for name in ("load_data", "build_model"):
        monkeypatch.setattr(LanguageTask, name, None)
    for name in ("train", "eval", "sensitivity"):
        with pytest.raises(SystemExit, match=r"cannot export \S*q_proj"):
            main([name, *flags(spec="mxfp6", runtime="vllm")])
    with pytest.raises(SystemExit, match="formats has mxfp8"):
        main(["search", *flags(runtime="llama.cpp", bits=9), "--formats", "mxfp8"])
    assert not (tmp_path / "run").exists()


def test_with_no_runtime_a_note_says_what_would_take_the_model(command, capsys):
    command("eval", spec="mxfp6", **QUICK)
    assert "can write it with" in "".join(capsys.readouterr())


def test_a_missing_library_is_a_note_in_a_run_and_names_its_extra_in_an_export(
    command, capsys, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    command("eval", spec="mxfp4", **QUICK)
    assert "can write it with --runtime vllm" in "".join(capsys.readouterr())
    with pytest.raises(SystemExit, match=r"compressed_tensors.*pip install '\.\[recipes\]'"):
        export(tmp_path / "run", tmp_path / "out")


def test_an_export_is_scored_as_served_and_can_be_trained(command, tmp_path):
    rules = json.dumps({"*.mlp": "mxfp4", "*.0.self_attn.o_proj": None})
    casts = {"spec": "fp8", "rules": rules, "kv_cache": "fp8", "runtime": "vllm"}
    trained = command("train", **casts, **QUICK)
    manifest = export(tmp_path / "run", tmp_path / "ct")
    assert manifest["specs"]["model.layers.0.mlp.up_proj"]["input"]["scale_rounding"] == "rceil"
    assert export(tmp_path / "run", tmp_path / "packed", "--format", "packed")["format"] == "packed"
    for name in ("ct", "packed"):
        where = {"model": tmp_path / name, "out": tmp_path / f"{name}-scored", "train": None}
        served = command("eval", **where, **QUICK)
        assert served["as_served"]
        assert served["loss"]["direct_cast"] == pytest.approx(trained["loss"]["qat"], abs=1e-5)

    again = command("train", model=tmp_path / "ct", out=tmp_path / "again", runtime="vllm", **QUICK)
    assert again["config"]["smoothing"] == 0
    no_data = {"recipe": "distill", "train": None, "out": tmp_path / "distilled"}
    assert command("train", model=tmp_path / "ct", **no_data, **QUICK)["config"]["gptq_tokens"] == 0
    assert export(tmp_path / "again", tmp_path / "ct2")["specs"] == manifest["specs"]


@pytest.mark.parametrize(
    ("name", "recipe"), [("qwen3_5", "lora"), ("llama4", "finetune"), ("qwen3_vl", "distill")]
)
def test_a_multimodal_checkpoint_trains_on_text_and_keeps_its_tower(
    name, recipe, command, tmp_path
):
    paths = checkpoint(name, tmp_path / "model")
    trained = command("train", recipe=recipe, spec="int4_weights", **paths, **QUICK)
    export(tmp_path / "run", tmp_path / "out")
    source, written = (load_file(tmp_path / x / "model.safetensors") for x in ("model", "out"))
    tower = {key: x for key, x in source.items() if "vis" in key or "projector" in key}
    assert tower
    torch.testing.assert_close({key: written[key] for key in tower}, tower, rtol=0, atol=0)
    assert (tmp_path / "out/preprocessor_config.json").exists()
    paths |= {"model": tmp_path / "out", "out": tmp_path / "scored"}
    loss = command("eval", **paths, **QUICK)["loss"]["direct_cast"]
    assert loss == pytest.approx(trained["loss"]["qat"], abs=0.01)  # its norms are now in bf16


def test_pretraining_inherits_no_tensor(command, tmp_path):
    paths = checkpoint("qwen3_5", tmp_path / "model")
    command("train", recipe="pretrain", control=False, **paths, **QUICK)
    export(tmp_path / "run", tmp_path / "out")
    assert not [key for key in load_file(tmp_path / "out/model.safetensors") if "visual" in key]


def test_what_a_run_kept_leads_back_to_a_source_that_still_fits(command, tmp_path):
    paths = checkpoint("qwen3_5", tmp_path / "model")
    settings = resolve(command("train", **paths, **QUICK)["config"])
    model = kept_task(settings, tmp_path / "run", is_on_hub=True).build_model()
    assert model.name_or_path == str(paths["model"])
    checkpoint("qwen3_5_moe", tmp_path / "model")
    assert kept_task(settings, tmp_path / "run", is_on_hub=True).weights is None


@pytest.mark.parametrize("name", ["gemma3", "llama4_text"])
def test_a_run_from_before_todays_defaults_exports_what_it_trained(name, command, tmp_path):
    rules = {"gemma3": {"*.vision_tower.encoder": "fp8"}, "llama4_text": {"*.experts": None}}[name]
    paths = checkpoint(name, tmp_path / "model")
    command("train", spec="fp8", rules=json.dumps(rules), **paths, **QUICK)
    # That release converted these layers with no rule.
    stored = json.loads((tmp_path / "run/run.json").read_text())
    stored["config"]["rules"] = {}
    (tmp_path / "run/run.json").write_text(json.dumps(stored))
    saved = torch.load(path := tmp_path / "run/checkpoints/step-1.ckpt", weights_only=True)
    del saved["callbacks"]["QATCallback[model]"]["defaults"]
    saved["callbacks"]["QATCallback[model]"]["rules"] = {}
    torch.save(saved, path)
    cast = export(tmp_path / "run", tmp_path / "out")["specs"]
    assert len(cast) == 14
    assert not [layer for layer in cast if "vision" in layer or layer.endswith(".experts")]


def test_an_evaluation_from_before_todays_defaults_exports_what_it_scored(command, tmp_path):
    result = command("eval", **checkpoint("gpt_oss", tmp_path / "model"), **QUICK)
    assert len(export(tmp_path / "run", tmp_path / "out", "--format", "packed")["specs"]) == 2
    del result["default_rules"]
    (tmp_path / "run/result.json").write_text(json.dumps(result))
    assert len(export(tmp_path / "run", tmp_path / "out", "--format", "packed")["specs"]) == 10


def test_search_counts_the_scales_of_weight_only_formats(flags, tmp_path):
    formats = ["--formats", "int4_weights", "nvfp4_weights", "--bits", "4.6", "--trials", "0"]
    main(["search", *flags(**QUICK), *formats])
    (found,) = json.loads((tmp_path / "run/result.json").read_text())["budgets"]
    assert 4.5 <= found["bits"] <= 4.6


def test_a_file_that_only_its_runtime_loads_is_a_clear_error(flags, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(SystemExit, match="gguf export, which only its runtime loads"):
        main(["eval", *flags(model=tmp_path / "model.gguf")])
