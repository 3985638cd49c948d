import os
from collections import defaultdict

import pytest

from runtimes.in_vllm import Vllm


@pytest.fixture(scope="session")
def vllm_if_installed():
    if not os.environ.get("QAT_VLLM"):
        yield None
        return
    with Vllm() as worker:
        yield worker


@pytest.fixture(scope="session")
def vllm(vllm_if_installed):
    return vllm_if_installed or pytest.skip("QAT_VLLM is not set")


def pytest_terminal_summary(terminalreporter):
    """The matrix as a Markdown table, with one row for all architectures that fare alike."""
    cells = defaultdict(lambda: defaultdict(dict))
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for key, value in report.user_properties:
            if key == "cell":
                architecture, format, runtime, outcome = value
                cells[architecture][runtime][format] = outcome
    rows = defaultdict(list)
    for architecture, found in cells.items():
        if "vllm" in found:
            rows[_summary(found["vllm"]), _summary(found["transformers"])].append(architecture)
    if rows:
        terminalreporter.section("formats that each runtime serves, when runtime= names it")
        terminalreporter.line("| architectures | vLLM | transformers |\n|---|---|---|")
        for (vllm, transformers), names in rows.items():
            terminalreporter.line(f"| {', '.join(names)} | {vllm} | {transformers} |")


def _summary(outcomes):
    formats = defaultdict(list)
    for format, outcome in outcomes.items():
        formats[outcome].append(format)
    commonest = max(formats, key=lambda outcome: len(formats[outcome]))
    others = [f"{x}: {', '.join(each)}" for x, each in formats.items() if x != commonest]
    return "; ".join([*others, f"{commonest}: {'the rest' if others else 'all'}"])
