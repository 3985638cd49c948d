"""`resize_token_embeddings` of a prepared model."""

import copy

import pytest
import torch
import transformers as hf

import qat
from support.models import SIZES, VOCABULARY, family, llama, tokens

MODELS = {
    "untied": llama,
    "tied": lambda: family("gpt2")[0],
    "with a bias": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=VOCABULARY)),
}


def prepared(model):
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    rules = {name: "mxfp8" for name, module in model.named_modules() if module in ends}
    return qat.prepare(model, "mxfp4", rules)


def resized(model, size):
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


@pytest.mark.parametrize("size", [VOCABULARY - 8, VOCABULARY + 8])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_same_before_and_after_preparing(name, size):
    model = MODELS[name]().eval()
    before, after = prepared(resized(copy.deepcopy(model), size)), resized(prepared(model), size)
    assert qat.summary(after).rows == qat.summary(before).rows
    assert dict(after.named_parameters()).keys() == dict(before.named_parameters()).keys()
    ids = torch.arange(size - 8, size)[None]
    assert torch.equal(after(ids).logits, before(ids).logits)


def test_a_head_keeps_its_amax_and_stays_frozen():
    model = qat.prepare(llama(), rules={"lm_head": "fp8"}).requires_grad_(False)
    qat.calibrate(model, [tokens()])
    stored = copy.deepcopy(model.lm_head.amax_buffers)
    head = resized(model, VOCABULARY + 8).lm_head
    assert all(values.any() for values in stored.values())
    torch.testing.assert_close(head.amax_buffers, stored, rtol=0, atol=0)
    assert (head.out_features, head.weight.requires_grad) == (VOCABULARY + 8, False)


def test_a_float_head_keeps_its_reason():
    model = qat.prepare(llama(), "mxfp4")
    reason = qat.summary(model).rows[-1].reason
    assert qat.summary(resized(model, VOCABULARY + 8)).rows[-1].reason == reason


def test_a_weight_that_was_loaded_cast_takes_no_new_rows(tmp_path):
    qat.export(prepared(llama()), tmp_path / "export", "packed")
    model = qat.load(llama(), tmp_path / "export")
    resized(model, VOCABULARY)
    for size in ({"new_num_tokens": VOCABULARY + 1}, {"pad_to_multiple_of": VOCABULARY - 1}):
        with pytest.raises(ValueError, match="loaded cast"):
            model.resize_token_embeddings(**size)
    assert model.get_input_embeddings().num_embeddings == VOCABULARY
