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


def test_experts_that_were_replaced_do_not_come_back(tmp_path):
    saved(architectures.build("qwen3_moe"), tmp_path)
    stored = exported(load(tmp_path, mlp_only_layers=[0]), tmp_path / "out")
    assert {key.split(".")[2] for key in stored if "experts" in key} == {"1"}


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


def test_a_source_that_was_saved_while_prepared_passes_on_no_amax(tmp_path):
    model = qat.prepare(llama(), "fp8", kv_cache="fp8")
    qat.calibrate(model, [torch.arange(8)[None]])
    direct = load_file(qat.export(model, tmp_path / "direct") / "model.safetensors")
    model.save_pretrained(tmp_path / "source")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "source")
    folder = qat.export(qat.prepare(load(tmp_path / "source")), tmp_path / "out")
    assert load_file(folder / "model.safetensors").keys() == direct.keys()


@pytest.mark.parametrize("name", ["llama_tied", "gemma3"])
def test_the_config_unties_a_head_that_was_given_its_own_weight(tmp_path, name):
    saved(architectures.build(name), tmp_path / "source")
    model = qat.prepare(load(tmp_path / "source"), "fp8_weights")
    for is_tied in (True, False):
        config = transformers.AutoConfig.from_pretrained(qat.export(model, tmp_path / "out"))
        assert config.tie_word_embeddings == config.get_text_config().tie_word_embeddings == is_tied
        assert torch.equal(load(tmp_path / "out").lm_head.weight, model.lm_head.weight)
        model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())


def test_a_text_model_is_exported_alone_if_its_towers_cannot_be_read(tmp_path):
    torch.save(saved(architectures.build("qwen3_5"), tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="only the language model"):
        exported(load(tmp_path), tmp_path / "out", runtime="vllm")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == ["Qwen3_5ForCausalLM"]
    assert not load(tmp_path / "out", output_loading_info=True)[1]["missing_keys"]


def test_a_processors_chat_template_is_replaced_only_by_another(tmp_path):
    architectures.save(architectures.build("llava"), tmp_path)
    tokenizer = transformers.Qwen2Tokenizer({"a": 0, "b": 1}, [])
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer)
    processor.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "released"}')
    model = load(tmp_path, transformers.AutoModelForImageTextToText)
    tokenizer.pad_token, processor.chat_template = "a", "new"
    qat.export(qat.prepare(model, "fp8_weights"), tmp_path / "out", tokenizer=tokenizer)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == "released"
    processor.tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    qat.export(model, tmp_path / "out", tokenizer=processor)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == "new"


def test_an_export_can_replace_its_own_source_or_lie_within_it(tmp_path):
    saved(llama(), tmp_path)
    for _ in range(2):
        exported(load(tmp_path), out := tmp_path / "8_bit")
    assert not (out / "8_bit").exists()

    (out / "notes.txt").write_text("mine")
    qat.export(qat.prepare(qat.exporting.dequantize(out)), out)
    exported(load(tmp_path), out)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_source_with_no_tokenizer_gives_the_export_no_empty_one(tmp_path):
    architectures.save(architectures.build("qwen3"), tmp_path)
    with pytest.warns(UserWarning, match="has no tokenizer to export"):
        exported(load(tmp_path), tmp_path / "out")
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_an_embedding_is_checked_for_nan_with_no_temporary_of_its_size(tmp_path):
    saved(llama(vocab_size=2**15, tie_word_embeddings=True).bfloat16(), tmp_path)
    model = qat.prepare(load(tmp_path, dtype=torch.float32), "fp8_weights")
    with torch.profiler.profile(profile_memory=True) as profile:
        qat.export(model, tmp_path / "out", runtime="vllm")
    sizes = [x.self_cpu_memory_usage for x in profile.events() if x.name.startswith("aten::")]
    large = sum(size for size in sizes if size >= model.lm_head.weight.numel())
    assert large == 0.5 * model.lm_head.weight.nbytes  # its copy in bf16

    model.lm_head.weight.data[5, 5] = torch.nan
    with pytest.raises(ValueError, match="NaN or Inf"):
        qat.export(model, tmp_path / "out", runtime="vllm")


def test_a_head_of_its_own_is_refused_where_vllm_would_take_the_embedding():
    model = qat.prepare(architectures.build("gemma2"), "fp8_weights")
    qat.exporting.check_exportable(model)
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    with pytest.raises(ValueError, match=r"takes the embedding.*runtime='transformers'"):
        qat.exporting.check_exportable(model)
    qat.exporting.check_exportable(model, runtime="transformers")
