"""Two gloo processes on loopback. They are slow to start, so one pair runs all of `ranks`."""

import json
import subprocess
import sys
from pathlib import Path

from ranks import CHECKS

from support import environment


def test_on_two_ranks(tmp_path):
    command, variables = (
        [sys.executable, Path(__file__).with_name("ranks.py")],
        environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1),
    )
    processes = [
        subprocess.Popen([*command, str(rank), tmp_path], env=variables) for rank in range(2)
    ]
    try:
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outcomes = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    failures = [
        f"{name}: {outcome}"
        for found in outcomes
        for name, outcome in found.items()
        if outcome != "passed"
    ]
    assert not failures, "\n".join(failures)
    assert [list(found) for found in outcomes] == [list(CHECKS)] * 2
    assert codes == [0, 0]
