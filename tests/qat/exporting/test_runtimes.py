"""What `qat.export` accepts for each runtime, and what it tells the user."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import qat
from qat import Cast, Spec
from qat.exporting import check_exportable, spec_for_runtime
from support import architectures

RUNTIMES = None, "vllm", "transformers"


def on_meta(name, spec, rules=None):
    with torch.device("meta"):
        cls, config = architectures.model_class(name), architectures.build(name).config
        return qat.prepare(cls(config), spec, rules)


def written(folder, name, spec, rules=None, **options):
    model, batch = qat.prepare(architectures.build(name), spec, rules), architectures.batch(name)
    qat.export(qat.calibrate(model, [batch]).eval(), folder, **options)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.filterwarnings("ignore:only transformers")
@pytest.mark.parametrize(
    ("name", "spec", "accepted", "reason"),
    [
        ("llama", "fp8_pretrain", ["transformers"], "token by token"),
        ("llama", Spec("mxfp8", "mxfp4"), ["transformers"], "to MXFP4"),
        ("llama", Spec("fp8_row", "nvfp4"), [None, "transformers"], "no method"),
        ("llama_tied", "fp8_block", [None, "transformers"], "64 outputs would cut a block"),
        ("qwen3_moe", "nvfp4_weights", ["vllm"], "drops the global scale"),
        ("qwen3_moe", "mxfp8", ["vllm"], "cannot decode"),
        ("qwen3_moe", "mxfp4", [None, "vllm"], "does not cast the inputs of experts"),
        ("qwen3_moe", "fp8_weights", [None, "transformers"], "FP8 experts with float inputs"),
        ("qwen3_moe", Spec("fp8_row", "fp8"), [], "does not cast the inputs|scaled as their"),
        ("granite_moe", "mxfp4_weights", ["vllm"], "at random values"),
        ("falcon", "mxfp4", ["vllm"], "FalconForCausalLM could not load"),
        ("falcon", "fp8_block", [None, "transformers"], "64 outputs would cut a block"),
        ("t5", "fp8_pretrain", [None, "transformers"], "does not have this architecture"),
        ("gpt_oss", "mxfp4", [], "all its experts in mxfp4_weights"),
    ],
    ids=str,
)
def test_each_runtime_takes_what_it_serves_before_there_are_weights(name, spec, accepted, reason):
    model = on_meta(name, spec)
    for runtime in RUNTIMES:
        if runtime in accepted:
            check_exportable(model, runtime=runtime)
        else:
            with pytest.raises(ValueError, match=reason):
                check_exportable(model, runtime=runtime)


def test_a_model_that_its_own_class_cannot_load_is_not_published(tmp_path):
    with pytest.raises(ValueError, match="T5ForConditionalGeneration could not load"):
        written(tmp_path / "out", "t5", "mxfp4")
    with pytest.raises(ValueError, match="always ties its head"):
        written(tmp_path / "out", "t5", "fp8", {"lm_head": "fp8"})
    model = qat.prepare(architectures.build("llama"), "mxfp4")
    model.model.extra = nn.LayerNorm(4)
    with pytest.raises(ValueError, match=r"would drop model\.extra"):
        qat.export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_check_draws_no_random_numbers_and_prints_nothing(capfd):
    model, state = on_meta("qwen3_moe", "mxfp4"), torch.get_rng_state()
    capfd.readouterr()  # what importing transformers may have printed
    check_exportable(model)
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("runtime", ["vllm", "transformers"])
@pytest.mark.parametrize("preset", ["mxfp4", "fp8_block"])
def test_both_scale_rules_export(preset, runtime):
    spec = spec_for_runtime(preset, runtime)
    assert (spec == Spec.preset(preset)) == (runtime == "transformers")
    for served_by in RUNTIMES:
        check_exportable(on_meta("llama", spec), runtime=served_by)


def test_a_runtime_must_load_the_format():
    with pytest.raises(ValueError, match="loads format='compressed-tensors', not 'packed'"):
        check_exportable(on_meta("llama", "mxfp4"), "packed", runtime="vllm")
    with pytest.raises(ValueError, match=r"runtime.*vllm"):
        check_exportable(on_meta("llama", "mxfp4"), runtime="tgi")


def test_weight_only_mxfp4_keeps_its_values_in_a_scheme_with_float_inputs(tmp_path):
    model, batch = architectures.build("llama"), architectures.batch("llama")
    first, second = model.model.layers
    first.self_attn.k_proj.weight.data *= 2**-8
    first.mlp.up_proj.weight.data[0, :32] = 0  # whose scale is the smallest there is
    second.mlp.up_proj.weight.data[0, :32] *= 2**-16
    qat.export(qat.prepare(model, "mxfp4_weights").eval(), tmp_path)

    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    by_format = {group["format"]: group["targets"] for group in groups["config_groups"].values()}
    assert by_format.keys() == {"nvfp4-pack-quantized", "pack-quantized"}
    assert by_format["pack-quantized"] == [f"model.layers.1.mlp.{x}_proj" for x in ("gate", "up")]
    stored = load_file(tmp_path / "model.safetensors")
    q, k, v = (stored[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"] for x in "qkv")
    assert q == k == v

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded(**batch)
    for weight in qat.quantized_weights(model):
        assert torch.equal(loaded.get_submodule(weight.name).weight, weight.pack().unpack())
    native = written(tmp_path, "llama", "mxfp4_weights", runtime="transformers")
    assert native["format"] == "mxfp4-pack-quantized"


def test_a_cast_head_is_a_target_and_float_experts_and_routers_are_ignored(tmp_path):
    config = written(tmp_path, "llama", "fp8_row", {"lm_head": "fp8_row"})
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    ignored = written(tmp_path, "mixtral", "fp8_row", {"*.experts": None})["ignore"]
    assert "model.layers.0.block_sparse_moe.gate" in ignored
    assert r"re:model\.layers\.(0|1)\.block_sparse_moe\.experts(\..*)?$" in ignored


def test_gpt_oss_keeps_its_own_layout(tmp_path):
    model = qat.prepare(architectures.build("gpt_oss"), "mxfp4_weights")
    qat.export(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (4, 256, 8, 16)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    for key, trained in model.state_dict().items():
        expected = qat.fake_quant(trained, "mxfp4", dim=1) if trained.dim() == 3 else trained
        assert torch.equal(loaded.state_dict()[key], expected)


def test_a_kv_cache_has_its_scales_in_the_file(tmp_path):
    model = qat.prepare(architectures.build("llama"), kv_cache="fp8")
    with pytest.raises(ValueError, match="not calibrated"):
        qat.export(model, tmp_path)
    qat.calibrate(model, [batch := architectures.batch("llama")]).eval()
    cache = model.model.layers[1].self_attn.qat_kv_cache
    cache.k_input_amax.fill_(7), cache.v_input_amax.fill_(14)
    qat.export(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    scales = [float(stored[f"model.layers.1.self_attn.{x}_scale"]) for x in "kv"]
    assert scales == [7 / 448, 14 / 448]
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits
    with qat.disabled(model):
        in_float = model(**batch).logits
    assert (served - model(**batch).logits).norm() < 0.75 * (served - in_float).norm()


def test_the_readme_has_the_formats_and_each_runtimes_command_or_fault(tmp_path):
    folder, page = tmp_path / "out", tmp_path / "out/README.md"
    written(folder, "llama", "fp8_block", {"*.down_proj": Spec(weight=Cast.preset("mxfp8"))})
    assert "| mxfp8 | float | 2 | `model.layers.*.mlp.down_proj` |" in page.read_text()
    assert "VLLM_USE_DEEP_GEMM=0 vllm serve out --quantization-config" in page.read_text()
    assert 'LlamaForCausalLM.from_pretrained("out")' in page.read_text()

    written(folder, "qwen3_moe", "nvfp4", runtime="vllm")
    assert "Do not use it" in page.read_text().partition("### transformers")[2]
    with pytest.warns(UserWarning, match="only transformers can load"):
        written(folder, "llama_tied", "fp8_block")
    assert "vllm serve" not in page.read_text()
