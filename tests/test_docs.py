"""The manual's examples run, its links lead somewhere, and the benchmarks work at a toy size."""

import json
import re
import shlex

import pytest
from torch import distributed as dist

from qat._utils.yaml_files import read_values
from qat_recipes.ablation import Study
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
READERS = {
    "run.yaml": lambda path: resolve(read_values(path)).quantization(),
    "study.yaml": lambda path: Study.load(path).variants(),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch, one_rank):
    monkeypatch.chdir(tmp_path)
    for text in blocks(page, "yaml"):
        path = tmp_path / text.splitlines()[0].removeprefix("# ")
        path.write_text(text)
        assert READERS.get(path.name, read_values)(path)
    if page.stem == "distributed":
        one_rank()
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)


@each_page
def test_the_commands_have_the_flags_that_are_shown(page, capsys):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("qat "):
            _, name, *words = shlex.split(line, comments=True)
            with pytest.raises(SystemExit, match=r"^0$"):
                main([name, "--help"])
            flags = {word.partition(".")[0] for word in words if word.startswith("--")}
            assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), line


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or re.search(
            rf"(?im)^#+ {anchor.replace('-', ' ')}$", path.read_text()
        ), anchor


def test_the_benchmarks_run(tmp_path):
    run_python(
        ROOT / "benchmarks/run.py",
        "--device",
        "cpu",
        "--size",
        128,
        "--only",
        "casts",
        "steps",
        "--out",
        tmp_path,
    )
    results = json.loads((tmp_path / "cpu.json").read_text())
    assert {"mxfp4", "pack mxfp6", "Llama step, mxfp4, time"} <= {
        row["case"] for row in results["casts"] + results["steps"]
    }
    assert "| mxfp4 |" in (tmp_path / "cpu.md").read_text()
