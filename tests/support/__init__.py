"""Helpers that several test files share."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import qat

ROOT = Path(__file__).parents[2]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def cast_on(backend, x, cast, dim=-1, **options):
    return qat.fake_quant(x.to(device_of(backend)), cast, dim, backend, **options).cpu()


def assert_same_bits(actual, expected, note=""):
    """The sign of zero counts; the payload of NaN does not."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), (
        f"{note}: {int(wrong.sum())} differ, {actual[wrong][:4]} for {expected[wrong][:4]}"
    )


def assert_same_values(actual, expected, note=""):
    assert_same_bits(actual + 0.0, expected + 0.0, note)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def data_file(name):
    folder = os.environ.get("QAT_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"{name} is not under QAT_TEST_DATA")
    return Path(folder) / name


def vectors(name):
    """Outputs recorded from another library, less the cases that record its faults."""
    load_file = pytest.importorskip("safetensors.torch").load_file
    tensors = load_file(data_file(f"vectors/{name}.safetensors"))
    return {key: value for key, value in tensors.items() if "quirk" not in key}


def environment(**changes):
    """For a child process that imports this checkout. None removes a variable."""
    paths = os.pathsep.join(str(ROOT / name) for name in ("", "kernels", "recipes", "tests"))
    merged = os.environ | {"PYTHONPATH": paths} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, **changes):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**changes), capture_output=True, text=True, timeout=800
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def source_files(*packages):
    folders = packages or ("qat", "kernels/qat_kernels", "recipes/qat_recipes")
    return [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


def operator_counts(function):
    """How often `function` runs each of our operators, by name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function()
    names = [event.name for event in profiler.events()]
    return Counter(name.removeprefix("qat::") for name in names if name.startswith("qat::"))
