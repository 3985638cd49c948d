"""Quantized checkpoints, ours and other tools', as plain models."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat.exporting import decoding, dequantize
from qat.ops.compact import contents_of
from qat.ops.contents import Codes
from qat_kernels import Packed
from support.architectures import batch, build, model_class, save
from support.models import llama, tokens

UP = "model.layers.0.mlp.up_proj"
MIXED = {"*.down_proj": "mxfp8", "*.o_proj": "int4_weights", "*.1.self_attn": "fp8_row"}


def specs(model):
    return {name: layer.spec for name, layer in qat.quantized_layers(model).items()}


def compacted(model, tensors):
    return qat.compact(model, tensors=tensors)


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("name", "spec", "more"),
    [
        ("llama_tied", "fp8", {"kv_cache": "fp8"}),
        ("qwen3", "nvfp4", {"rules": MIXED}),
        ("mixtral", "nvfp4", {}),
        ("llama4", "fp8", {}),
        ("gpt_oss", "mxfp4_weights", {}),
        ("qwen3_5_moe", "mxfp8", {}),
    ],
)
def test_an_export_comes_back_as_the_model_that_was_trained(name, spec, more, tmp_path):
    save(build(name), tmp_path / "source")
    trained = model_class(name).from_pretrained(tmp_path / "source", dtype=torch.float32)
    qat.calibrate(qat.prepare(trained, spec, **more), [inputs := batch(name)])
    folder = qat.export(trained, tmp_path / "out", runtime="vllm")
    edit(folder / "qat.json", lambda manifest: manifest.pop("specs"))  # as in another tool's

    model = dequantize(folder)
    assert not hasattr(model.config, "quantization_config")
    assert all(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())
    qat.prepare(model)
    for ours, theirs in zip(*map(qat.quantized_weights, (trained, model)), strict=True):
        assert_close(theirs.matrix, ours.pack().unpack(), rtol=3e-7, atol=0)
        assert_close(theirs.pack().unpack(), theirs.matrix, rtol=3e-7, atol=0)
    served = qat.prepare(dequantize(folder, frozen=True))
    assert_close(served(**inputs).logits, trained(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert specs(qat.prepare(dequantize(folder, weights=False))) == specs(model)
    assert specs(model).keys() == specs(trained).keys()
    stored = qat.prepare(dequantize(folder, frozen=True, store=compacted))
    assert torch.equal(stored(**inputs).logits, served(**inputs).logits)


@pytest.mark.parametrize("format", ["compressed-tensors", "packed"])
def test_an_opened_checkpoint_decodes_only_what_is_asked_for(format, tmp_path, monkeypatch):
    trained = qat.prepare(build("mixtral", tie_word_embeddings=True).float(), "fp8_weights")
    folder = qat.export(trained, tmp_path, format)
    whole, decoded = dequantize(folder, hf.MixtralForCausalLM), []
    for owner, name in ((decoding, "_values"), (Packed, "unpack")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, f=original: decoded.append(x) or f(*x))
    model, tensors = qat.exporting.open_quantized(folder, hf.MixtralForCausalLM)
    assert all(x.is_meta for x in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not decoded
    key = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(tensors[key], whole.get_parameter(key))
    assert len(decoded) == 1
    for key, x in reversed(list(whole.named_parameters())):
        assert torch.equal(tensors[key], x)
    assert specs(qat.prepare(model)) == specs(qat.prepare(whole))


def test_the_manifest_says_what_the_config_cannot(tmp_path):
    spec = qat.exporting.spec_for_runtime("mxfp4", "vllm")
    with_gradients = Spec.preset("fp8").replace(grad_output=Cast("e5m2", "tensor", amax="delayed"))
    trained = qat.prepare(llama(), spec, {"*.mlp": "mxfp4_weights", "*.o_proj": with_gradients})
    qat.calibrate(trained, [tokens()])
    folder = qat.export(trained, tmp_path / "out", runtime="vllm")
    assert specs(qat.prepare(dequantize(folder))) == specs(trained)


def test_a_packed_export_comes_back_too(tmp_path):
    trained, inputs = qat.prepare(llama().eval(), "nvfp4", {"lm_head": "mxfp8"}), tokens()
    folder = qat.export(qat.calibrate(trained, [inputs]), tmp_path / "out", "packed")
    served = qat.prepare(dequantize(folder, hf.AutoModelForCausalLM, frozen=True))
    assert torch.equal(served(**inputs).logits, trained(**inputs).logits)
    stored = qat.prepare(dequantize(folder, hf.LlamaForCausalLM, frozen=True, store=compacted))
    assert torch.equal(stored(**inputs).logits, trained(**inputs).logits)
    assert isinstance(contents_of(stored.lm_head.weight), Codes)
    qat.prepare(model := dequantize(folder, hf.LlamaForCausalLM))
    assert len(list(qat.quantized_weights(model))) == len(specs(trained))


def compressed_by_the_library(folder, weights, inputs=None):
    """A checkpoint that compressed-tensors wrote itself, and the weight that it says `UP` has."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = quantization.QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model := llama(), config)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        arguments = layer.quantization_scheme.weights
        runs = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
        layer.weight_scale.data, zeros = calculate_qparams(runs.amin(2), runs.amax(2), arguments)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
        if layer is model.get_submodule(UP):
            expected = quantization.fake_quantize(
                layer.weight, layer.weight_scale, zeros, arguments
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected.detach()


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}


