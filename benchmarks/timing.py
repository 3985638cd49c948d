"""Timing several functions in turn, so that a busy machine slows them all alike."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def interleaved(
    functions: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int = 1
) -> dict[str, float]:
    """The median seconds of one call of each function, after a round to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            _wait(device)
            started = time.perf_counter()
            for _ in range(calls):
                function()
            _wait(device)
            samples[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def reuse_memory() -> None:
    """Have glibc keep what is freed. A copy into fresh memory is mostly page faults."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
