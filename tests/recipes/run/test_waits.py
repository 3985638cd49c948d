"""Between logs, a step leaves the device to work. `support.waits` shows that with no GPU."""

import json
import math

import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import qat
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.stopping import DivergedError
from qat_recipes.tasks import Task
from qat_recipes.tasks.language.inputs import PLAIN_ATTENTION, model_inputs, step_inputs
from qat_recipes.tasks.language.task import LanguageTask
from qat_recipes.tasks.registry import task_for
from support.models import SIZES, VOCABULARY
from support.waits import recording_waits


@pytest.mark.parametrize(
    "wait",
    [
        *(lambda x: x.sum().item(), lambda x: bool(x[0]), lambda x: x.tolist(), lambda x: x.cpu()),
        *(lambda x: x[x > 0], lambda x: x.unique(), lambda x: torch.equal(x, x)),
        *(lambda x: x.to("cpu"), lambda x: torch.tensor([1.0])[None].to(x)),
        *(lambda x: torch.tensor(1, device=x.device), lambda x: x.numpy()),
    ],
)
def test_the_record_shows_each_kind_of_wait(wait):
    x = torch.ones(32)
    with recording_waits() as found:
        qat.fake_quant(x * torch.tensor(2.0).item(), "nvfp4")
        assert not found
        wait(x)
    assert found


@pytest.fixture
def runner_of(inputs, tmp_path):
    pairs = [{"prompt": "ab" * (1 + n % 3), "completion": "c" * (1 + n)} for n in range(9)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    ratings = [f"{n},{n % 3}|7,{n % 5}" for n in range(9)]
    (tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating", *ratings]))
    for shade in (0, 255):
        (tmp_path / f"images/{shade}").mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(tmp_path / f"images/{shade}/a.png")
    text = {"model": str(inputs / "model"), "seq_len": 32, "train": str(inputs / "train.txt")}
    data = {
        "image": {"train": str(tmp_path / "images"), "image_size": 8},
        "recommender": {"train": str(tmp_path / "ratings.csv"), "table_rows": 16},
    }

    def build(recipe, *settings, padded=False):
        given = data.get(recipe, text) | ({"train": str(tmp_path / "chat.jsonl")} if padded else {})
        given |= {"recipe": recipe, "eval": given["train"], "batch_size": 2, "pretrain_steps": 0}
        return Runner(task_for(resolve(given, *settings)))

    return build


def waits_by_step(runner, monkeypatch):
    """Loading is left to a worker, so all that is recorded is the step's, or Lightning's."""
    module, steps = runner.start(), ["before"]

    def count(self, batch, index):
        steps.append(index // self.trainer.accumulate_grad_batches + 1)

    monkeypatch.setattr(TaskModule, "on_train_batch_start", count)
    with recording_waits(lambda: steps[-1]) as found:
        runner.fit(module, True, None, "with a bar")
    return found


MIXED = {"precision": "bf16-mixed", "accumulate_grad_batches": 2}


@pytest.mark.parametrize(
    ("recipe", "spec", "trainer", "padded"),
    [
        ("finetune", "nvfp4", {}, False),
        ("finetune", "fp8", MIXED, True),
        ("distill", "mxfp4", {}, False),
        ("distill", "nvfp4", MIXED, True),
        ("lora", "nvfp4", MIXED, False),
        ("pretrain", "nvfp4_pretrain", MIXED, False),
        ("image", "fp8", MIXED, False),
        ("recommender", "mxfp4", MIXED, False),
    ],
    ids=str,
)
def test_no_step_waits_between_logs(runner_of, monkeypatch, recipe, spec, trainer, padded):
    settings = {"spec": spec, "steps": 4, "loader_workers": 1, "trainer": trainer}
    found = waits_by_step(runner_of(recipe, settings, padded=padded), monkeypatch)
    assert [wait for wait in found if wait[0] in (2, 3)] == []
    assert any(step == 4 for step, *_ in found)  # the losses are read at the end


def test_nor_does_weighing_by_a_count_that_is_on_the_device(runner_of, monkeypatch):
    runner = runner_of("lora", {"steps": 3, "loader_workers": 1, "trainer": MIXED}, padded=True)
    own = LanguageTask.training_loss

    def with_tensor(self, model, batch):
        return own(self, model, batch)[0], (batch["labels"] > 0).sum()

    monkeypatch.setattr(runner.task, "training_loss", with_tensor.__get__(runner.task))
    assert [wait for wait in waits_by_step(runner, monkeypatch) if wait[0] == 2] == []


def test_no_stage_ends_by_copying_weights_or_moments_to_the_cpu(runner_of):
    runner = runner_of("image", {"steps": 1})
    module = runner.start()
    with recording_waits() as found:
        runner.fit(module, True, None)
        assert not module.trainer.optimizers[0].state
        runner.score(module)
    assert [wait for wait in found if wait[1] == "cpu"] == []


def test_a_loss_that_is_read_late_names_its_own_step(runner_of, monkeypatch):
    trainer = {"log_every_n_steps": 5, "accumulate_grad_batches": 2}
    runner, taken = runner_of("image", {"steps": 20, "trainer": trainer}), []

    def spoil_the_sixth(model, batch):
        taken.append(batch)
        loss, terms = Task.training_loss(runner.task, model, batch)
        return loss + (math.inf if len(taken) == 6 else 0), terms

    monkeypatch.setattr(runner.task, "training_loss", spoil_the_sixth)
    with pytest.raises(DivergedError, match="the loss of step 3 is"):
        runner.fit(module := runner.start(), True, None)
    assert (len(taken), len(module.curve), module.curve[-1]) == (10, 6, math.inf)


def test_the_bar_shows_the_loss(runner_of, capsys):
    runner = runner_of("image", {"steps": 2})
    runner.fit(runner.start(), True, None, "QAT")
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize("name", PLAIN_ATTENTION)
def test_a_steps_inputs_give_the_same_bits_with_no_wait(name):
    shape = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}
    shape |= {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    eager = {"attn_implementation": "eager"}
    for window, options, length in (
        *((12, {}, 12), (12, {}, 7), (12, eager, 12), (12, eager, 7)),
        *((4, {}, 12), (4, {}, 7)),
    ):
        config = transformers.AutoConfig.for_model(name, **shape, sliding_window=window)
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
        mask = (torch.arange(12) < torch.tensor([[12], [length]])).long()
        batch = {"input_ids": torch.randint(VOCABULARY, (2, 12)), "attention_mask": mask}
        batch["is_padded"] = length < 12
        with recording_waits() as found:
            logits = model.eval()(**step_inputs(model, batch)).logits
        assert_close(logits, model(**model_inputs(batch)).logits, rtol=0, atol=0)
        if not options and (window == 12 or length == 12):
            assert [wait for wait in found if "masking_utils" in wait[2]] == []


def test_a_subclass_with_its_own_loss_gets_the_batch_as_it_was(runner_of):
    task = runner_of("finetune").task

    class Own(type(task)):
        def predict(self, model, batch):
            return model(**batch)

    rows = [task.training_data[0]]
    assert set(Own(task.settings).collate(rows)) == set(rows[0]) < set(task.collate(rows))
