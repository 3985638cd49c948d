"""`--optimizer`: what it builds, and that its state resumes."""

import sys

import pytest
import torch

from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.identity import identity_of
from qat_recipes.tasks import optimizers

MOMENTUM = "{class_path: torch.optim.SGD, init_args: {momentum: 0.9}}"
FAULT = {"trainer.callbacks": "[{class_path: support.jobs.Fault}]", "checkpoint_every": 1}


@pytest.mark.parametrize(
    ("optimizer", "key", "kind"),
    [
        (MOMENTUM, "momentum_buffer", "Tensor"),
        ("torch.optim.Adafactor", "row_var", "Tensor"),
        ("adamw8bit", "exp_avg", "OptimState8bit"),
    ],
)
def test_its_state_resumes_exactly(command, tmp_path, monkeypatch, optimizer, key, kind):
    if optimizer == "adamw8bit":
        pytest.importorskip("torchao")
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling its step would take a minute
    settings = FAULT | {"optimizer": optimizer, "steps": 4, "eval_batches": 1, "smoothing": 0}
    settings["model"] = "tiny"  # torchao leaves the state of small tensors in fp32
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    monkeypatch.setenv("FAULT", "0 2 raise")
    with pytest.raises(MemoryError):
        command("train", **settings)
    monkeypatch.setenv("FAULT", "0 0 raise")  # it does not start again
    assert command("train", **settings)["loss"] == unbroken["loss"]
    stored = torch.load(tmp_path / "run/checkpoints/step-4.ckpt", weights_only=True)
    states = stored["optimizer_states"][0]["state"].values()
    assert kind in {type(state[key]).__name__ for state in states if key in state}


def test_an_export_does_not_import_it(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_optimizer.py").write_text("from torch.optim import SGD")
    command("train", steps=1, optimizer="own_optimizer.SGD")
    del sys.modules["own_optimizer"]
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    assert "own_optimizer" not in sys.modules
    assert "own_optimizer" in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("lion", "must be adamw, adamw8bit"),
        ("nowhere.Lion", "cannot be imported"),
        ("torch.nn.Linear", "not a subclass of torch.optim.Optimizer"),
        ("{class_path: torch.optim.SGD, init_args: {lr: 1}}", "use --learning-rate"),
        ("{class_path: torch.optim.SGD, init_args: {betas: 1}}", "cannot be built.*betas"),
    ],
)
def test_a_wrong_one_is_refused_before_any_work(command, tmp_path, optimizer, message):
    with pytest.raises(SystemExit, match=message):
        command("train", optimizer=optimizer)
    assert not (tmp_path / "run").exists()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim", None)
    with pytest.raises(ModuleNotFoundError, match="extra 'torchao'"):
        optimizers.build("adamw8bit", [], 0.1, False)


def test_only_another_one_makes_another_run():
    default, other = (identity_of(resolve({"optimizer": x}), {}, True) for x in ("AdamW", "a.B"))
    assert ("optimizer" in default, other["optimizer"]["class_path"]) == (False, "a.B")
