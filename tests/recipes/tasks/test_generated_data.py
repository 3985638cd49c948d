"""Runs and studies on text that the model writes, and fine-tuning that distills."""

import json
import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

import qat
from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run import generated
from qat_recipes.run.config import resolve
from qat_recipes.run.data import calibration_batches
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.language import distill
from qat_recipes.tasks.language import task as language
from qat_recipes.tasks.language.generated import GeneratedRow
from qat_recipes.tasks.registry import task_for
from support.models import SIZES

NO_DATA = {"recipe": "distill", "train": None, "steps": 2, "calibration_batches": 1}


@pytest.fixture
def written(monkeypatch):
    """The first number and the count of each call that writes text."""
    calls, own = [], language.generate_text

    def generate(model, tokenizer, count, length, **options):
        calls.append((options["start"], count))
        return own(model, tokenizer, count, length, **options)

    monkeypatch.setattr(language, "generate_text", generate)
    return calls


def runner_of(inputs, **settings):
    paths = {"model": str(inputs / "model"), "train": str(inputs / "train.txt")}
    small = {"seq_len": 32, "steps": 2, "batch_size": 4, "calibration_batches": 1}
    return Runner(task_for(resolve(paths, small, settings)))


def test_a_run_writes_what_it_lacks_and_no_more(command, written, tmp_path):
    file = tmp_path / "run/generated.jsonl"
    command("train", **NO_DATA, spec="fp8")
    first = file.read_text()
    (tmp_path / "run/result.json").unlink()
    command("train", **NO_DATA, spec="fp8")
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "export")])
    command("train", **NO_DATA | {"steps": 3}, spec="fp8")
    assert written == [(0, 8), (8, 4)]
    assert file.read_text().startswith(first)
    command("train", **NO_DATA | {"train": file}, out=tmp_path / "again")
    command(
        "eval",
        recipe="distill",
        train=None,
        steps=None,
        learning_rate=None,
        spec="fp8",
        out=tmp_path / "eval",
    )
    assert len(written) == 2


def test_gptq_writes_its_calibration_batches(command, written):
    command("train", **NO_DATA | {"recipe": "gptq", "steps": None}, learning_rate=None)
    assert written == [(0, 4)]


def test_rows_are_mixed_by_their_share_and_more_text_moves_none(inputs, tmp_path):
    def rows(steps):
        runner = runner_of(inputs, recipe="distill", generated_share=0.25, steps=steps)
        generated.provide(runner, tmp_path / "text.jsonl")
        batches = calibration_batches(runner.task, 4, steps)
        return runner.task, torch.cat([batch["input_ids"] for batch in batches])

    (task, short), (_, long) = rows(2), rows(4)
    assert_close(long[:8], short)
    assert len(task.generated_data) == 2
    assert_close(short[::4], torch.stack([task.generated_data[n]["input_ids"] for n in range(2)]))
    (given,) = calibration_batches(runner_of(inputs).task, 6, 1)
    assert_close(short[torch.arange(8) % 4 > 0], given["input_ids"])


def test_a_chat_model_trains_on_every_conversation_that_it_wrote(inputs, tmp_path):
    model = shutil.copytree(inputs / "model", tmp_path / "chat")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    (model / "chat_template.jinja").write_text(template + "{{ 'a:' if add_generation_prompt }}")
    runner = runner_of(inputs, **NO_DATA, model=str(model), seq_len=64)
    generated.provide(runner, path := tmp_path / "text.jsonl")
    kinds = [next(iter(json.loads(line))) for line in path.read_text().split("\n")[:-1]]
    assert kinds == ["text", "messages", "messages", "messages"] * 2
    assert len(runner.task.generated_data) == 8


def test_a_studys_cells_share_the_text_of_their_seed(inputs, tmp_path, written):
    run = NO_DATA | {"model": str(inputs / "model"), "eval": str(inputs / "eval.txt")}
    study = {"run": run | {"seq_len": 32}, "train": True, "seeds": [0, 1]}
    rows = ablate(study | {"grid": {"spec": ["mxfp4"], "hidden_log1p": [False, True]}}, tmp_path)
    assert written == [(0, 4), (0, 4)]
    assert len({file.read_text() for file in tmp_path.glob("generated/*.jsonl")}) == 2
    assert not any(row.status.startswith("failed") for row in rows)


@pytest.mark.parametrize("recipe", ["finetune", "lora"])
def test_fine_tuning_learns_the_tasks_rows_and_distills_on_all(recipe, inputs):
    task = runner_of(inputs, recipe=recipe, distill_weight=3).task
    model = task.build_model().eval()
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    batch = task.collate([task.training_data[0], GeneratedRow(task.training_data[1])])
    task.on_fit_start(torch.device("cpu"))
    teacher = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
    ids = batch["input_ids"]
    own, target = (
        either(input_ids=ids).logits[:, :-1].log_softmax(-1) for either in (model, teacher)
    )
    expected = torch.nn.functional.nll_loss(own[0], ids[0, 1:]) / 2
    expected += 3 * (target.exp() * (target - own)).sum(-1).mean()
    assert_close(task.training_loss(model, batch)[0], expected)
    assert (task.distiller.teacher is None) == (recipe == "lora")


def test_distill_weight_does_not_replace_a_subclasss_own_loss(inputs):
    class Own(language.Finetune):
        def predict(self, model, batch):
            prediction = super().predict(model, batch)
            return prediction._replace(loss=2 * prediction.loss)

    Own(runner_of(inputs).settings)
    with pytest.raises(ValueError, match="Own replaces one"):
        Own(runner_of(inputs, distill_weight=1).settings)


