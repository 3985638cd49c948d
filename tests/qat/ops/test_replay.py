"""A step's operators, recorded once and run again with none of the layers' Python.

A CUDA graph does that with kernels, so whatever a step kept on the host would be frozen in both.
"""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from support.steps import SPECS, losses_of, training_step
from support.waits import recording_waits


@pytest.mark.parametrize("name", SPECS)
def test_a_recorded_step_replays_as_eager_steps_run(name):
    eager, ids, step = training_step(SPECS[name], "cpu")
    step()
    with recording_waits() as found:  # a capture fails on any
        step()
    assert found == []
    expected = losses_of(step, ids)

    replayed, ids, step = training_step(SPECS[name], "cpu")
    step()
    record = make_fx(step)()  # which takes the step too
    assert_close(losses_of(record, ids), expected, rtol=0, atol=0)
    assert_close(replayed.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_the_compiler_is_told_which_operators_decide_on_the_host():
    operators = {name: getattr(torch.ops.qat, name).default for name in ("fake_quant", "read_amax")}
    assert not any(torch.Tag.cudagraph_unsafe in operator.tags for operator in operators.values())
    for name in ("update_amax", "check_recompute", "grouped_matmul"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.qat, name).default.tags
