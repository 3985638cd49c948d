"""Working through one study with several processes."""

import multiprocessing
import os
from contextlib import suppress

import torch

from qat_recipes.ablation.grid import Study
from qat_recipes.ablation.runner import ablate
from qat_recipes.run.loading import start_method
from qat_recipes.run.trainer import quieten


def run_in_processes(study: Study, out: str, workers: int) -> None:
    """Return when all have stopped. The caller's own pass reports, and redoes what they lost."""
    study.baselines(study.variants())
    count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    threads, method = max(1, torch.get_num_threads() // workers), start_method()
    context = multiprocessing.get_context("spawn")
    # Not daemons, which could start no workers to load their data.
    processes = [
        context.Process(target=_work, args=(study, out, gpus[i % len(gpus)], threads, method))
        for i in range(workers)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    finally:
        for process in processes:
            if process.is_alive():
                process.terminate()


def _work(study: Study, out: str, gpu: str, threads: int, method: str) -> None:
    multiprocessing.set_start_method(method, force=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(threads)
    quieten()
    # The caller meets the same bad input, and reports it once.
    with suppress(ValueError, TypeError, OSError, KeyboardInterrupt):
        ablate(study, out)
