"""The "mse" rule: of two scales, each block takes the one with the lower squared error."""

import triton
import triton.language as tl

from qat_kernels.triton.numbers import FRACTION, INF, float_of
from qat_kernels.triton.rounding import directed_threshold, round_scaled
from qat_kernels.triton.scales import boosted, choose_scales


@triton.jit
def second_scale_gain(
    x: tl.tensor, amax: tl.tensor, tensor_amax: tl.tensor, unit: float, PLAN: tl.constexpr
) -> tl.tensor:
    """How much lower each block's squared error is under the second scale than the first."""
    before = _error(x, amax, tensor_amax, PLAN.threshold_bits, PLAN.target, PLAN)
    after = _error(x, amax, tensor_amax, 0, PLAN.second_target, PLAN)
    gain = (before - after) * (before + after)
    gain = tl.where(gain < 16.0, tl.maximum(gain, -16.0), 16.0)
    return tl.sum(tl.sum((gain * unit).to(tl.int64), 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _error(
    x: tl.tensor,
    amax: tl.tensor,
    tensor_amax: tl.tensor,
    BUMP_FROM: tl.constexpr,
    TARGET: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The error of each element, in units that put its block's amax in [2, 4)."""
    encode, decode, _ = choose_scales(amax, tensor_amax, BUMP_FROM, TARGET, PLAN)
    scaled, threshold = boosted(x, tensor_amax, PLAN) * encode, directed_threshold(x, PLAN)
    TRIAL: tl.constexpr = PLAN.trial
    y = round_scaled(scaled, decode, threshold, True, TRIAL)
    return (x - y) * float_of(INF.value - tl.maximum(amax & INF, FRACTION + 1))
