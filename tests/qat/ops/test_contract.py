"""`qat.contract`, `compute_dtype`, and the error bound."""

import pytest
import torch
from torch.testing import assert_close

import qat
from qat import Spec, fake_quant
from qat.testing import assert_contraction_close, contraction_error_bound

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
EQUATIONS = [
    ("mk,nk->mn", (5, 7), (3, 7)),
    ("abkl,cdlk->cadb", (2, 3, 4, 5), (3, 2, 5, 4)),
    ("mbk,knb->nbm", (5, 2, 7), (7, 3, 2)),
    ("ij,jk", (4, 5), (5, 6)),
    ("...ij,...jk->...ik", (2, 1, 4, 5), (3, 5, 6)),
    ("i,i->", (9,), (9,)),
    ("i,j->ji", (3,), (4,)),
    ("ij,jk->k", (4, 5), (5, 6)),
    ("iji,j->i", (3, 4, 3), (4,)),
    ("mk,nk->mn", (0, 7), (3, 7)),
    ("mk,nk->mn", (2, 0), (3, 0)),
]


@pytest.mark.parametrize(("equation", "a_shape", "b_shape"), EQUATIONS)
def test_without_casts_it_is_einsum(equation, a_shape, b_shape):
    a, b = (
        torch.randn(shape[::-1], dtype=F64).permute(*range(len(shape))[::-1]).requires_grad_()
        for shape in (a_shape, b_shape)
    )
    d = torch.randn_like(torch.einsum(equation, a, b)).requires_grad_()
    actual, expected = (
        qat.contract(equation, a, b, d, alpha=0.5, beta=-2),
        0.5 * torch.einsum(equation, a, b) - 2 * d,
    )
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), (a, b, d)) for y in (actual, expected)))
    assert_close(qat.contract(equation, a, b), torch.einsum(equation, a, b))


def test_summed_modes_are_flattened_in_as_order():
    a, b = torch.randn(6, 3, 10, requires_grad=True), torch.randn(10, 4, 6, requires_grad=True)
    actual = qat.contract("kml,lnk->mn", a, b, spec=Spec("mxfp4", "mxfp6"))
    expected = (
        fake_quant(a.permute(1, 0, 2).flatten(1), "mxfp4")
        @ fake_quant(b.permute(1, 2, 0).flatten(1), "mxfp6").T
    )
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), (a, b)) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("data", "compute"),
    [(F32, F32), (F32, F16), (F32, BF16), (F64, F64), (F64, F32), (F16, F32), (BF16, F32)],
    ids=str,
)
def test_composable_kernels_seven_combinations(data, compute):
    a, b, d = (
        torch.randn(shape, dtype=F64).to(data)
        for shape in ((4, 5, 8, 6), (3, 2, 8, 6), (4, 5, 3, 2))
    )
    equation, scales = "abkl,cdkl->abcd", {"alpha": 1.1, "beta": -0.3}
    y = qat.contract(equation, a, b, d, **scales, spec=Spec(compute_dtype=compute))
    assert y.dtype == data
    assert_contraction_close(y, equation, a, b, d, **scales, compute_dtype=compute)
    # Against operands that are already converted, only the sums and one rounding remain.
    converted = [x.to(compute).to(data) for x in (a, b)]
    assert_contraction_close(
        y, equation, *converted, d, **scales, compute_dtype=torch.promote_types(compute, F32)
    )
    if torch.finfo(compute).bits < torch.finfo(data).bits:
        with pytest.raises(AssertionError, match="outside the error bound"):
            assert_contraction_close(y, equation, a, b, d, **scales)


def test_the_result_is_rounded_once():
    a, b, d = (torch.tensor(values, dtype=BF16) for values in ([256, 1], [1, 1], -256))
    assert qat.contract("k,k->", a, b, d).item() == 1


def test_the_bound_scales_with_the_data_and_catches_nan():
    a, b = torch.randn(4, 50), torch.randn(3, 50)
    small, large = (
        contraction_error_bound("mk,nk->mn", a * s, b, compute_dtype=BF16) for s in (1, 1024)
    )
    assert_close(large, small * 1024)
    with pytest.raises(AssertionError):
        assert_contraction_close(torch.full((4, 3), torch.nan), "mk,nk->mn", a, b)


def test_the_module_learns_b():
    layer = qat.layers.QuantContraction("bik,kjl->bijl", (40, 3, 2), alpha=2, beta=3, spec="mxfp4")
    a, d = torch.randn(2, 5, 40), torch.randn(3, 2)
    assert torch.equal(
        layer(a, d), qat.contract(layer.equation, a, layer.weight, d, alpha=2, beta=3, spec="mxfp4")
    )
    assert 0 < layer.weight.abs().max() <= 40**-0.5
    assert_close(qat.restore(layer)(a), 2 * torch.einsum(layer.equation, a, layer.weight))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("mk->m", "two operands"),
        ("mkj,nk->mn", "does not fit"),
        ("mk,nk->mz", "'z' must be in an operand"),
        ("mk,kn->mn", "7 long in a and 3"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(ValueError, match=message):
        qat.contract(equation, torch.ones(5, 7), torch.ones(3, 7))


def test_d_must_fit_the_result():
    with pytest.raises(ValueError, match="d must broadcast"):
        qat.contract("mk,nk->mn", torch.ones(1, 7), torch.ones(3, 7), torch.ones(4, 3))


@pytest.mark.parametrize("alpha", [1, 2])
def test_the_result_has_as_dtype_under_autocast_too(alpha):
    with torch.autocast("cpu"):
        assert (
            qat.contract("mk,nk->mn", torch.ones(2, 3), torch.ones(4, 3), alpha=alpha).dtype == F32
        )
