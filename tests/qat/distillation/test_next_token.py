"""The loss that is taken in chunks is the model's own."""

import peft
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import qat
from qat.distillation import next_token, next_token_losses
from support import architectures
from support.models import llama, tokens


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(next_token, "CHUNK", 5)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def rows_given_to_head(model):
    seen = []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][..., 0].numel()))
    return seen


@pytest.mark.parametrize("name", ["llama_tied", "gemma2", "cohere", "granite", "gpt2", "mixtral"])
def test_it_is_the_loss_of_transformers(name):
    model, ids = architectures.build(name).float(), architectures.batch(name)["input_ids"]
    labels = ids.clone()
    labels[0, :7] = -100
    expected = model(input_ids=ids, labels=labels).loss
    seen = rows_given_to_head(model)
    found = next_token_losses(model, {"input_ids": ids, "labels": labels})
    loss = found.losses.sum() / (found.labels != -100).sum()
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))
    assert max(seen) == 5


def test_only_some_positions():
    model, batch = llama().eval(), {"input_ids": tokens()["input_ids"]}
    positions = torch.tensor([0, 3, 13])
    every = next_token_losses(model, batch).losses.flatten()
    assert_close(next_token_losses(model, batch, positions=positions).losses, every[positions])


@pytest.mark.parametrize(("spec", "in_chunks"), [("mxfp4", True), ("nvfp4", False), ("fp8", False)])
def test_a_cast_head_gives_what_it_gives_whole(spec, in_chunks):
    model, ids = qat.prepare(llama(), rules={"lm_head": spec}), tokens()["input_ids"]
    qat.calibrate(model, [ids]).eval()
    logits = model(ids).logits[:, :-1]
    expected = functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none")
    seen = rows_given_to_head(model)
    assert_close(next_token_losses(model, {"input_ids": ids}).losses[:, :-1], expected)
    assert max(seen) == (5 if in_chunks else ids.numel())


def test_a_batch_may_name_the_cache():
    model, batch = llama().eval(), tokens()
    found = next_token_losses(model, {**batch, "use_cache": False}).losses
    assert torch.equal(found, next_token_losses(model, batch).losses)


def test_positions_that_the_model_adds_are_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    batch = {"input_ids": tokens()["input_ids"][:, :10]}  # the labels fill their chunks
    with pytest.raises(ValueError, match=r"\(2, 14\) positions for \(2, 10\) labels"):
        next_token_losses(peft.get_peft_model(llama(), config), batch)
