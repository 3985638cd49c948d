"""Smoothing, calibration and GPTQ on four gloo processes, which run all of `four_ranks` at once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from four_ranks import CHECKS, RANKS

from support import environment


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    # Under xdist, the workers' folders share a parent, and the first to come starts the ranks.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sharded-transforms"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            command = [sys.executable, Path(__file__).with_name("four_ranks.py"), folder]
            variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
            subprocess.run(command, env=variables, check=True, timeout=900)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("check", CHECKS)
def test_on_four_ranks(outcomes, check):
    found = [outcome.get(check, "did not finish") for outcome in outcomes]
    assert found == ["passed"] * RANKS, "\n".join(found)
