"""Each language recipe, and what all recipes share."""

import csv
import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import qat
from qat.distillation import divergence
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.recovery import summarise
from qat_recipes.tasks.registry import task_for
from qat_recipes.tasks.schedules import share_of_peak
from support.models import family, llama


def distillation(inputs, teacher, **settings):
    task = task_for(resolve({"recipe": "distill", "model": str(inputs / "model")}, settings))
    task.distiller = task.distiller_of(teacher)
    return task


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_distillation_is_the_divergence_of_the_models_own_logits(name, inputs, monkeypatch):
    monkeypatch.setattr(divergence, "CHUNK", 5)
    (student, batch), (teacher, _) = family(name), family(name)
    for model in (student, teacher):
        model.get_output_embeddings().weight.data *= 50
    task = distillation(inputs, teacher, hidden_weight=0)
    sizes = []
    with student.get_output_embeddings().register_forward_hook(
        lambda _, __, y: sizes.append(y.shape[:-1].numel())
    ):
        loss, _ = task.training_loss(student.eval(), batch)
    own, target = (
        model(batch["input_ids"]).logits[:, :-1].log_softmax(-1) for model in (student, teacher)
    )
    expected = (target.exp() * (target - own)).sum(-1).mean()
    assert_close(loss, expected)
    assert_close(
        *(torch.autograd.grad(value, list(student.parameters())) for value in (loss, expected)),
        atol=1e-4,
        rtol=1e-3,
    )
    assert max(sizes) == 5
    assert not any("teacher" in key for key in TaskModule(task, student).state_dict())


def test_matching_hidden_states_adds_each_blocks_relative_error(inputs):
    (student, batch), (teacher, _) = family("llama"), family("llama")
    student, plain = student.eval(), {"hidden_log1p": False}
    with_states, without = (
        distillation(inputs, teacher, **plain, hidden_weight=weight).training_loss(student, batch)[
            0
        ]
        for weight in (3, 0)
    )
    own, target = (
        torch.stack(model(batch["input_ids"], output_hidden_states=True).hidden_states[1:])
        for model in (student, teacher)
    )
    expected = ((own - target).norm(dim=-1) / target.norm(dim=-1)).square().mean()
    assert_close(with_states - without, 3 * expected)
    assert_close(
        *(
            torch.autograd.grad(loss, list(student.model.parameters()))
            for loss in (with_states - without, 3 * expected)
        ),
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("recipe", ["finetune", "distill"])
def test_by_default_a_run_smooths_an_outlier_channel_away(command, inputs, tmp_path, recipe):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(inputs / "model")
    block = model.model.layers[0]
    block.post_attention_layernorm.weight.data[3] = 100
    for projection in (block.mlp.gate_proj, block.mlp.up_proj):
        projection.weight.data[:, 3] /= 100
    model.save_pretrained(shutil.copytree(inputs / "model", tmp_path / "model"))

    def outlier_after(name, **changes):
        settings = {"recipe": recipe, "model": tmp_path / "model", "learning_rate": 0, "steps": 1}
        command("train", **settings, **changes, out=tmp_path / name)
        state = torch.load(tmp_path / name / "checkpoints/step-1.ckpt")["state_dict"]
        norm = state["model.model.layers.0.post_attention_layernorm.weight"]
        return norm[3] / norm.median()

    assert 0.5 < outlier_after("default") < 2
    assert (
        outlier_after("off", smoothing=0) == outlier_after("weights", spec="{weight: mxfp4}") == 100
    )


@pytest.mark.parametrize(
    ("losses", "is_own_control", "expected"),
    [
        ({"float": 2, "direct_cast": 6, "qat": 3}, True, 0.75),
        ({"float": 2, "direct_cast": 6, "qat": 3}, False, "absent"),
        ({"float": 9, "direct_cast": 9, "qat": 3, "control": 1, "control_cast": 5}, False, 0.5),
        ({"float": 2, "direct_cast": 2, "qat": 1}, True, None),
    ],
)
def test_recovery_is_the_share_of_the_casts_loss_that_is_won_back(losses, is_own_control, expected):
    scores = {stage: Score([loss] * 8, [1] * 8, {}) for stage, loss in losses.items()}
    assert summarise(scores, is_own_control).get("recovery", "absent") == expected


def test_lora_with_shared_scales_logs_its_flips(command, tmp_path):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path)}}
    logged = {"diagnostics": 1, "trainer.logger": json.dumps(logger)}
    command("train", recipe="lora", spec="nvfp4", steps=2, **logged)
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        row = next(csv.DictReader(file))
    flips = [float(value) for name, value in row.items() if name.startswith("qat/flips")]
    assert len(flips) == 14
    assert min(flips) > 0


