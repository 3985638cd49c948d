"""An export keeps the tensors, names, dtypes and files of the checkpoint that it came from."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qat
from support import architectures
from support.models import llama

DRAFT_HEAD = {"mtp.layers.0.mlp.up_proj.weight": torch.ones(384, 256, dtype=torch.bfloat16)}


def saved(model, folder, extra=()):
    architectures.save(model, folder)
    tensors = load_file(folder / "model.safetensors") | dict(extra)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return tensors


def load(folder, cls=transformers.AutoModelForCausalLM, **options):
    return cls.from_pretrained(folder, use_kernels=False, **options)


def exported(model, folder, spec="fp8_weights", rules=None, **options):
    qat.export(qat.prepare(model, spec, rules), folder, **options)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "llama4"])
def test_a_multimodal_model_that_was_loaded_for_text_in_fp32_is_exported_whole(tmp_path, name):
    extra = DRAFT_HEAD if name == "qwen3_5" else {}
    source = saved(architectures.build(name), tmp_path / "source", extra)
    for file in ("preprocessor_config.json", "LICENSE", "README.md", "optimizer.pt"):
        (tmp_path / "source" / file).write_text("{}")
    model = load(tmp_path / "source", dtype=torch.float32)
    stored = exported(model, tmp_path / "out", "mxfp4_weights")

    coded = {key.removesuffix("_packed") for key in stored if key.endswith("_packed")}
    kept = {key: x for key, x in source.items() if key not in coded and "experts.d" not in key}
    kept = {key: x for key, x in kept.items() if "experts.g" not in key}
    assert coded
    assert any("vis" in key for key in kept)
    torch.testing.assert_close({key: stored[key] for key in kept}, kept, rtol=0, atol=0)
    files = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"preprocessor_config.json", "LICENSE", "README.source.md"} <= files
    assert "optimizer.pt" not in files

    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == [architectures.model_class(name).__name__]
    ids = architectures.batch(name)["input_ids"]
    expected = qat.prepare(load(tmp_path / "source"), "mxfp4_weights")(ids).logits
    for cls in (transformers.AutoModelForCausalLM, architectures.model_class(name)):
        assert torch.equal(load(tmp_path / "out", cls)(input_ids=ids).logits, expected)


def test_trained_values_replace_the_sources_even_where_it_stores_a_tied_copy(tmp_path):
    model = llama(tie_word_embeddings=True).half()
    saved(model, tmp_path / "source", {"lm_head.weight": model.lm_head.weight.detach().clone()})
    model = load(tmp_path / "source", dtype=torch.float32)
    model.lm_head.weight.data.fill_(3)
    stored = exported(model, tmp_path / "out")
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        assert stored[key].dtype == torch.float16
        assert (stored[key] == 3).all()
    assert load(tmp_path / "out").dtype == torch.float16

    model.model.norm.weight.data.fill_(1e5)
    with pytest.raises(ValueError, match=r"model\.norm\.weight: it overflows"):
        qat.export(model, tmp_path / "out")


def test_another_model_inherits_no_tensors(tmp_path):
    saved(llama(), tmp_path, DRAFT_HEAD)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    for model in (
        transformers.AutoModelForCausalLM.from_config(config),
        load(tmp_path, num_hidden_layers=1),
        load(tmp_path, transformers.AutoModelForSequenceClassification),
    ):
        floats = {k for k in exported(model, tmp_path / "out") if not k.endswith("scale")}
        assert floats == model.state_dict().keys()


def test_a_layer_that_was_cut_out_does_not_come_back_from_the_source(tmp_path):
    saved(llama(), tmp_path)
    model = load(tmp_path)
    del model.model.layers[1]
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\."):
        exported(model, tmp_path / "out", runtime="vllm")


def test_a_sharded_source_whose_names_have_no_prefix(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path, max_shard_size="20KB")
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path)
    model, ids = load(tmp_path), torch.arange(8)[None]
    stored = exported(model, tmp_path / "out", tokenizer=transformers.ByT5Tokenizer())
    assert {"norm.weight", "layers.1.mlp.up_proj.weight_scale"} <= stored.keys()
    assert not (tmp_path / "out/model.safetensors.index.json").exists()
    torch.testing.assert_close(load(tmp_path / "out")(ids).logits, model(ids).logits)


def test_the_sources_tokenizer_files_do_not_override_another_tokenizer(tmp_path):
    saved(llama(), tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    exported(load(tmp_path), tmp_path / "same")
    assert (tmp_path / "same/special_tokens_map.json").exists()
    exported(
        load(tmp_path), tmp_path / "out", tokenizer=transformers.ByT5Tokenizer(eos_token="<e>")
    )
    assert not (tmp_path / "out/special_tokens_map.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<e>"


def test_a_grown_vocabulary_needs_its_own_tokenizer(tmp_path):
    saved(llama(), tmp_path)
    (model := load(tmp_path)).resize_token_embeddings(72)
    with pytest.raises(ValueError, match="grown from 64 to 72"):
        exported(model, tmp_path / "out")
    stored = exported(model, tmp_path / "out", tokenizer=transformers.ByT5Tokenizer())
    assert len(stored["lm_head.weight"]) == 72


def test_a_source_that_is_gone_is_reported(tmp_path):
    saved(llama(), tmp_path / "source")
    model = load(tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    with pytest.warns(UserWarning, match="none of its other tensors and files"):
        exported(model, tmp_path / "out", tokenizer=transformers.ByT5Tokenizer())
