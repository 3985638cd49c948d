"""The distillation loss, against each model's own logits and hidden states."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from qat.distillation import divergence
from qat_recipes.run.config import resolve
from qat_recipes.tasks.registry import task_for
from support.models import SIZES, VOCABULARY, llama, tokens

MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}
# Each family's settings, and whether its logits can be had a few positions at a time.
FAMILIES = {
    "falcon_h1": (MAMBA | {"lm_head_multiplier": 0.04}, True),
    "cohere": ({}, True),
    "granite": ({"logits_scaling": 8.0}, True),
    "hyperclovax": ({"logits_scaling": 0.25}, False),
    "recurrent_gemma": ({"lru_width": 32, "block_types": ["recurrent", "attention"]}, False),
}


@pytest.fixture
def loss_of(inputs):
    torch.manual_seed(0)

    def loss(student, teacher, batch, hidden_weight=0):
        settings = {"model": str(inputs / "model"), "hidden_weight": hidden_weight}
        task = task_for(resolve({"recipe": "distill"}, settings))
        task.distiller = task.distiller_of(teacher)
        return task.training_loss(student.eval(), batch)

    return loss


@pytest.mark.parametrize("name", FAMILIES)
def test_the_divergence_is_that_of_the_models_own_logits(name, loss_of, monkeypatch):
    monkeypatch.setattr(divergence, "CHUNK", 5)
    (changes, in_chunks), batch, sizes = FAMILIES[name], tokens(), []
    shape = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **shape, **changes)
    student, teacher = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    for model in (student, teacher):
        model.get_output_embeddings().weight.data *= 50
    head = student.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, y: sizes.append(y.shape[:-1].numel())):
        loss, terms = loss_of(student, teacher, batch)
    own, target = (
        model(batch["input_ids"], use_cache=False).logits[:, :-1].log_softmax(-1)
        for model in (student, teacher)
    )
    expected = (target.exp() * (target - own)).sum(-1).mean()
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, head.weight) for value in (loss, expected)))
    assert (terms, max(sizes)) == (22, 5 if in_chunks else 24)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_the_loss_of_its_rows_weighed_by_their_labels(side, loss_of):
    student, teacher, rows = llama(), llama(), []
    for length, prompt in ((5, 3), (16, 2)):
        ids = torch.randint(VOCABULARY, (length,))
        labels = ids.masked_fill(torch.arange(length) < prompt, -100)
        rows.append({"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)})
    padded = {
        name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, fill, side)
        for name, fill in (("input_ids", 0), ("labels", -100), ("attention_mask", 0))
    }
    short, long = (
        loss_of(student, teacher, {name: row[name][None] for name in ("input_ids", "labels")}, 2)[0]
        for row in rows
    )
    loss, terms = loss_of(student, teacher, padded, 2)
    assert terms == 16
    assert_close(loss, (2 * short + 14 * long) / 16)
