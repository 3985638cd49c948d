"""Two gloo processes on loopback. They are slow to start, so one pair runs all of `ranks`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from ranks import CHECKS

from support import environment


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    # Under xdist, the workers' folders share a parent, and the first to come runs the pair.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two-ranks"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            run_both(folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def run_both(folder):
    command = [sys.executable, Path(__file__).with_name("ranks.py")]
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    processes = [subprocess.Popen([*command, str(rank), folder], env=variables) for rank in (0, 1)]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(outcomes, check):
    found = [outcome.get(check, "did not finish") for outcome in outcomes]
    assert found == ["passed", "passed"], "\n".join(found)
