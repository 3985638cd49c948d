import os
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when it is imported, so it is set before any test module loads.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# The GPU check runs where Hypothesis is not installed.
if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    from qat.model import registry

    monkeypatch.setattr(registry, "_REPLACEMENTS", dict(registry._REPLACEMENTS))


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    return request.param
