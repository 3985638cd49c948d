"""The default precision follows the device, and stored work keeps the one that it has."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run import precision
from qat_recipes.run.config import resolve
from qat_recipes.run.precision import has_bf16
from qat_recipes.run.runner import Runner
from support import ROOT

BF16, FP32 = ({"trainer.precision": name} for name in ("bf16-mixed", "32-true"))


@pytest.fixture
def device(monkeypatch):
    """Says from then on whether the device has bf16."""
    return lambda answer: monkeypatch.setattr(precision, "has_bf16", lambda _: answer)


def test_only_a_gpu_with_bf16_of_its_own_counts(monkeypatch):
    for native in (True, False):
        monkeypatch.setattr(
            torch.cuda,
            "is_bf16_supported",
            lambda including_emulation=True, native=native: native or including_emulation,
        )
        assert has_bf16(torch.device("cuda")) == native
        assert not has_bf16(torch.device("cpu"))


MIXED_PLUGIN = {
    "class_path": "lightning.pytorch.plugins.MixedPrecision",
    "init_args": {"precision": "bf16-mixed", "device": "cpu"},
}
DOUBLE = {"class_path": "lightning.pytorch.plugins.DoublePrecision"}
DDP = {"class_path": "lightning.pytorch.strategies.DDPStrategy"}


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ({}, "bf16-mixed"),
        ({"strategy": "fsdp2", "precision": None}, "bf16-mixed"),
        ({"strategy": DDP}, "bf16-mixed"),
        ({"precision": "32-true"}, "32-true"),
        ({"precision": "16-mixed"}, "16-mixed"),
        ({"plugins": [MIXED_PLUGIN]}, None),
        ({"strategy": DDP | {"init_args": {"precision_plugin": DOUBLE}}}, None),
    ],
)
def test_a_precision_that_is_given_stands(device, trainer, expected):
    device(True)
    settings = precision.settled(resolve({"trainer": trainer}), None, lambda _: False)
    assert settings.trainer.get("precision") == expected


def test_the_default_is_stored_and_is_never_taken_for_fp32(command, device, tmp_path):
    device(False)
    named = command("train", steps=2, out=tmp_path / "named", **BF16)
    device(True)
    first = command("train", steps=2)
    assert (first["loss"], first["config"]["trainer"]) == (
        named["loss"],
        named["config"]["trainer"],
    )
    assert command("train", steps=2) == command("train", steps=2, **BF16) == first
    for answer, given in ((True, FP32), (False, {})):
        device(answer)
        with pytest.raises(SystemExit, match="differs in trainer"):
            command("train", steps=2, **given)


def test_a_run_in_fp32_goes_on_in_fp32(command, device, tmp_path, capsys):
    device(False)
    settings = {"schedule": "constant", "warmup": 0}
    unbroken = command("train", steps=3, out=tmp_path / "unbroken", **settings)
    command("train", steps=2, **settings)
    device(True)
    longer = command("train", steps=3, **settings)
    assert longer["loss"] == unbroken["loss"]
    assert "precision: 32-true" in capsys.readouterr().err
    assert command("train", steps=3, **settings, **FP32) == longer
    with pytest.raises(SystemExit, match="differs in trainer"):
        command("train", steps=3, **settings, **BF16)


@pytest.mark.parametrize(("name", "first", "folders"), [("sensitivity", {}, 1), ("eval", FP32, 2)])
def test_without_out_only_the_same_command_finds_a_run_in_fp32(
    flags, device, tmp_path, monkeypatch, name, first, folders
):
    monkeypatch.chdir(tmp_path)
    for answer, given in ((False, first), (True, {})):
        device(answer)
        main([name, *flags(out=None, eval_batches=1, calibration_batches=1, **given)])
    assert len(list(Path("runs").iterdir())) == folders


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_what_past_releases_stored_is_not_measured_again(device, tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/samples", tmp_path / "samples"))
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog " * 2)
    monkeypatch.delattr(Runner, "score")
    device(True)
    data = {"model": "tiny", "eval": "text.txt", "seq_len": 16}
    main(["eval", "--out", f"run-{version}", *(f"--{name}={x}" for name, x in data.items())])
    losses = json.loads(Path(f"run-{version}/result.json").read_text())["loss"]
    for trainer in ({}, {"precision": "32-true"}):
        study = {"run": data | {"trainer": trainer}, "grid": {"spec": ["mxfp4"]}}
        assert {row.value for row in ablate(study, f"study-{version}")} == set(losses.values())


def test_all_the_cells_of_a_study_have_one_precision(device, inputs, tmp_path):
    def values(folder, answer, *specs):
        device(answer)
        run = {"model": "tiny", "eval": str(inputs / "eval.txt"), "seq_len": 16, "eval_batches": 1}
        rows = ablate({"run": run, "grid": {"spec": specs}}, tmp_path / folder)
        return {row.value for row in rows}

    in_bf16 = values("a", True, "mxfp4", "mxfp8")
    in_fp32 = values("a", False, "mxfp4", "mxfp8")
    assert in_bf16.isdisjoint(in_fp32)
    values("b", False, "mxfp4")
    assert values("b", True, "mxfp4", "mxfp8") == in_fp32
