"""A run computes what one large batch would, loses no update, and claims what its sample shows."""

import csv
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import qat
from qat_recipes.cli import main
from qat_recipes.cli.tables import print_result
from qat_recipes.run.accumulation import StepMean
from qat_recipes.run.config import resolve
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.recovery import summarise
from qat_recipes.run.runner import Runner
from qat_recipes.tasks import Prediction, Task
from qat_recipes.tasks.registry import task_for
from support import run_python


class Ragged(Task):
    """Regression on examples of 0 to 15 terms. Plain SGD shows any error in a gradient's size."""

    defaults = {"train": "1", "eval": "2", "steps": 4, "learning_rate": 0.1}  # noqa: RUF012

    def load_data(self, source, for_training):
        lengths = torch.tensor([0, 0, 0, 1, 2, 15] * 8)
        x = torch.randn(len(lengths), 16, 32)
        return torch.utils.data.TensorDataset(x, torch.arange(16) < lengths[:, None])

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1))

    def predict(self, model, batch):
        x, counted = batch
        errors = (model(x)[..., 0] - x[..., 0]).float().square()
        return Prediction(errors[counted].sum(), counted.sum())

    def build_optimizer(self, groups, fused):
        return torch.optim.SGD(groups, self.settings.learning_rate)


RAGGED = {"recipe": f"{__name__}:Ragged"}


def split(size, accumulate, **trainer):
    return {"batch_size": size, "trainer": {"accumulate_grad_batches": accumulate, **trainer}}


def trained(runner, quantized=False):
    module = runner.start()
    runner.fit(module, quantized, None)
    return module.model.state_dict()


@pytest.fixture
def language(inputs):
    def runner(*settings):
        paths = {"train": "train.txt", "eval": "eval.txt", "model": "model"}
        given = {name: str(inputs / path) for name, path in paths.items()}
        return Runner(task_for(resolve(given | {"seq_len": 32}, *settings)))

    return runner


@pytest.mark.parametrize("clipping", [None, 0.5])
def test_accumulation_equals_one_large_batch(clipping):
    large, *others = (
        trained(Runner(task_for(resolve(RAGGED, split(*parts, gradient_clip_val=clipping)))))
        for parts in ((6, 1), (2, 3), (1, 6))
    )
    for other in others:
        assert_close(other, large)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_that_accumulate_equal_one_large_batch(strategy, tmp_path, request):
    common = {"spec": "mxfp8", "control": True, "eval_dtype": "bf16", "diagnostics": 4}
    placement = {"strategy": strategy, "devices": 2, "accelerator": "cpu"}
    losses, flips = [], []
    for name, settings in (("two", split(1, 3, **placement)), ("one", split(6, 1))):
        logs = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path), "name": name}}
        settings["trainer"]["logger"] = logs
        values = RAGGED | common | settings | {"out": str(tmp_path / name)}
        (tmp_path / "run.json").write_text(json.dumps(values))
        arguments = ["train", "--debug", "--config", str(tmp_path / "run.json")]
        if name == "two":
            program = tmp_path / "program.py"
            program.write_text(
                f"import sys\nsys.path.append({str(request.path.parent)!r})\n"
                "from qat_recipes.cli import main\nmain(sys.argv[1:])"
            )
            run_python(program, *arguments, GLOO_SOCKET_IFNAME="lo")
        else:
            main(arguments)
        losses.append(json.loads((tmp_path / name / "result.json").read_text())["loss"])
        with (tmp_path / name / "version_0/metrics.csv").open() as file:
            logged = next(csv.DictReader(file))
        flips.append([float(logged[f"qat/flips/model.{layer}/weight"]) for layer in (0, 1)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert flips[0] == flips[1]  # though each of the two ranks counts one layer's
    assert all(flips[0])


def test_offloaded_gradients_are_weighed_by_counts_on_a_gpu():
    with FakeTensorMode():  # which checks devices as a GPU would
        weight = torch.zeros(4)
        weight.grad = gradient = torch.ones(4)
        trainer = SimpleNamespace(accumulate_grad_batches=2, world_size=1)
        trainer.datamodule = SimpleNamespace(is_filler=lambda _: False)
        trainer.optimizers = [SimpleNamespace(param_groups=[{"params": [weight]}])]
        module, mean = SimpleNamespace(trainer=trainer, device="cuda"), StepMean()
        for index in range(2):
            loss, terms = torch.ones((), device="cuda"), torch.ones((), device="cuda")
            assert mean.weighted(module, loss, terms, index).is_cuda
    assert (gradient.device.type, gradient._version) == ("cpu", 1)


def test_a_training_loss_must_give_its_terms(monkeypatch):
    monkeypatch.setattr(Ragged, "training_loss", lambda *_: torch.zeros(()))
    with pytest.raises(TypeError, match="mean loss and its number of terms"):
        trained(Runner(task_for(resolve(RAGGED))))


def calibrated(runner):
    module = runner.start()
    runner.cast_directly(module)
    return {key: x for key, x in module.state_dict().items() if key.endswith("amax")}


@pytest.mark.parametrize("parts", [split(1, 4), split(1, 2, devices=2, accelerator="cpu")], ids=str)
def test_calibration_equals_one_large_batch(language, parts):
    settings = {"spec": "nvfp4", "calibration_batches": 2}
    large = calibrated(language(settings, split(4, 1)))
    assert large
    assert_close(calibrated(language(settings, parts)), large, rtol=0, atol=0)


def test_a_step_that_does_not_fit_is_calibrated_batch_by_batch(language, monkeypatch, capsys):
    expected = calibrated(language({"spec": "fp8", "calibration_batches": 4}, split(1, 1)))
    predict = TaskModule.predict

    def one_row_fits(self, batch, **options):
        if len(batch["input_ids"]) > 1:
            raise torch.OutOfMemoryError
        return predict(self, batch, **options)

    monkeypatch.setattr(TaskModule, "predict", one_row_fits)
    found = calibrated(language({"spec": "fp8", "calibration_batches": 1}, split(1, 4)))
    assert_close(found, expected)
    assert "batch by batch" in capsys.readouterr().err


def test_smoothing_equals_one_large_batch(language):
    settings = {"steps": 1, "learning_rate": 0, "calibration_batches": 2}
    assert_close(*(trained(language(settings, split(*p)), True) for p in ((4, 1), (1, 4))))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_small_updates_survive_in_16_bits(language, precision):
    settings = {"steps": 8, "learning_rate": 1e-4, "schedule": "constant"}
    exact, half = (
        trained(language(settings, {"trainer": {"precision": name}}))["model.norm.weight"] - 1
        for name in ("32-true", precision)
    )
    assert (half - exact).norm() < 0.1 * exact.norm()


def test_small_updates_survive_in_a_model_that_comes_in_16_bits(language, monkeypatch):
    runner = language({"steps": 2, "learning_rate": 1e-4})
    model = runner.task.build_model().bfloat16()
    monkeypatch.setattr(runner.task, "build_model", lambda: model)
    assert (trained(runner)["model.norm.weight"] != 1).all()


def test_eval_dtype_changes_the_scores_and_the_export_but_not_training(command, tmp_path):
    plain = command("train", steps=2, spec="nvfp4", out=tmp_path / "plain")["loss"]
    served = command("train", steps=2, spec="nvfp4", eval_dtype="BF16")["loss"]
    states = [
        torch.load(tmp_path / name / "checkpoints/step-2.ckpt")["state_dict"]
        for name in ("plain", "run")
    ]
    assert_close(*states, rtol=0, atol=0)
    assert all(served[stage] != plain[stage] for stage in plain)
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    head = load_file(tmp_path / "out/model.safetensors")["lm_head.weight"]
    assert_close(head, states[0]["model.lm_head.weight"].bfloat16(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="eval_dtype must be one of fp32, bf16, fp16"):
        resolve({"eval_dtype": "int8"})


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"trainer": {"precision": "bf16-true"}}, torch.bfloat16),
        ({"eval_dtype": "fp16"}, torch.float16),
        ({"eval_dtype": "fp32", "trainer": {"precision": "bf16-true"}}, torch.float32),
    ],
    ids=str,
)
def test_a_score_is_that_of_the_model_as_transformers_loads_it(language, inputs, settings, dtype):
    runner = language(settings)
    module = runner.start()
    runner.cast_directly(module)
    served = AutoModelForCausalLM.from_pretrained(inputs / "model", dtype=dtype)
    batch = next(iter(DataLoader(runner.task.held_out_data, 2, collate_fn=runner.task.collate)))
    with torch.no_grad():
        expected = runner.task.predict(qat.prepare(served, "mxfp4"), batch).mean_loss
    assert runner.score(module).batch_losses[0] == float(expected)


