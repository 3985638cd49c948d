"""`Distiller` on each kind of model, against losses that are written out, and in each trainer."""

import copy

import lightning
import peft
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.testing import assert_close

import qat
from qat.distillation import Distiller, divergence
from support.models import SIZES, VOCABULARY, family, llama, mlp, tokens


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def drifted(model):
    """A copy in eval mode whose weights have all moved."""
    other = copy.deepcopy(model).eval()
    for weight in other.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return other


def kl(target, own):
    return kl_divergence(Categorical(logits=target), Categorical(logits=own))


def relative(own, target):
    return (own - target).square().sum(-1) / target.square().sum(-1)


def padded():
    batch = tokens()
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    return {"input_ids": batch["input_ids"], "attention_mask": mask}, mask.bool()


def test_a_language_model_leaves_out_padding_and_prompts_and_adds_its_task(monkeypatch):
    monkeypatch.setattr(divergence, "CHUNK", 4)
    teacher, (batch, real), sizes = llama().eval(), padded(), []
    student, labels = drifted(teacher), batch["input_ids"].clone()
    labels[0, :3] = -100
    distiller = Distiller(teacher, weight=0.5, task_weight=2)
    head = student.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, y: sizes.append(y.shape[:-1].numel())):
        losses = distiller.losses(
            student, batch | {"labels": labels}, task_rows=torch.tensor([True, False])
        )
    counted = real[:, :-1] & (labels[:, 1:] != -100)
    own, target = (model(**batch).logits[:, :-1] for model in (student, teacher))
    task = nn.functional.cross_entropy(own[0], labels[0, 1:], reduction="sum") / 15
    expected = 0.5 * kl(target, own)[counted].mean() + 2 * task
    assert (losses.terms, max(sizes)) == (15, 4)
    assert_close(losses.total, expected)
    weights = list(student.parameters())
    assert_close(*(torch.autograd.grad(loss, weights) for loss in (losses.total, expected)))


@pytest.mark.parametrize("log1p", [False, True])
def test_named_blocks_are_matched_token_by_token(log1p):
    teacher, batch = llama(num_hidden_layers=3).eval(), tokens()
    student = drifted(teacher)
    options = {"hidden": "model.layers.[01]*", "hidden_weight": 3, "hidden_log1p": log1p}
    losses = Distiller(teacher, **options).losses(student, batch)
    own, target = (
        torch.stack(model(**batch, output_hidden_states=True).hidden_states[1:3])
        for model in (student, teacher)
    )
    errors = relative(own, target)
    assert_close(losses.hidden, (errors.log1p() if log1p else errors).mean())
    assert_close(losses.total, losses.divergence + 3 * losses.hidden)


@pytest.mark.parametrize("name", ["vit", "resnet", "bert", "t5"])
def test_a_hugging_face_model_needs_no_settings(name):
    teacher, batch = family(name)
    if "input_ids" in batch:
        batch["labels"] = batch["labels"].masked_fill(torch.arange(12) >= 9, -100)
    student = drifted(teacher.eval())
    losses = Distiller(teacher, task_weight=1, hidden_weight=1).losses(student, batch)
    own, target = student(**batch), teacher(**batch)
    assert_close(losses.divergence, kl(target.logits, own.logits)[batch["labels"] != -100].mean())
    assert_close(losses.task, own.loss)
    assert losses.hidden > 0


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification", None])
def test_a_text_classifier_has_its_problems_loss_and_no_padding_in_its_states(problem):
    config = transformers.BertConfig(
        **SIZES, vocab_size=VOCABULARY, num_labels=12, problem_type=problem
    )
    teacher, (batch, real) = transformers.BertForSequenceClassification(config).eval(), padded()
    student = drifted(teacher)
    losses = Distiller(teacher, hidden_weight=1).losses(student, batch)
    own, target = (model(**batch, output_hidden_states=True) for model in (student, teacher))
    expected = {
        "regression": (own.logits - target.logits).square(),
        "multi_label_classification": kl_divergence(
            Bernoulli(logits=target.logits), Bernoulli(logits=own.logits)
        ),
        None: kl(target.logits, own.logits),
    }
    assert_close(losses.divergence, expected[problem].mean())
    errors = relative(*(torch.stack(output.hidden_states[1:]) for output in (own, target)))
    assert_close(losses.hidden, errors[:, real].mean())


def test_a_timm_resnet_is_matched_by_example_and_its_teacher_keeps_its_statistics():
    teacher, x = timm.create_model("test_resnet", num_classes=5).eval(), torch.randn(3, 3, 32, 32)
    student = drifted(teacher)
    distiller = Distiller(teacher.train(), "kl", hidden="conv1", hidden_weight=1)
    losses = distiller.losses(student, x)
    assert_close(losses.divergence, kl(teacher.eval()(x), student(x)).mean())
    assert_close(
        losses.hidden, relative(*(m.conv1(x).flatten(1) for m in (student, teacher))).mean()
    )
    assert_close(distiller.teacher.state_dict(), teacher.state_dict(), rtol=0, atol=0)


