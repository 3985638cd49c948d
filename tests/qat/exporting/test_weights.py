"""`qat.quantized_weights` gives what each layer computes with."""

import peft
import pytest
import torch
from torch import nn

import qat
from qat import Spec
from qat_kernels.functional import rotate
from support.models import family


@pytest.mark.parametrize("cast", ["mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["q_proj", "up_proj"]), ("gpt2", ["c_fc"])]
)
def test_under_lora_it_is_the_merged_weight(name, targets, cast):
    options = {"target_modules": targets, "fan_in_fan_out": name == "gpt2"}
    model = peft.get_peft_model(
        family(name)[0], peft.LoraConfig(init_lora_weights=False, **options)
    )
    weights = list(qat.quantized_weights(qat.prepare(model, Spec(weight=cast))))
    assert [weight.name for weight in weights] == list(qat.quantized_layers(model))
    codes = [weight.pack() for weight in weights]
    for weight, packed in zip(weights, codes, strict=True):
        outermost = model.get_submodule(weight.name.removesuffix(".base_layer"))
        assert torch.equal(outermost(torch.eye(packed.shape[1])).T, packed.unpack())

    merged = qat.quantized_weights(model.merge_and_unload())
    for before, packed, after in zip(weights, codes, merged, strict=True):
        assert torch.equal(before.matrix, after.matrix)
        assert torch.equal(packed.to_bytes(), after.pack().to_bytes())


def test_each_expert_is_a_weight_of_its_own():
    experts = qat.prepare(family("gpt_oss")[0].model.layers[0].mlp.experts, "nvfp4")
    weights = list(qat.quantized_weights(experts))
    assert [(w.part.product, w.part.expert) for w in weights[3:5]] == [("up", 3), ("down", 0)]
    assert torch.equal(weights[5].pack().unpack(), qat.fake_quant(experts.down_proj[1].T, "nvfp4"))


def test_a_rotated_weight_has_the_codes_of_its_rotation():
    layer = qat.prepare(nn.Linear(64, 8), Spec.preset("mxfp4", hadamard=16))
    (weight,) = qat.quantized_weights(layer)
    assert torch.equal(weight.pack().unpack(), qat.fake_quant(rotate(layer.weight, 16), "mxfp4"))


def test_a_transposed_convolution_is_packed_along_what_it_sums(tmp_path):
    def build():
        return torch.nn.ConvTranspose2d(80, 6, 3, 2, groups=2)

    layer, x = qat.prepare(build(), "mxfp4"), torch.randn(2, 80, 3, 3)
    (weight,) = qat.quantized_weights(layer)
    assert weight.pack().shape == (6 * 9, 40)
    assert torch.equal(qat.load(build(), qat.export(layer, tmp_path, "packed"))(x), layer(x))
