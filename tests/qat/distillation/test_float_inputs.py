"""Training with the inputs in float."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat.distillation import float_inputs
from support.models import family, mlp


def gradients(model, batch):
    torch.manual_seed(0)
    model.train()(**batch).logits.square().mean().backward()
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "resnet"])
def test_the_gradient_is_that_of_casting_the_weights_alone(name, spec):
    model, batch = family(name)
    weights_only = qat.prepare(copy.deepcopy(model), qat.Spec(weight=spec))
    with float_inputs(qat.prepare(model, spec)):
        assert_close(gradients(model, batch), gradients(weights_only, batch))


def test_a_rotation_still_holds():
    layer, x = qat.prepare(nn.Linear(64, 8), "mxfp4_rotated"), torch.randn(128, 64)
    with float_inputs(layer):
        y, (whole, zero) = layer(x), layer(torch.eye(65, 64)).split(64)
    assert_close(y, x @ (whole - zero) + zero, atol=1e-5, rtol=1e-5)
    assert 0.05 < ((whole - zero).T - layer.weight).norm() / layer.weight.norm() < 0.2


def test_eval_mode_and_later_training_cast_them_and_the_amax_follows_them():
    layer, x = qat.prepare(nn.Linear(32, 8), "nvfp4"), torch.randn(16, 32)
    expected = copy.deepcopy(layer)(x)
    with float_inputs(layer):
        assert not torch.equal(layer(x), expected)
        assert layer.input_amax == x.abs().max()
        assert torch.equal(layer.eval()(x), expected)
    assert torch.equal(layer.train()(x), expected)


@pytest.mark.parametrize("spec", ["mxfp8_pretrain", qat.Spec(input="mxfp4")])
def test_a_layer_with_cast_gradients_or_a_float_weight_is_not_affected(spec):
    layer, x = qat.prepare(nn.Linear(32, 8), spec), torch.randn(32, 32)
    expected = layer(x)
    with float_inputs(layer):
        assert torch.equal(layer(x), expected)


def test_a_copy_is_not_in_the_block():
    layer, x = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(16, 32)
    with float_inputs(layer):
        average = copy.deepcopy(layer)
    assert torch.equal(average(x), layer(x))


def test_a_pass_with_no_gradient_is_the_same_under_cached_weights():
    layer, x = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(16, 32)
    with float_inputs(layer), qat.cached_weights(layer):
        expected = layer(x)
        with torch.no_grad():  # as the first pass of reentrant checkpointing is
            assert torch.equal(layer(x), expected)


def test_diagnostics_still_see_the_cast_of_the_inputs():
    layer, x, seen = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(16, 32), []
    (quantizer,) = (each for each in layer.quantizers if each.role == "input")
    with float_inputs(layer):
        expected = layer(x)
        with quantizer.observed(lambda _, cast, __: seen.append(cast)):
            assert torch.equal(layer(x), expected)
    assert_close(seen, [qat.fake_quant(x, "mxfp4")], rtol=0, atol=0)


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match=r"call qat\.prepare"), float_inputs(mlp()):
        pass
