"""The text that a model writes for itself."""

import json

import pytest
import tokenizers
import torch
import transformers

import qat
from qat.distillation import generate_text, sampling
from support.models import family, llama

WORDS = [f"word{a}{b}" for a in "abcdef" for b in "abcdefghij"]
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{{ '<s> assistant ' if add_generation_prompt }}"
)


def tokenizer_of(template=None, bos=False):
    names = ["<s>", "</s>", "user", "assistant", *WORDS]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "user")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("name", "bos"), [("llama", True), ("gpt2", False), ("mamba", False)])
def test_texts_fill_their_length_from_varied_first_tokens(name, bos, tmp_path):
    (model, _), tokenizer, calls = family(name), tokenizer_of(bos=bos), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, x: calls.append(x[0])):
        records = generate_text(model, tokenizer, 16, 10, path=tmp_path / "text.jsonl")
    rows = [tokenizer(record["text"]).input_ids for record in records]
    assert [len(row) for row in rows] == [10] * 16
    assert all(token > 1 for row in rows for token in row[bos:])
    assert len({row[bos] for row in rows}) > 10
    assert (calls[0][:, 0] == 0).all() == bos
    assert {call.shape for call in calls[1:]} == {(16, 1)}  # in one batch, with a cache
    assert list(map(json.loads, (tmp_path / "text.jsonl").read_text().splitlines())) == records
    assert model.training


def test_tokens_are_drawn_with_the_models_own_probabilities():
    model, tokenizer = llama(), tokenizer_of()
    model.generation_config.update(repetition_penalty=50.0, do_sample=True, temperature=0.1)
    logits = torch.full((64,), -50.0)
    logits[4:7] = torch.tensor([0.6, 0.3, 0.1]).log()
    model.lm_head.register_forward_hook(lambda _, __, y: logits.expand_as(y))
    words = [w for r in generate_text(model, tokenizer, 64, 16) for w in r["text"].split()[1:]]
    shares = [words.count(word) / len(words) for word in WORDS[:3]]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.04)


def test_a_sample_depends_on_its_seed_and_number_alone():
    model, tokenizer = llama(initializer_range=0.3), tokenizer_of(TEMPLATE)
    whole = generate_text(model, tokenizer, 6, 32)
    qat.prepare(model, "mxfp4")
    assert generate_text(model, tokenizer, 4, 32, start=2, batch_size=1) == whole[2:]
    assert not any(record in whole for record in generate_text(model, tokenizer, 6, 32, seed=1))


def test_a_batch_that_does_not_fit_is_halved():
    model, tokenizer = llama(), tokenizer_of()
    expected = generate_text(model, tokenizer, 5, 8)

    def run_out(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.lm_head.register_forward_pre_hook(run_out)
    assert generate_text(model, tokenizer, 5, 8) == expected


def test_a_chat_model_writes_both_sides_within_the_length():
    tokenizer = tokenizer_of(TEMPLATE)
    records = generate_text(llama(), tokenizer, 12, 128)
    talks = [record["messages"] for record in records if "messages" in record]
    assert (len(talks), len(records)) == (9, 12)
    assert max(map(len, talks)) >= 4
    assert len({messages[0]["content"].split()[0] for messages in talks}) > 6
    for messages in talks:
        assert [m["role"] for m in messages] == ["user", "assistant"] * (len(messages) // 2)
        assert all(m["content"] and "s>" not in m["content"] for m in messages)
        assert len(tokenizer.apply_chat_template(messages)["input_ids"]) <= 128


def test_samples_that_loop_are_written_again():
    model, tokenizer = llama(), tokenizer_of()
    stuck = torch.zeros(64).index_fill(0, torch.tensor(9), 99)
    rows = torch.tensor([True, False, False, False])

    def loop(_, __, logits):
        return logits + stuck * rows[:, None, None] if len(logits) == 4 else logits

    with model.lm_head.register_forward_hook(loop):
        records = generate_text(model, tokenizer, 4, 24)
    assert [len(set(record["text"].split())) > 10 for record in records] == [True] * 4
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + stuck)
    with pytest.raises(ValueError, match="is blank or loops"):
        generate_text(model, tokenizer, 1, 12)
    assert sampling.is_degenerate([1, 2], " \n")


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {"chat_share": 0.5}, "has a chat template"),
        (TEMPLATE, {"length": 12}, "a conversation does not fit in 12 tokens"),
        (None, {"length": 10**6}, "length"),
    ],
)
def test_bad_settings_are_refused(template, options, message):
    with pytest.raises(ValueError, match=message):
        generate_text(llama(), tokenizer_of(template), 2, **options)
