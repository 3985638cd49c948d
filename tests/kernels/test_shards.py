"""A shard draws the random numbers of its place in the whole tensor, on each back end."""

import pytest
import torch

from qat import Cast
from qat_kernels.functional import BACKENDS, CastState, ShardState, cast_shard, quantize
from qat_kernels.shards import Shard, Split
from support import assert_same_bits, device_of

RANDOM = {"scale": "e8m0", "scale_rounding": "stochastic", "rounding": "stochastic"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("cast", "shape", "dim", "split_dims"),
    [
        (Cast("e2m1", 16, **RANDOM), (10, 88), 1, (0,)),
        (Cast("e2m1", 16, **RANDOM), (96, 10), 0, (0, 1)),
        (Cast("e2m1", (4, 16), **RANDOM), (24, 96), 1, (0, 1)),
        (Cast("e2m1", 16, hadamard=16, **RANDOM), (96, 24), 0, (0, 1)),
        # Shards that start within a Philox call, and rows that do not follow one another.
        (Cast("e2m1", 4, **RANDOM), (2, 6, 36), 2, (1, 2)),
        (Cast("e2m1", rounding="stochastic"), (2, 6, 9, 5), 2, (1, 2)),
    ],
    ids=str,
)
def test_shards_join_into_the_cast_of_the_whole(backend, cast, shape, dim, split_dims):
    x, seed = torch.randn(shape) * 3, torch.tensor(2**40 + 7)
    expected = quantize(x, cast, dim, "reference", seed=seed)
    state = ShardState(*CastState(seed.to(device_of(backend))))
    state.block_amax = None
    for split_dim in split_dims:
        parts = []
        for rank, part in enumerate(x.to(device_of(backend)).chunk(3, split_dim)):
            split = Split(split_dim, shape[split_dim], 3, rank)
            assert split.why_inexact(cast, shape, dim) is None
            parts.append(cast_shard(part.contiguous(), cast, dim, state, backend, Shard((split,))))
        assert_same_bits(torch.cat(parts, split_dim), expected, f"split along {split_dim}")
