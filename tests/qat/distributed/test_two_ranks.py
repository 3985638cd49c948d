"""Two gloo processes on loopback. They are slow to start, so one pair runs all of `ranks`."""

import pytest
import ranks

from support.gloo import assert_passes


@pytest.mark.parametrize("check", ranks.CHECKS)
def test_on_two_ranks(check, tmp_path_factory):
    assert_passes(ranks, check, tmp_path_factory)
