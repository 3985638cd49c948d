"""What `qat.calibrate` counts, and what it leaves alone."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from support.models import VOCABULARY, family, llama

LENGTHS = [12, 3, 7]
PAD = 1
STORED = Cast.preset("fp8", amax="running")
SPEC = Spec(STORED, "mxfp8", output=STORED)


def stored(model):
    return {name: x.clone() for name, x in model.state_dict().items() if name.endswith("amax")}


def rows(lengths=LENGTHS):
    return [torch.randint(PAD + 1, VOCABULARY, (length,)) for length in lengths]


def padded(rows, side="right", value=PAD):
    return nn.utils.rnn.pad_sequence(rows, True, value, side)


def batch_of(rows, side="right"):
    ids = padded(rows, side)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def prepared(model, spec=SPEC, attention=Spec(STORED, STORED, output=STORED)):  # noqa: B008
    with torch.no_grad():
        model.get_input_embeddings().weight[PAD, :3] = torch.tensor([9.0, -7, 5])
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    return qat.prepare(model, spec, attention=attention)


def assert_same_amax(model, batch, unpadded, forward=None):
    expected = stored(qat.calibrate(copy.deepcopy(model), unpadded))
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    assert_close(stored(qat.calibrate(model, [batch], forward)), expected, rtol=1e-4, atol=0)
    assert len(passes) == 1  # as on every other rank


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "bert", "mixtral", "gpt_oss"])
def test_padding_does_not_count(name, side):
    model, examples = prepared(family(name)[0]), rows()
    batch = batch_of(examples, side)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_amax(model, batch, [row[None] for row in examples])


@pytest.mark.parametrize("way", ["encoding", "tuple", "renamed", "not passed on", "empty row"])
def test_the_mask_is_found_however_it_comes(way):
    model, examples = prepared(llama(), "nvfp4", "nvfp4"), rows()
    batch, forward = batch_of(examples), None
    if way == "encoding":
        batch = hf.BatchEncoding(batch)
    elif way == "tuple":
        batch = tuple(batch.values())
    elif way == "renamed":
        batch = list(batch.values())
        forward = lambda pair: model(pair[0], attention_mask=pair[1].bool())  # noqa: E731
    elif way == "not passed on":
        forward = lambda batch: model(batch["input_ids"])  # noqa: E731
    else:
        batch = batch_of([examples[0][:0], *examples])
    assert_same_amax(model, batch, [row[None] for row in examples], forward)


def encoder_decoder(name):
    if name == "t5":
        return prepared(family("t5")[0])
    if name == "bart":
        sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
        sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
        config = hf.BartConfig(vocab_size=VOCABULARY, d_model=32, **sizes)
        return prepared(hf.BartForConditionalGeneration(config))
    config = hf.SwitchTransformersConfig(
        vocab_size=VOCABULARY,
        d_model=32,
        d_ff=64,
        d_kv=8,
        num_heads=4,
        num_layers=2,
        num_sparse_encoder_layers=1,
        num_experts=4,
        num_decoder_layers=2,
        num_sparse_decoder_layers=1,
        decoder_start_token_id=0,
    )
    return prepared(hf.SwitchTransformersForConditionalGeneration(config), attention=None)


@pytest.mark.parametrize("name", ["t5", "bart", "switch"])
@pytest.mark.parametrize("lengths", [[2, 12, 5], [2, 6, 5], [12, 12, 12]], ids=str)
@pytest.mark.parametrize("by_labels", [False, True])
def test_an_encoder_and_its_decoder_each_have_their_own_padding(name, lengths, by_labels):
    sources, targets = rows(), rows(lengths)
    batch, key = batch_of(sources), "labels" if by_labels else "decoder_input_ids"
    batch[key] = padded(targets, value=-100 if by_labels else PAD)
    if not by_labels:
        batch["decoder_attention_mask"] = batch[key] != PAD
    unpadded = [{"input_ids": s[None], key: t[None]} for s, t in zip(sources, targets, strict=True)]
    assert_same_amax(encoder_decoder(name), batch, unpadded)


def test_padding_that_a_model_has_zeroed_stays_zero():
    config = hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2)
    model, examples = hf.MambaForCausalLM(config), rows()
    model = qat.prepare(model, None, {"*.in_proj": "fp8", "*.out_proj": "fp8"})
    assert_same_amax(model, batch_of(examples, "left"), [row[None] for row in examples])


def test_a_batch_of_padding_alone_adds_nothing():
    model, batch = prepared(llama(), "nvfp4", None), batch_of(rows([2]))
    filler = {"input_ids": torch.full((2, 9), PAD), "attention_mask": torch.zeros(2, 9).long()}
    expected = stored(qat.calibrate(model, [batch]))
    assert_close(stored(qat.calibrate(model, [batch, filler])), expected, rtol=0, atol=0)


def test_a_compiled_model_ignores_padding_too():
    model, examples = prepared(llama(), "nvfp4", None), rows()
    expected = stored(qat.calibrate(model, [row[None] for row in examples]))
    qat.calibrate(torch.compile(model, backend="eager"), [batch_of(examples)])
    assert_close(stored(model), expected, rtol=1e-4, atol=0)


def test_the_model_is_left_without_hooks_after_an_error():
    model, batch = prepared(llama(), "mxfp8", "fp8").eval(), batch_of(rows())
    before = model(**batch).logits
    with pytest.raises(IndexError):
        qat.calibrate(model, [batch | {"input_ids": batch["input_ids"] + VOCABULARY}])
    assert torch.equal(model(**batch).logits, before)


@pytest.mark.parametrize("source", ["running", "delayed"])
def test_what_the_backward_pass_stored_is_kept(source):
    layer = qat.prepare(nn.Linear(32, 8), Spec.preset("fp8_pretrain", amax=source))
    for scale in (5.0, 2.0):
        layer(torch.full((4, 32), scale, requires_grad=True)).mul(scale).sum().backward()
    before = {name: x for name, x in stored(layer).items() if "grad" in name}
    assert len(before) == 4
    assert all(x.any() for x in before.values())
    after = stored(qat.calibrate(layer, [torch.ones(4, 32)]))
    assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert after["input_amax"].max() == 1
