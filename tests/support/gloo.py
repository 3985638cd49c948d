"""Checks that run on several gloo ranks over loopback.

A script defines functions `check_*(rank, folder)`, and gives them to `run_checks`. It is started
once for all of its tests, and forks the ranks, since importing takes longer than most checks do.
"""

import json
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from filelock import FileLock
from torch import distributed as dist

from support import run_python

PASSED, UNFINISHED = "passed", "did not finish"


def checks_in(namespace):
    """A script's checks, by name."""
    found = {name: x for name, x in namespace.items() if name.startswith("check_")}
    return {name.removeprefix("check_"): check for name, check in found.items()}


def assert_passes(script, check, tmp_path_factory):
    """On every rank. The first call runs all of the module `script`."""
    base = tmp_path_factory.getbasetemp()
    # Under xdist, the workers' folders share a parent, and the first to come runs the script.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / script.__name__
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            run_python(script.__file__, folder, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    found = json.loads((folder / f"{check}.json").read_text())
    assert set(found) == {PASSED}, "\n".join(found)


def run_checks(checks, size):
    """Run them in order on `size` ranks. The script's arguments are a folder and any names."""
    folder, wanted = Path(sys.argv[1]), sys.argv[2:]
    left = {name: check for name, check in checks.items() if name in wanted or not wanted}
    while left:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(left, x, size, folder), daemon=True) for x in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(900)
            process.kill()  # one that hangs has left its check unfinished
        for name in list(left):
            files = [folder / f"{name}-{rank}.txt" for rank in range(size)]
            found = [file.read_text() if file.exists() else UNFINISHED for file in files]
            (folder / f"{name}.json").write_text(json.dumps(found))
            del left[name]
            if set(found) != {PASSED}:  # it left the ranks out of step, so the rest get new ones
                break


def _rank(checks, rank, size, folder):
    store = f"file://{folder}/{next(iter(checks))}.store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    for name, check in checks.items():
        torch.manual_seed(0)
        outcome = folder / f"{name}-{rank}.txt"
        try:
            check(rank, folder)
            dist.barrier()
        except BaseException:
            outcome.write_text(traceback.format_exc())
            return
        outcome.write_text(PASSED)
    dist.destroy_process_group()