def test_the_teacher_of_a_prepared_model_is_in_float_and_follows_its_dtype():
    model, x = mlp(), torch.randn(4, 32)
    target, inner = model(x), model[0](x)
    qat.prepare(model, "mxfp4")
    distiller = Distiller(model, "mse", hidden="0", hidden_weight=1)
    losses = distiller.losses(model, x)
    assert_close(losses.divergence, nn.functional.mse_loss(model(x), target))
    assert_close(losses.hidden, relative(model[0](x), inner).mean())  # before the in-place ReLU
    assert distiller(model.bfloat16(), x.bfloat16()) > 0


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_adapters_need_no_copy_of_the_model(targets):
    base, batch = llama().eval(), tokens()
    with_copy = Distiller(base, hidden_weight=1)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = qat.prepare(peft.get_peft_model(base, config), "mxfp4").train()
    next(weight for weight in model.parameters() if weight.requires_grad).requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found, expected = (d(model, batch) for d in (Distiller(None, hidden_weight=1), with_copy))
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(loss, trained) for loss in (found, expected)))
    assert [weight for weight in model.parameters() if weight.requires_grad] == trained
    assert all(module.training for module in model.modules())


def test_a_compiled_model_has_the_same_loss_at_every_step():
    teacher = llama(num_hidden_layers=1).eval()
    student, distiller = drifted(teacher), Distiller(teacher)
    compiled = torch.compile(student, backend="eager")
    for batch in (tokens(), tokens()):
        assert_close(distiller(compiled, batch), distiller(student, batch))


def calling_the_student():
    model = mlp()
    forward = model.forward
    model.forward = lambda x: forward(x)
    return Distiller(model, "mse")(model, torch.ones(1, 32))


def under_reentrant_checkpointing():
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return Distiller(model, hidden="*.mlp", hidden_weight=1)(model, tokens())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Distiller(mlp()), "loss must say what the outputs of Sequential are"),
        (lambda: Distiller(mlp(), "kl", hidden_weight=1), "hidden_weight needs hidden"),
        (lambda: Distiller(mlp(), "kl", hidden="0"), "no effect without hidden_weight"),
        (lambda: Distiller(mlp(), "kl", hidden="9", hidden_weight=1), "in hidden matches no"),
        (lambda: Distiller(m := nn.Linear(2, 1), "kl")(m, torch.ones(3, 2)), "two classes"),
        (lambda: Distiller(m := mlp(), "kl", task_weight=1)(m, torch.ones(32)), "task_weight"),
        (lambda: Distiller(m := mlp(), "kl", copy=False)(m, torch.ones(32)), "its own teacher"),
        (lambda: Distiller(None)(llama(), tokens()), "must be a PeftModel"),
        (lambda: Distiller(m := llama())(nn.Sequential(m), tokens()), "in no wrapper"),
        (calling_the_student, "the teacher calls the model that is trained"),
        (under_reentrant_checkpointing, "use_reentrant=False"),
    ],
)
def test_what_would_teach_nothing_is_refused(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.distiller = Distiller(self.net, "mse")

    def training_step(self, batch, _):
        return self.distiller(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-4)


def test_under_lightning_the_teacher_stays_float_and_out_of_checkpoints(tmp_path):
    module, x = Module(), torch.randn(8, 32)
    before = copy.deepcopy(module.net)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=40,
        barebones=True,
        callbacks=[qat.lightning.QATCallback("mxfp4")],
    )
    trainer.fit(module, torch.utils.data.DataLoader([x] * 40, None))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert all(key.startswith("net.") for key in torch.load(tmp_path / "last.ckpt")["state_dict"])
    assert torch.equal(module.distiller.teacher(x), before(x))
    assert module.distiller(module.net, x) < module.distiller(qat.prepare(before, "mxfp4"), x) / 2


@pytest.mark.parametrize("kind", ["causal", "classifier", "sft"])
def test_a_hugging_face_trainers_step_is_that_of_one_large_batch(kind, tmp_path):
    import datasets
    import trl

    rows = torch.randint(3, VOCABULARY, (4, 12))
    batch = {"input_ids": rows, "labels": rows.masked_fill(torch.ones(4, 12).tril(2) > 0, -100)}
    model, base, arguments, more = llama(), transformers.Trainer, transformers.TrainingArguments, {}
    if kind == "classifier":
        model, batch = family("vit")
    elif kind == "sft":
        base, arguments = trl.SFTTrainer, trl.SFTConfig
        more = {"processing_class": transformers.ByT5Tokenizer(extra_ids=0)}
    distiller = Distiller(drifted(model), task_weight=0.5, hidden_weight=1)
    expected = qat.prepare(copy.deepcopy(model), "mxfp8")
    distiller(expected, batch).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

    class Distilling(qat.transformers.DistillationMixin, base):
        pass

    step = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    step |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False}
    data = datasets.Dataset.from_dict(batch)
    trainer = Distilling(
        model,
        arguments(tmp_path, use_cpu=True, save_strategy="no", report_to=[], **step),
        train_dataset=data if kind == "sft" else data.with_format("torch"),
        callbacks=[qat.transformers.QATCallback("mxfp8")],
        distiller=distiller,
        **more,
    )
    trainer.train()
    assert_close(model.state_dict(), expected.state_dict())
    assert not qat.quantized_layers(distiller.teacher)
