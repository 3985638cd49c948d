"""Whatever scores a model casts each weight once, and gets the scores that it would without."""

from contextlib import nullcontext

import pytest
import torch

import qat
from qat.mixed_precision import estimate, sensitivity
from qat_recipes.ablation import ablate
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.registry import task_for
from support import operator_counts
from support.models import mlp


@pytest.fixture
def cast(inputs):
    def build(**settings):
        data = {"model": str(inputs / "model"), "eval": str(inputs / "eval.txt"), "seq_len": 32}
        runner = Runner(task_for(resolve(data, {"eval_batches": 3, "spec": "nvfp4"}, settings)))
        runner.cast_directly(module := runner.start())
        return runner, module

    return build


def casts_saved(function, monkeypatch):
    results = []
    cached = operator_counts(lambda: results.append(function()))
    for module in (qat, estimate):
        monkeypatch.setattr(module, "cached_weights", nullcontext)
    plain = operator_counts(lambda: results.append(function()))
    assert results[0] == results[1]
    return plain["fake_quant"] - cached["fake_quant"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"recipe": "lora"}, {"trainer": {"precision": "bf16-mixed"}}, {"eval_dtype": "bf16"}],
    ids=str,
)
def test_a_score(cast, monkeypatch, settings):
    runner, module = cast(**settings)
    assert casts_saved(lambda: runner.score(module), monkeypatch) == 2 * 14


def test_sensitivity(cast, monkeypatch):
    runner, module = cast(calibration_batches=3)
    batches = runner.calibration_batches()
    inputs = [batch["input_ids"] for batch in batches]
    assert casts_saved(lambda: sensitivity(module.model, inputs), monkeypatch) == 2 * 14


def test_a_study_of_ones_own_model(tmp_path, monkeypatch):
    model, batches, folders = mlp(), torch.randn(3, 4, 32), [tmp_path / "a", tmp_path / "b"]

    def evaluate(model):
        return [model(x).square().mean() for x in batches]

    def study():
        rows = ablate({"grid": {"spec": ["mxfp4"]}}, folders.pop(), model, evaluate)
        return [row.value for row in rows]

    assert casts_saved(study, monkeypatch) == 2 * 2


def test_casts_that_do_not_fit_are_not_kept(cast, monkeypatch, capsys):
    runner, module = cast()
    expected, step = runner.score(module), TaskModule.validation_step

    def fill_up(self, batch, index):
        if index == 1 and self.cache is not None:
            raise torch.OutOfMemoryError
        return step(self, batch, index)

    monkeypatch.setattr(TaskModule, "validation_step", fill_up)
    assert runner.score(module) == expected
    assert "do not fit" in capsys.readouterr().err
