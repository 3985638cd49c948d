"""Forward-mode differentiation gives the right tangent or raises, and never gives zeros."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat_kernels.functional import rotate

CLIPPED = Cast("e2m1", gradient="clipped")


def with_func(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))


def with_duals(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def with_duals_that_need_a_gradient(function, x, tangent):
    return with_duals(function, x.clone().requires_grad_(), tangent)


def compiled(function, x, tangent):
    torch.compiler.reset()
    return torch.compile(with_func, backend="aot_eager")(function, x, tangent)


WAYS = [with_func, with_duals, with_duals_that_need_a_gradient, compiled]


@pytest.mark.parametrize("jvp", WAYS)
@pytest.mark.parametrize("cast", ["mxfp4", "nvfp4", CLIPPED], ids=str)
def test_the_tangent_passes_straight_through_unless_clipped(jvp, cast):
    x, tangent = torch.randn(4, 32) * 5, torch.randn(4, 32)
    y, actual = jvp(lambda x: qat.fake_quant(x, cast), x, tangent)
    assert torch.equal(y, qat.fake_quant(x, cast))
    assert torch.equal(actual, tangent * (x.abs() <= 6) if cast is CLIPPED else tangent)


@pytest.mark.parametrize("jvp", WAYS)
def test_a_rotation_rotates_the_tangent(jvp):
    x, tangent = torch.randn(4, 32), torch.randn(4, 32)
    assert_close(jvp(lambda x: rotate(x, 16), x, tangent), (rotate(x, 16), rotate(tangent, 16)))


def test_jacobians_and_hessians():
    x = torch.tensor([0.7, -9.0, 2.2])
    passed = torch.tensor([1.0, 0, 1]).diag()
    assert torch.equal(torch.func.jacfwd(lambda x: qat.fake_quant(x, CLIPPED))(x), passed)
    hessian = torch.func.hessian(lambda x: qat.fake_quant(x, CLIPPED).square().sum())(x)
    assert torch.equal(hessian, 2 * passed)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: qat.fake_quant(x, CLIPPED),
        lambda x: rotate(x, 16),
        lambda x: qat.contract("mk,nk->mn", x, torch.eye(32), spec=CLIPPED.replace(hadamard=16)),
        lambda x: qat.contract("mk,nk->mn", x, torch.eye(32), spec=Spec(grad_output="mxfp8")),
        lambda x: qat.wire.MX4()(x, backward=qat.wire.BF16()),
    ],
)
def test_a_gradient_that_has_a_tangent_keeps_it(function):
    x, (grad, tangent) = (torch.randn(4, 32) * 5).requires_grad_(), torch.randn(2, 4, 32)
    y = function(x)
    tangent = qat.fake_quant(tangent, "mxfp8")  # which the cast of a gradient leaves as it is

    def backward(grad):
        return torch.autograd.grad(y, x, grad, retain_graph=True)[0]

    assert_close(with_duals(backward, grad, tangent)[1], backward(tangent))


@pytest.mark.parametrize("jvp", WAYS[:3])
def test_what_has_no_forward_rule_raises(jvp):
    linear, table = qat.prepare(nn.Linear(32, 8), "mxfp4"), qat.layers.QuantEmbedding(4, 32)
    table.spec = "mxfp4"
    for function in (
        linear,
        qat.wire.MX4(),
        lambda x: qat.contract("mk,nk->mn", x, x, spec="mxfp4"),
        lambda x: torch.func.functional_call(table, {"weight": x}, torch.arange(3)),
    ):
        with pytest.raises(RuntimeError, match=r"jvp|setup_context"):
            jvp(function, torch.randn(4, 32), torch.randn(4, 32))


def test_compiled_layers_and_codecs_pass_the_tangent_straight_through():
    x, tangent = torch.randn(4, 32), torch.randn(4, 32)
    table = qat.layers.QuantEmbedding(4, 32, spec="mxfp4")
    linear = qat.prepare(nn.Linear(32, 8), "mxfp4").requires_grad_(False)
    for function, expected in (
        (linear, tangent @ qat.fake_quant(linear.weight, "mxfp4").T),
        (qat.wire.MX4(), tangent),
        (lambda x: torch.func.functional_call(table, {"weight": x}, torch.arange(3)), tangent[:3]),
    ):
        assert_close(compiled(function, x, tangent)[1], expected)
    with pytest.raises(RuntimeError, match=r"jvp|setup_context"):
        compiled(linear.requires_grad_(), x, tangent)
