"""`grad_output` and the second casts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec, fake_quant, layers
from qat_kernels.functional import rotate
from support import vectors
from support.models import results


def mx(name, rounding="nearest_even"):
    return Cast(name, 32, "e8m0", rounding=rounding)


MICROXCALING = {
    "e4m3_even": Spec(*[mx("e4m3fn")] * 3),
    "int8_nearest": Spec(*[mx("int8", "nearest_away")] * 3),
    "w4_a8_g5m2_even": Spec(mx("e4m3fn"), mx("e2m1"), mx("e5m2")),
    "e2m1_forward_only": Spec(
        mx("e2m1"),
        mx("e2m1"),
        "float",
        input_for_grad_weight="float",
        weight_for_grad_input="float",
    ),
    "e3m2_bfloat16_nearest": Spec(*[mx("e3m2", "nearest_away")] * 3),
}


@pytest.mark.parametrize("name", MICROXCALING)
def test_microxcalings_linear(name):
    recorded = vectors("microxcaling_linear")
    x, weight, bias, grad = (recorded[key] for key in ("x", "weight", "bias", "grad_output"))
    tolerance = {"rtol": 1e-5, "atol": 1e-5}
    if "bfloat16" in name:  # it also rounds every operand and result to bf16
        x, weight, bias, grad = (
            fake_quant(t, Cast("bf16", rounding="nearest_away")) for t in (x, weight, bias, grad)
        )
        tolerance = {"rtol": 2**-7, "atol": 2**-8 * bias.abs().max().item()}
    layer = layers.QuantLinear(*weight.shape[::-1], spec=MICROXCALING[name])
    layer.load_state_dict({"weight": weight, "bias": bias})
    y = layer(x.requires_grad_())
    y.backward(grad)
    actual = {
        "output": y,
        "grad_input": x.grad,
        "grad_weight": layer.weight.grad,
        "grad_bias": layer.bias.grad,
    }
    assert_close(actual, {key: recorded[f"{name}/{key}"] for key in actual}, **tolerance)


def test_tokens_are_flattened_and_each_second_cast_can_differ():
    seconds = {
        "input_for_grad_weight": "mxint8",
        "weight_for_grad_input": "fp8_row",
        "grad_output_for_grad_weight": "mxfp6",
    }
    layer = layers.QuantLinear(40, 36, spec=Spec("mxfp4", "mxfp4", "mxfp8", **seconds))
    x, grad = torch.randn(3, 15, 40, requires_grad=True), torch.randn(3, 15, 36)
    layer(x).backward(grad)
    assert_close(x.grad, fake_quant(grad, "mxfp8") @ fake_quant(layer.weight, "fp8_row", 0))
    assert_close(
        layer.weight.grad,
        fake_quant(grad.flatten(0, 1), "mxfp6", 0).T @ fake_quant(x.flatten(0, 1), "mxint8", 0),
    )
    assert_close(layer.bias.grad, grad.sum((0, 1)))


def test_nvfp4_pretrain_is_the_published_recipe():
    layer = layers.QuantLinear(32, 48, bias=False, spec="nvfp4_pretrain")
    x, grad = torch.randn(64, 32, requires_grad=True), torch.randn(64, 48)
    y = layer(x)
    torch.manual_seed(1)
    y.backward(grad)
    torch.manual_seed(1)
    weight, stochastic = (
        fake_quant(layer.weight, Cast.preset("nvfp4", block=(16, 16))),
        Cast.preset("nvfp4", rounding="stochastic"),
    )
    assert_close(y, fake_quant(x, "nvfp4") @ weight.T)
    assert_close(x.grad, fake_quant(grad, stochastic) @ weight)
    assert_close(
        layer.weight.grad,
        fake_quant(rotate(grad, 16, 0), stochastic, 0).T @ fake_quant(rotate(x, 16, 0), "nvfp4", 0),
    )


def test_a_rotation_over_a_ragged_number_of_tokens_still_cancels():
    layer, x = (
        layers.QuantLinear(32, 48, spec=Spec.preset("nvfp4_pretrain", format="fp16", block=None)),
        torch.randn(21, 32),
    )
    actual = results(layer, x)
    assert_close(actual, results(qat.restore(layer), x), atol=0.03, rtol=0.01)


def by_group(t, cast, dim):
    return torch.cat([fake_quant(part, cast, dim) for part in t.chunk(2, dim)], dim)


def by_position(t, cast):
    return torch.stack(
        [fake_quant(channel.flatten(), cast).view_as(channel) for channel in t.unbind(1)], 1
    )


def test_a_convolutions_gradients_are_cast_along_what_they_sum():
    cast = Cast("e2m1", 4, "e8m0")
    layer = layers.QuantConv2d(6, 10, 3, groups=2, bias=False, spec=Spec(cast, cast, cast))
    x, grad = torch.randn(2, 6, 5, 5, requires_grad=True), torch.randn(2, 10, 3, 3)
    layer(x).backward(grad)
    summed = by_group(layer.weight, cast, 0), by_group(grad, cast, 1)
    assert_close(x.grad, nn.grad.conv2d_input(x.shape, *summed, groups=2))
    summed = by_position(x, cast), layer.weight.shape, by_position(grad, cast)
    assert_close(layer.weight.grad, nn.grad.conv2d_weight(*summed, groups=2))


def test_a_transposed_convolutions_gradients_are_cast_along_what_they_sum():
    cast = Cast("e2m1", 4, "e8m0")
    layer = layers.QuantConvTranspose2d(6, 10, 3, 2, groups=2, spec=Spec(cast, cast, cast))
    x, grad = torch.randn(2, 6, 3, 3, requires_grad=True), torch.randn(2, 10, 7, 7)
    layer(x).backward(grad)
    summed = by_group(grad, cast, 1), fake_quant(layer.weight, cast, 1)
    assert_close(x.grad, nn.functional.conv2d(*summed, stride=2, groups=2))
    summed = by_position(grad, cast), layer.weight.shape, by_position(x, cast)
    assert_close(layer.weight.grad, nn.grad.conv2d_weight(*summed, stride=2, groups=2))


def test_a_bilinear_layers_gradients_are_cast_along_what_they_sum():
    cast = Cast("e2m1", 4, "e8m0")
    layer = layers.QuantBilinear(6, 5, 7, spec=Spec(cast, cast, cast))
    x1, x2, grad = (
        torch.randn(9, 6, requires_grad=True),
        torch.randn(9, 5, requires_grad=True),
        torch.randn(9, 7),
    )
    layer(x1, x2).backward(grad)
    summed = fake_quant(grad, cast), fake_quant(layer.weight, cast, 0)
    assert_close(x1.grad, torch.einsum("bo,oij,bj->bi", *summed, fake_quant(x2, cast)))
    assert_close(x2.grad, torch.einsum("bo,oij,bi->bj", *summed, fake_quant(x1, cast)))
    assert_close(
        layer.weight.grad,
        torch.einsum("bo,bi,bj->oij", *(fake_quant(t, cast, 0) for t in (grad, x1, x2))),
    )