def test_float_inputs_are_calibrated_in_the_scored_dtype():
    runner = Runner(task_for(resolve(RAGGED, {"spec": "fp8", "eval_dtype": "bf16"})))
    assert {amax.dtype for amax in calibrated(runner).values()} == {torch.float32}


def result_with(lost, left, noise=0.01, batches=32):
    """A cast that adds `lost` to the loss, of which `left` is there after training."""
    random = np.random.default_rng(0)
    base = 3 + random.normal(0, 0.5, batches)  # far larger than the noise, so pairing matters
    losses = {"float": base}
    for stage, added in (("direct_cast", lost), ("qat", left)):
        losses[stage] = base + added + random.normal(0, noise, batches)
    scores = {stage: Score(x.tolist(), [7] * batches, {}) for stage, x in losses.items()}
    return summarise(scores, True) | {"config": {"steps": 1}}


def test_recovery_comes_with_its_interval(capsys):
    result = result_with(0.2, 0.05, noise=0.02)
    low, high = result["recovery_interval"]
    assert low < result["recovery"] < high
    # By the delta method, the standard error is 0.02 * sqrt(1 + 0.25^2) / sqrt(32) / 0.2.
    assert high - low == pytest.approx(2 * 1.96 * 0.0182, rel=0.25)
    assert result["recovery"] == pytest.approx(0.75, abs=0.04)
    print_result(result)
    assert f"(95% interval: {low:.0%} to {high:.0%})" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        ({"lost": 0, "left": -0.02}, "does not show that the cast lost anything"),
        ({"lost": 0.006, "left": 0.006}, "over 100 points wide"),
        ({"lost": 0.1, "left": -2.4, "noise": 1e-4}, "beat the float model"),
        ({"lost": 1, "left": 0.5, "batches": 7}, "needs 8 held-out batches"),
        ({"lost": 1, "left": math.nan}, "not finite"),
    ],
)
def test_no_recovery_is_given_that_the_sample_cannot_support(sample, reason, capsys):
    result = result_with(**sample)
    assert result["recovery"] is None
    print_result(result)
    printed = capsys.readouterr().out
    assert reason in printed
    assert "recovered" not in printed


def test_a_stored_recovery_with_no_interval_is_not_printed(capsys):
    print_result({"metric": "loss", "loss": {"qat": 1}, "config": {"steps": 1}, "recovery": 24.78})
    assert "2478" not in capsys.readouterr().out
