"""Random numbers that follow from a position in training, whatever was drawn before."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch


@contextmanager
def seeded(device: torch.device, *position: int) -> Iterator[None]:
    """Seed torch's generators within the block, and put them back afterwards.

    Args:
        device: The device whose generator is seeded, beside the CPU's.
        *position: Non-negative numbers that the seed follows from, such as a run's seed and a step.
    """
    seed = int(np.random.SeedSequence(position).generate_state(1, np.uint64)[0])
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        if devices:
            backend = torch.get_device_module(device)
            # manual_seed acts on the current device. MPS has only one, and no way to choose it.
            with backend.device(device) if hasattr(backend, "device") else nullcontext():
                backend.manual_seed(seed)
        yield
