"""Files that release 0.1 wrote still open. The samples are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule

import qat
from qat import Cast, Spec
from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run.runner import Runner

SAMPLES = Path(__file__).parent / "samples"
DATA = {"model": "tiny", "eval": "text.txt", "seq_len": 16}


class Small(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the samples, in which nothing can be measured again."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog " * 2)
    monkeypatch.delattr(Runner, "score")


def test_a_spec_file():
    weight, output = Cast(qat.Format(3, 0), (16, 16)), qat.wire.MX4(16)
    expected = Spec(Cast.preset("nvfp4", amax="running"), weight, "float", output, torch.bfloat16)
    assert Spec.load(SAMPLES / "spec-v1.yaml") == expected


def test_a_checkpoint():
    layer = qat.lightning.load_from_checkpoint(Small, SAMPLES / "checkpoint-v1.ckpt").net
    assert (layer.spec, layer.quantizing, layer.input_amax) == (Spec.preset("fp8"), True, 3)


@pytest.mark.usefixtures("stored")
def test_a_run():
    result = json.loads(Path("run-v1/result.json").read_text())
    Path("run-v1/result.json").unlink()
    main(["eval", "--out", "run-v1", *(f"--{name}={value}" for name, value in DATA.items())])
    assert json.loads(Path("run-v1/result.json").read_text())["loss"] == result["loss"]


@pytest.mark.usefixtures("stored")
def test_a_study():
    rows = ablate({"run": DATA, "grid": {"spec": ["mxfp4"]}}, "study-v1")
    assert [row.status for row in rows] == ["ok", "ok"]
    assert {row.value for row in rows} == set(
        json.loads(Path("run-v1/result.json").read_text())["loss"].values()
    )
