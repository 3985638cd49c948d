"""The tokenizer in a GGUF export."""

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers

import qat
from support.gguf_models import (
    TEXT,
    VOCABULARY,
    File,
    byte_level,
    check,
    exported,
    on_meta,
    qwen,
    sentencepiece,
    tiny,
)


def vocabulary(tokenizer, folder, **generation):
    model = qat.prepare(tiny("qwen3"), "mxfp4_weights")
    vars(model.generation_config).update(generation)
    keys = File(model, folder, tokenizer).keys
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): x for key, x in keys.items()}


def test_tokens_have_their_ids_and_types_and_fill_the_embedding(tmp_path):
    tokenizer = sentencepiece(transformers.GemmaTokenizer)
    spaced = min(text for text in tokenizer.get_vocab() if text.startswith("▁t"))
    tokenizer.add_tokens([AddedToken(spaced, normalized=False)])
    found, kinds = vocabulary(tokenizer, tmp_path), gguf.TokenType
    for text in ("<unk>", "<0xFF>", spaced, "<|tool|>", "two wörds"):
        assert found["tokens"].index(text) == tokenizer.convert_tokens_to_ids(text)
    assert len(set(found["tokens"])) == len(found["scores"]) == VOCABULARY > len(tokenizer)
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    assert [types[x] for x in ("<|turn|>", "<think>", "<0x0A>", spaced, found["tokens"][-1])] == [
        *(kinds.CONTROL, kinds.USER_DEFINED, kinds.BYTE, kinds.NORMAL, kinds.UNUSED)
    ]
    assert (found["model"], found["add_space_prefix"], found["add_bos_token"]) == ("llama", 0, 1)


def test_a_vocabulary_that_has_grown_does_not_take_its_sources_tokenizer(tmp_path):
    tokenizer = byte_level()
    for part in (tiny("qwen3", vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    qat.exporting.check_exportable(qat.prepare(model, "int4_weights"), "gguf")
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(ValueError, match=r"has grown.*tokenizer="):
        qat.exporting.check_exportable(model, "gguf")
    assert File(model, tmp_path / "out", tokenizer).keys["tokenizer.ggml.tokens"][-1] == "<new>"


def test_added_tokens_beyond_the_embedding_are_left_out(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_tokens([f"<image{number}>" for number in range(VOCABULARY)])
    tokens = vocabulary(tokenizer, tmp_path)["tokens"]
    assert tokens == tokenizer.convert_ids_to_tokens(range(VOCABULARY))


@pytest.mark.parametrize(
    ("build", "pre"),
    [
        (byte_level, "gpt-2"),
        (lambda: byte_level(digits=True), "smollm"),
        (lambda: qwen(transformers.Qwen2Tokenizer), "qwen2"),
        (lambda: qwen(transformers.Qwen3_5Tokenizer), "qwen35"),
    ],
)
def test_the_pre_tokenizer_follows_from_the_pipeline(build, pre, tmp_path):
    found = vocabulary(build(), tmp_path)
    assert (found["model"], found["pre"], found["add_bos_token"]) == ("gpt2", pre, False)


def test_transformers_loads_the_same_tokenizer(tmp_path):
    tokenizer = qwen(transformers.Qwen2Tokenizer)
    path = exported(qat.prepare(tiny("qwen2"), "mxfp4_weights"), tmp_path, tokenizer)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    assert loaded.encode(TEXT) == tokenizer.encode(TEXT)


def test_stop_tokens_and_named_templates(tmp_path):
    tokenizer = byte_level(adds_bos=True)
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    bos, eos, turn, tool = tokenizer.convert_tokens_to_ids(["<s>", "</s>", "<|turn|>", "<|tool|>"])
    found = vocabulary(tokenizer, tmp_path, eos_token_id=[turn, eos, tool])
    ids = [found[f"{name}_token_id"] for name in ("bos", "eos", "eot", "eom")]
    assert (ids, found["add_bos_token"]) == ([bos, eos, turn, tool], True)
    assert (found["chat_template"], found["chat_template.tool_use"]) == ("{{ 1 }}", "{{ 2 }}")
    with pytest.raises(ValueError, match="one to three tokens"):
        vocabulary(tokenizer, tmp_path, eos_token_id=[turn, tool, bos])


def test_tokenizers_that_llama_cpp_lacks_are_refused():
    model, lowercase, stripping = on_meta("qwen3", "mxfp4_weights"), byte_level(), byte_level()
    lowercase.backend_tokenizer.normalizer = normalizers.Lowercase()
    stripping.add_tokens([AddedToken("<x>", rstrip=True)])
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    for tokenizer, message in (
        (lowercase, "Lowercase"),
        (stripping, "rstrip"),
        (byte_level(r"\w+"), "knows no tokenizer"),
        (byte_level(ignore_merges=True), "ignore_merges=True"),
        (sentencepiece(transformers.LlamaTokenizer, every_split=False), "does not merge"),
        (transformers.PreTrainedTokenizerFast(tokenizer_object=words), "WordLevel"),
        (transformers.ByT5Tokenizer(), "cannot read a ByT5Tokenizer"),
        (transformers.Qwen2Tokenizer(), "no merges"),
        (None, "pass tokenizer="),
    ):
        with pytest.raises(ValueError, match=message):
            qat.exporting.check_exportable(model, runtime="llama.cpp", tokenizer=tokenizer)
    with pytest.raises(ValueError, match="the model 64; pass its own"):
        check(on_meta("qwen3", "mxfp4_weights", changes={"vocab_size": 64}))
