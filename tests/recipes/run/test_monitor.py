"""Evaluation during training."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from qat_recipes.run.module import TaskModule
from qat_recipes.run.monitor import Monitor
from qat_recipes.tasks.language.task import LanguageTask
from support.jobs import stored_state

SPEC = "{input: {preset: fp8, amax: delayed}, weight: {preset: mxfp4, rounding: stochastic}}"
SETTINGS = {"spec": SPEC, "steps": 4, "eval_batches": 2, "smoothing": 0}


def test_it_changes_nothing_and_a_resumed_run_keeps_its_history(command, tmp_path, monkeypatch):
    settings = SETTINGS | {"checkpoint_every": 2, "trainer.accumulate_grad_batches": 2}
    step, predict, drawn = TaskModule.training_step, LanguageTask.predict, []

    def drawing(self, model, batch):
        random.random(), np.random.rand(), torch.rand(1)
        return predict(self, model, batch)

    def watched(self, batch, index):
        if index == 0:
            random.seed(0), np.random.seed(0)
        drawn.append((random.random(), np.random.rand(), float(torch.rand(1))))
        if len(drawn) == 16 + 6:
            raise OSError("the machine went away")
        return step(self, batch, index)

    drawing.__module__ = predict.__module__
    monkeypatch.setattr(LanguageTask, "predict", drawing)
    monkeypatch.setattr(TaskModule, "training_step", watched)
    plain, looked = (
        command("train", **settings, eval_every=n, out=tmp_path / f"{n}") for n in (0, 1)
    )
    states = (stored_state(tmp_path / f"{n}/checkpoints/step-4.ckpt") for n in (0, 1))
    assert_close(*states, rtol=0, atol=0)
    assert drawn[:8] == drawn[8:]
    assert "history" not in plain
    assert [look["step"] for look in looked["history"]] == [1, 2, 3, 4]
    assert looked["history"][-1]["loss"] == {"eval.txt": looked["loss"]["qat"]}

    with pytest.raises(SystemExit, match="went away"):
        command("train", **settings, eval_every=1)
    assert command("train", **settings, eval_every=1)["history"] == looked["history"]


def test_by_default_a_run_that_goes_wrong_shows_it(command, capsys):
    result = command("train", steps=21, learning_rate=3, batch_size=1, eval_batches=1)
    (look,), loss = result["history"], result["loss"]
    assert (
        f"step 20, eval.txt: held-out loss {look['loss']['eval.txt']:.4f} (float "
        f"{loss['float']:.4f}, direct cast {loss['direct_cast']:.4f}), WORSE than the direct cast"
    ) in capsys.readouterr().err


def test_a_look_that_does_not_fit_leaves_training_to_go_on(command, monkeypatch, capsys):
    def fill_up(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Monitor, "_loss", fill_up)
    assert "qat" in command("train", steps=2, eval_every=1, eval_batches=1)["loss"]
    assert capsys.readouterr().err.count("as it does not fit") == 1
