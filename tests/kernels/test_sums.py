"""The ordered sum of rows, and stacks whose memory ends early, as the DDP hook uses them."""

import pytest
import torch

import qat
from qat_kernels.lowering.layout import Layout
from qat_kernels.ops import packing
from qat_kernels.ops.library import backend_module
from qat_kernels.ops.sums import run_sum_rows, sum_rows
from support import DTYPES, assert_same_bits, device_of


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "divisor"), [(1, 1), (3, 3), (8, 8), (5, 1)])
def test_rows_are_added_in_order_in_fp32_and_rounded_once(backend, rows, divisor, dtype):
    for special in (1e-40, -0.0, torch.finfo(dtype).max, -torch.nan):
        x = torch.randn(rows, 4200).to(dtype)
        x[:, -1] = special
        total = x[0].float()
        for row in x[1:]:
            total = total + row
        expected, amax = (total / divisor).to(dtype), torch.zeros(1, device=device_of(backend))
        assert_same_bits(run_sum_rows(x.to(amax.device), divisor, backend, amax), expected)
        assert_same_bits(amax[0], expected.abs().max().float())


def test_the_sum_is_an_operator():
    torch.library.opcheck(sum_rows, (torch.randn(3, 50), 3, "cpu"))


@pytest.mark.parametrize("numel", [3, 1001, 4 * 17000 - 1])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8"])
def test_a_stack_that_ends_early_is_read_as_zeros_and_not_overrun(fused, name, numel):
    cast, shape = qat.Cast.preset(name), (4, 1, -(-numel // 4))
    memory = torch.randn(numel + 8, device=device_of(fused))
    memory[numel:] = 1e9
    x, missing = memory[:numel], -numel % 4
    padded = torch.nn.functional.pad(x, (0, missing)).view(shape)
    amax = backend_module(fused).slice_amax(x, Layout.flat(shape[2]).stack(4, missing))
    assert_same_bits(amax, padded.abs().amax((1, 2)))

    data = packing.pack_slices(x, shape, cast, None, None, None, fused)
    assert torch.equal(data, packing.pack_stack(padded, cast.key, None, None, None, "reference"))
    packing.unpack_slices(data, x, shape, cast, fused)
    expected = torch.cat([qat.fake_quant(row[0], cast, 0, "reference") for row in padded])
    assert_same_bits(x, expected[:numel])
    assert (memory[numel:] == 1e9).all()