def test_distill_reports_recovery_and_takes_a_teacher(command, inputs, tmp_path):
    assert "recovery" in command("train", recipe="distill", learning_rate=1e-4)
    llama(vocab_size=259, hidden_size=64, max_position_embeddings=64).save_pretrained(
        tmp_path / "teacher"
    )
    ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path / "teacher")
    taught = {"recipe": "distill", "teacher": tmp_path / "teacher", "out": tmp_path / "taught"}
    with pytest.raises(SystemExit, match="--hidden-weight 0"):
        command("train", **taught)
    assert "recovery" not in command("train", **taught, hidden_weight=0)


def test_lora_trains_adapters_only_and_exports_them_merged(command, inputs, tmp_path):
    from safetensors.torch import load_file

    result = command("train", recipe="lora", spec="mxfp8", rules='{"model.layers.1": "mxfp4"}')
    assert result["loss"]["qat"] < result["loss"]["direct_cast"]
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    exported, original = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "out", inputs / "model")
    )
    assert not [key for key in exported if "lora" in key or "base_" in key]
    assert torch.equal(exported["lm_head.weight"], original["lm_head.weight"])
    key = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(exported[key].view(torch.uint8), qat.pack(original[key], "mxfp8").codes)


def test_lora_trains_the_experts_of_a_mixture_merged(command, tmp_path):
    from safetensors.torch import load_file

    letters = models.BPE({letter: i for i, letter in enumerate("?abcdefghiklmnoprstuy ")}, [])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(letters), eos_token="?")
    model, folder = family("mixtral")[0], tmp_path / "mixture"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    result = command("train", recipe="lora", model=folder, spec="mxfp8")
    assert result["loss"]["qat"] < result["loss"]["direct_cast"]
    out = tmp_path / "out"
    main(["export", "--run", str(tmp_path / "run"), "--out", str(out), "--format", "packed"])
    assert not [key for key in load_file(out / "packed.safetensors") if "lora" in key]
    before = model.model.layers[0].mlp.experts.down_proj[0].clone()
    after = qat.load(model, out).model.layers[0].mlp.experts.down_proj[0]
    assert not torch.equal(after, qat.fake_quant(before, "mxfp8"))


def test_pretraining_quantizes_gradients_and_logs_diagnostics(command, tmp_path):
    logged = {
        "diagnostics": 3,
        "trainer.logger": json.dumps(
            {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path)}}
        ),
    }
    result = command("train", recipe="pretrain", model=None, **logged)
    assert result["loss"]["qat"] == pytest.approx(result["loss"]["control"], rel=0.05)
    assert result["loss"]["qat"] < 0.8 * result["loss"]["float"]
    assert (
        "qat/sqnr/model.model.layers.0.mlp.up_proj/grad_output"
        in next(tmp_path.rglob("metrics.csv")).read_text()
    )


@pytest.mark.parametrize(
    ("schedule", "after_the_peak"),
    [("linear", [0.75, 0.5, 0.25]), ("Cosine", [0.85355, 0.5, 0.14645]), ("constant", [1, 1, 1])],
)
def test_the_rate_follows_the_schedule(command, schedule, after_the_peak):
    rates = []

    def record(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"] / 1e-3)

    with register_optimizer_step_pre_hook(record):
        command("train", steps=5, warmup=0.4, learning_rate=1e-3, schedule=schedule)
    assert rates == pytest.approx([0.5, 1, *after_the_peak], abs=1e-5)


def test_the_trapezoid_falls_over_its_last_fifth():
    rates = list(map(share_of_peak("trapezoid", 21, 0.05), range(21)))
    assert rates == pytest.approx([0.5, *[1] * 17, 0.75, 0.5, 0.25])


def test_a_setting_of_another_recipe_is_refused():
    with pytest.raises(ValueError, match="lora_rank has no effect in the recipe finetune"):
        resolve({"lora-rank": 4})
    assert resolve({"lora-rank": 16, "teacher": None}) == resolve({})