def test_lora_with_distillation_runs_on_half_its_own_text(command, written):
    result = command("train", recipe="lora", distill_weight=1, calibration_batches=1)
    assert written == [(0, 12)]
    assert result["loss"]["qat"] < result["loss"]["direct_cast"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": None, "distill_weight": 1}, "--train is required"),
        (NO_DATA | {"generated_share": 0.5}, "--train is required"),
        ({"generated_share": 1}, "no row would be the task's"),
        ({"recipe": "distill", "generated_share": 1}, "--train has no effect"),
        ({"recipe": "distill", "distill_weight": 1}, "has no effect in the recipe distill"),
        ({"chat_share": 0.5}, "no effect without generated_share"),
        (NO_DATA | {"chat_share": 0.5}, "needs a chat template"),
        ({"model": "tiny", "distill_weight": 1}, "nothing to teach"),
        (
            NO_DATA | {"recipe": "gptq", "model": "tiny", "steps": None, "learning_rate": None},
            "or to write",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    changes, message, flags, capsys, tmp_path
):
    with pytest.raises(SystemExit) as stop:
        main(["train", *flags(**changes)])
    assert message in f"{stop.value}{capsys.readouterr().err}"
    assert not (tmp_path / "run").exists()


def test_with_no_data_distillation_has_defaults_of_its_own():
    own, given = (resolve({"recipe": "distill"}, {"train": x}) for x in (None, "text.txt"))
    assert (own.gptq_tokens, own.learning_rate) == (16384, 1e-4)
    assert (given.gptq_tokens, given.learning_rate) == (0, 2e-4)
    assert resolve({"recipe": "distill", "learning-rate": 0.5}).learning_rate == 0.5
    assert resolve({"recipe": "distill", "Train": "text.txt"}) == given
    with pytest.raises(TypeError, match="the settings must be a mapping"):
        resolve("train", {"recipe": "distill"})
    with pytest.raises(ValueError, match="add --gptq-tokens 0"):
        resolve({"recipe": "distill", "start_step": 1})


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
def test_training_starts_from_the_codes_of_the_gptq_recipe(command, tmp_path, spec):
    still = {"learning_rate": 0, "calibration_batches": 2, "spec": spec}
    command("train", **NO_DATA | still)
    solving = {"recipe": "gptq", "steps": None, "learning_rate": None, "out": tmp_path / "gptq"}
    command("train", **NO_DATA | still | solving)
    trained, solved = (
        torch.load(next(tmp_path.glob(f"{run}/checkpoints/*.ckpt")))["state_dict"]
        for run in ("run", "gptq")
    )
    key = "model.model.layers.1.mlp.down_proj.weight"
    assert not torch.equal(trained[key], solved[key])
    assert_close(qat.fake_quant(trained[key], spec), solved[key])


def test_gptq_runs_once_on_a_bounded_sample_and_not_on_resuming(command, monkeypatch):
    sizes, own = [], distill.gptq

    def gptq(model, batches, **options):
        batches = list(batches)
        sizes.append(sum(batch["input_ids"].numel() for batch in batches))
        return own(model, batches, **options)

    monkeypatch.setattr(distill, "gptq", gptq)
    for steps in (3, 4):
        command("train", **NO_DATA | {"steps": steps, "gptq_tokens": 256})
    assert sizes == [256]


def test_a_cast_that_gptq_cannot_solve_is_still_trained(command, capsys):
    result = command(
        "train", **NO_DATA, spec='{"weight": {"preset": "mxfp4", "rounding": "stochastic"}}'
    )
    assert "GPTQ: no layer has a cast that it can solve" in capsys.readouterr().err
    assert result["loss"]["qat"] != result["loss"]["direct_cast"]


def test_the_steps_have_no_dropout(inputs):
    runner = runner_of(
        inputs, recipe="distill", spec={"weight": {"format": "fp16"}}, learning_rate=0
    )
    runner.fit(module := runner.start(), quantized=True, folder=None)
    assert max(module.curve) < 1e-5
    attention = module.model.model.layers[0].self_attn
    assert attention.attention_dropout == 0.1


@pytest.mark.parametrize(("name", "rate"), [("falcon", "hidden_dropout"), ("opt", "layerdrop")])
def test_nor_have_they_in_families_that_keep_their_rates_elsewhere(inputs, name, rate):
    config = transformers.AutoConfig.for_model(name, **SIZES, vocab_size=64, **{rate: 0.9})
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.arange(8)[None]
    torch.manual_seed(0)
    with runner_of(inputs, recipe="distill").task.training_context(model):
        assert_close(model.train()(ids).logits, model.eval()(ids).logits)
    assert getattr(model.config, rate) == 0.9


def test_an_error_in_a_step_leaves_the_model_as_it_was(inputs, monkeypatch):
    runner = runner_of(inputs, recipe="distill")
    monkeypatch.setattr(runner.task, "training_loss", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.fit(module := runner.start(), quantized=True, folder=None)
    attention = module.model.model.layers[0].self_attn
    assert attention.attention_dropout == 0.1


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_distilling_with_no_data_in_another_precision(command, precision):
    loss = command("train", **NO_DATA, learning_rate=None, **{"trainer.precision": precision})[
        "loss"
    ]
    assert loss["qat"] != loss["direct_cast"]
    assert loss["qat"] == pytest.approx(loss["float"], rel=0.01)