@pytest.mark.parametrize(
    ("weights", "inputs", "spec"),
    [
        (INT4, None, Spec(weight=Cast("int4", 16))),
        (INT8, INT8 | {"strategy": "token", "dynamic": True}, Spec(*[Cast("int8", "row")] * 2)),
    ],
)
def test_the_librarys_own_integers_are_decoded_as_it_casts_them(weights, inputs, spec, tmp_path):
    expected = compressed_by_the_library(tmp_path, weights, inputs)
    model = qat.prepare(dequantize(tmp_path))
    assert torch.equal(model.get_submodule(UP).weight, expected)
    assert set(specs(model).values()) == {spec}


def test_zero_points_are_decoded_and_need_a_spec(tmp_path):
    expected = compressed_by_the_library(tmp_path, INT4 | {"symmetric": False})
    with pytest.warns(UserWarning, match="zero points"):
        model = dequantize(tmp_path)
    assert torch.equal(model.get_submodule(UP).weight, expected)
    with pytest.raises(ValueError, match="needs a spec"):
        qat.prepare(model)


def test_reordered_groups_are_decoded_and_need_a_spec(tmp_path):
    expected = compressed_by_the_library(tmp_path, INT4)
    tensors = load_file(path := tmp_path / "model.safetensors")
    # The same weight with its columns shuffled, each still under the scale of its own group.
    order = torch.randperm(expected.shape[1], generator=torch.Generator().manual_seed(0))
    shifts = 4 * torch.arange(8)
    codes = ((tensors[f"{UP}.weight_packed"][..., None] >> shifts) & 15).flatten(1)[:, order]
    tensors[f"{UP}.weight_packed"] = (codes.unflatten(1, (-1, 8)) << shifts).sum(2).int()
    save_file(tensors | {f"{UP}.weight_g_idx": (order // 16).int()}, path)
    with pytest.warns(UserWarning, match="reordered"):
        model = dequantize(tmp_path)
    assert torch.equal(model.get_submodule(UP).weight, expected[:, order])


@pytest.fixture
def in_fp8_blocks(tmp_path):
    """DeepSeek's layout, with a last block that is cut short, and a quantized draft head."""
    llama(intermediate_size=192).save_pretrained(tmp_path / "source")
    tensors = load_file(path := tmp_path / "source/model.safetensors")
    codes, scales = torch.randn(192, 32).to(torch.float8_e4m3fn), torch.tensor([[0.3], [0.7]])
    for name in (UP, UP.replace("up", "gate"), "mtp.fc"):
        tensors |= {f"{name}.weight": codes.clone(), f"{name}.weight_scale_inv": scales.clone()}
    save_file(tensors, path)
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit(path.with_name("config.json"), lambda values: values.update(quantization_config=config))
    return path.parent, torch.cat([codes[:128].float() * 0.3, codes[128:].float() * 0.7])


def test_fp8_blocks_are_decoded_and_a_new_export_inherits_no_codes(in_fp8_blocks, tmp_path):
    folder, expected = in_fp8_blocks
    model = qat.prepare(dequantize(folder))
    assert torch.equal(model.get_submodule(UP).weight, expected)
    assert specs(model) == dict.fromkeys([UP.replace("up", "gate"), UP], Spec.preset("fp8_block"))
    written = load_file(
        qat.export(qat.prepare(model, "mxfp8"), tmp_path / "out") / "model.safetensors"
    )
    assert torch.equal(written["mtp.fc.weight"], expected)
    assert not [key for key in written if key.endswith("_inv")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"weight_block_size": [64, 64]}, r"scales are \(2, 1\); its config needs \(3, 1\)"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(in_fp8_blocks, change, message):
    edit(in_fp8_blocks[0] / "config.json", lambda x: x["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        dequantize(in_fp8_blocks[0])


def test_a_float_checkpoint_and_one_that_is_still_compressed_are_errors(tmp_path):
    llama().save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match="not quantized"):
        dequantize(tmp_path / "float")
    folder = qat.export(qat.prepare(llama(), "fp8_row"), tmp_path / "out")
    with pytest.raises(ValueError, match=r"qat\.exporting\.dequantize"):
        qat.prepare(hf.AutoModelForCausalLM.from_pretrained(folder), "mxfp4")
