"""The matrix's checks, on exports that are broken on purpose."""

import json

import pytest
from safetensors.torch import load_file, save_file

import qat
from runtimes.cells import RUNTIMES, Subject
from runtimes.comparison import Trained

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer to export")

MLP, ATTENTION = "model.layers.1.mlp", "model.layers.1.self_attn"


def scaled(key, gain):
    return lambda tensors, config: tensors[key].mul_(gain)


def swap_gate_and_up(tensors, config):
    gate, up = f"{MLP}.gate_proj.weight", f"{MLP}.up_proj.weight"
    tensors[gate], tensors[up] = tensors[up], tensors[gate]


def cast_no_inputs(tensors, config):
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None


# Each with the format that it breaks, and a fault that must be found.
BREAKAGES = {
    "a weight's scale": ("fp8", scaled(f"{MLP}.down_proj.weight_scale", 1.02), "weights"),
    "an input's scale": ("fp8", scaled(f"{MLP}.down_proj.input_scale", 1.02), "inputs"),
    "a cache's scale": ("kv_cache", scaled(f"{ATTENTION}.k_scale", 1.02), "cache"),
    "a norm": ("fp8", scaled("model.norm.weight", 1.02), "weights"),
    "a lost scale": ("fp8", lambda x, _: x.pop(f"{MLP}.down_proj.weight_scale"), "unloaded"),
    "swapped siblings": ("fp8", swap_gate_and_up, "weights"),
    "no input cast": ("fp8_row", cast_no_inputs, "inputs"),
    "the config": ("fp8_weights", lambda _, config: config.update(rms_norm_eps=0.01), "logits"),
}


@pytest.fixture(scope="module")
def subject(tmp_path_factory, vllm_if_installed):
    return Subject("llama", tmp_path_factory.mktemp("broken"), vllm_if_installed)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_export_is_caught(breakage, runtime, subject):
    if runtime == "vllm" and subject.vllm is None:
        pytest.skip("QAT_VLLM is not set")
    format, damage, expected = BREAKAGES[breakage]
    model = subject.train(subject.setup(format))
    trained, folder = Trained(model, subject.batch), qat.export(model, subject.folder / "export")
    assert not subject.faults(runtime, folder, trained)

    weights, config_file = folder / "model.safetensors", folder / "config.json"
    tensors = {key: values.clone() for key, values in load_file(weights).items()}
    config = json.loads(config_file.read_text())
    damage(tensors, config)
    save_file(tensors, weights, {"format": "pt"})
    config_file.write_text(json.dumps(config))
    assert expected in {fault.what for fault in subject.faults(runtime, folder, trained)}
