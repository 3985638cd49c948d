"""A model that is built empty and filled block by block is the one that transformers loads."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import qat
from qat.distributed import load_weights
from qat.model import converting, empty_model, open_weights
from support import architectures
from support.models import llama, tokens


def tensors_of(model):
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return dict(named)


def assert_loads_as_transformers_does(folder, cls):
    expected, model = cls.from_pretrained(folder, dtype=torch.float32), empty_model(folder, cls)
    assert all(x.is_meta for x in model.parameters())
    load_weights(model)
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    return model


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_family(name, tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_GROUP_BYTES", 0)
    architectures.save(architectures.build(name).bfloat16(), tmp_path)
    assert_loads_as_transformers_does(tmp_path, architectures.model_class(name))


def test_tensors_keep_their_dtypes_across_shards(tmp_path):
    model = llama().bfloat16()
    model.model.norm.weight.data = torch.rand(model.config.hidden_size)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    found = dict(open_weights(empty_model(tmp_path, type(model))))
    torch.testing.assert_close({k: found[k] for k in model.state_dict()}, model.state_dict())
    assert found["model.rotary_emb.inv_freq"].dtype == torch.float32


@pytest.mark.parametrize("difference", [0, 1])
def test_both_of_two_tied_weights_in_the_file(difference, tmp_path):
    (model := llama(tie_word_embeddings=True)).save_pretrained(tmp_path)
    stored = load_file(path := tmp_path / "model.safetensors")
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"] + difference}, path)
    loaded = assert_loads_as_transformers_does(tmp_path, type(model))
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (not difference)


def test_a_prepared_model(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    loaded = load_weights(qat.prepare(empty_model(tmp_path, type(model)), "fp8"))
    torch.testing.assert_close(loaded.state_dict(), qat.prepare(model, "fp8").state_dict())


@pytest.mark.parametrize("compacts", [False, True])
@pytest.mark.parametrize("amax", ["running", "delayed"])
def test_a_model_that_is_prepared_empty_gets_the_checkpoints_amax(amax, compacts, tmp_path):
    spec, batch = qat.Spec(qat.Cast.preset("fp8", amax=amax), "fp8"), tokens()
    qat.calibrate(model := qat.prepare(llama(), spec), [batch]).save_pretrained(tmp_path)
    loaded = qat.prepare(qat.prepare(empty_model(tmp_path, type(model))), spec)
    if compacts:
        qat.compact(loaded, tensors=open_weights(loaded).items())
    else:
        load_weights(loaded)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded.train()(**batch).loss, model.train()(**batch).loss)


def test_a_model_that_has_left_the_meta_device_is_refused(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="do not call to_empty"):
        load_weights(empty_model(tmp_path, type(model)).to_empty(device="cpu"))


def test_a_model_with_adapters(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    config, batch = peft.LoraConfig(r=4, modules_to_save=["lm_head"]), tokens()
    adapted = peft.get_peft_model(empty_model(tmp_path, type(model)), config)
    with pytest.raises(ValueError, match="give new adapters theirs"):
        load_weights(copy.deepcopy(adapted))
    for layer in (x for x in adapted.modules() if isinstance(x, peft.tuners.lora.LoraLayer)):
        layer.lora_A.to_empty(device="cpu")
        layer.lora_B.to_empty(device="cpu")
        layer.reset_lora_parameters("default", True)
    assert torch.equal(load_weights(adapted)(**batch).logits, model(**batch).logits)
    assert torch.equal(adapted.lm_head.original_module.weight, model.lm_head.weight)


def test_a_checkpoint_that_does_not_fit(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    empty, stored = empty_model(tmp_path, type(model)), load_file(tmp_path / "model.safetensors")
    del stored["model.norm.weight"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 weights .* model\.norm\.weight"):
        empty_model(tmp_path, type(model))
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        load_weights(empty)
    save_file(stored | {"model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.norm\.weight is \(3,\)"):
        load_weights(empty)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        load_weights(empty)
