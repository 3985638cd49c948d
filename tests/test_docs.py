"""The manual's examples run, its links lead somewhere, and the benchmarks work at a toy size."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from torch import distributed as dist

from qat._utils.yaml_files import read_values
from qat_recipes.ablation import Study
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
READERS = {
    "run.yaml": lambda path: resolve(read_values(path)).quantization(),
    "study.yaml": lambda path: Study.load(path).variants(),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("qat ")]


def write_if_module(code):
    """A block that starts with a file's name is that file."""
    if name := re.match(r"# (\w+\.py)\n", code):
        Path(name[1]).write_text(code)
    return bool(name)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("digits", None)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


@each_page
def test_the_examples_run(page, tmp_path, one_rank):
    for text in blocks(page, "yaml"):
        path = tmp_path / text.splitlines()[0].removeprefix("# ")
        path.write_text(text)
        assert READERS.get(path.name, read_values)(path)
    if page.stem == "distributed":
        one_rank()
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        if not write_if_module(code):
            exec(compile(code, page.name, "exec"), names)
    if page.stem == "tasks":  # its commands need no download, so they run as they are
        for arguments in commands(page):
            main(arguments)
        assert json.loads(Path("runs/digits/result.json").read_text())["accuracy"]["qat"] > 0.7


@each_page
def test_the_commands_have_the_flags_that_are_shown(page, capsys):
    for code in blocks(page, "python"):
        write_if_module(code)
    for name, *words in commands(page):
        recipe = words[words.index("--recipe") :][:2] if "--recipe" in words else []
        with pytest.raises(SystemExit, match=r"^0$"):
            main([name, *recipe, "--help"])
        flags = {word.partition(".")[0] for word in words if word.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), words


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


def test_the_benchmarks_run(tmp_path):
    sections = "casts", "rotations", "codecs", "steps", "generation", "host", "originals"
    options = "--device", "cpu", "--size", 128, "--out", tmp_path
    run_python(ROOT / "benchmarks/run.py", *options, "--only", *sections)
    results = json.loads((tmp_path / "cpu.json").read_text())
    cases = {row["case"] for section in sections for row in results[section]}
    assert {"pack mxfp6", "mx4, round trip", "torchao, mxfp4", "c10d bf16, decode"} <= cases
    assert {"fp8, cpu back end", "fp8, triton back end"} <= {row["case"] for row in results["host"]}
    assert "| mxfp4 |" in (tmp_path / "cpu.md").read_text()


def test_the_memory_benchmark_finds_the_peak_of_each_stage():
    measure = runpy.run_path(ROOT / "benchmarks/memory.py")["measure"]
    program = "import time; print('QAT:  50%', flush=True); time.sleep(0.5); x = b'x' * 2**27; "
    found = measure([sys.executable, "-c", program + "time.sleep(1)"])
    assert found.stages["start"] < 2**26 < 2**27 < found.stages["QAT"] == found.peak < 2**28
