"""Smoothing, calibration and GPTQ on four gloo processes, which run all of `four_ranks` at once."""

import four_ranks
import pytest

from support.gloo import assert_passes


@pytest.mark.parametrize("check", four_ranks.CHECKS)
def test_on_four_ranks(check, tmp_path_factory):
    assert_passes(four_ranks, check, tmp_path_factory)
