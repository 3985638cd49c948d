"""Text and records, from files, folders and data sets."""

import bz2
import gzip
import hashlib
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer

from qat_recipes.run.config import resolve
from qat_recipes.tasks.language import sources
from qat_recipes.tasks.language.sources import Source
from qat_recipes.tasks.language.windows import Windows
from qat_recipes.tasks.registry import task_for
from support.models import llama


def stream(source, template=None, splits=("validation", "test")):
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=template)
    pieces = Source(str(source), tokenizer, splits)
    ids = [token for piece in pieces for part in (piece.text, *piece.rows) for token in part]
    return "".join("$" if i == 1 else chr(i - 3) if i > 0 else chr(~i - 3).upper() for i in ids)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def test_json_lines_and_chat_with_the_loss_on_the_replies(tmp_path):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["system", *["user", "assistant"] * 2], "vwxyz", strict=True)
    ]
    lines = [json.dumps({"text": "one"}), "", json.dumps({"messages": turns}), " "]
    (tmp_path / "data.JSONL").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    assert (
        stream(tmp_path / "data.JSONL", CHAT) == "one$S:V;U:W;A:x;U:Y;A:z;"
    )  # capitals have no loss
    with pytest.raises(ValueError, match=r"line 3: .*chat template"):
        stream(tmp_path / "data.JSONL")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "one JSON object"),
        ('{"txt": "a"}', 'must have "text"'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "needs a reply"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n' + line)
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        stream(tmp_path / "data.jsonl", CHAT)


def test_a_data_set_and_its_splits(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"set/{split}.jsonl").write_text(json.dumps({"text": split}))
    assert (stream(tmp_path / "set"), stream(f"{tmp_path / 'set'}@train")) == ("test$", "train$")
    with pytest.raises(ValueError, match="has the splits train, test"):
        stream(f"{tmp_path / 'set'}@dev")
    with pytest.raises(ValueError, match="neither a file nor a data set"):
        stream("nobody/nothing")


@pytest.mark.parametrize("source", ["books", "books/*", "books/**", "books/**/*.txt*"])
def test_a_folder_or_a_glob_is_its_files_joined(tmp_path, source):
    files = {
        "emma.txt": "\ufeffone\r\n\r\n  two",
        "more/it.txt.gz": gzip.compress(b"three\n"),
        "the_train_robbery.txt": "four",
        ".cache/a.txt": "no",
        "__MACOSX/a.txt": "no",
    }
    write(tmp_path / "books", files)
    for splits in (["train"], ["validation", "test"]):
        assert stream(tmp_path / source, splits=splits) == "one\n\n  two\nthree\nfour"


def test_no_text_is_lost_between_chunks_or_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_CHUNK", 8)
    lines = ["one two\n", "a\n", "three\n", "four five\n", "six"]
    write(tmp_path, {"whole.txt": "".join(lines)})
    write(tmp_path / "shards", {f"{n}.txt": line for n, line in enumerate(lines[:3])})
    write(tmp_path / "shards", {"3.txt": "".join(lines[3:])})
    for name in ("whole.txt", "shards"):
        assert stream(tmp_path / name) == "".join(lines)


TEXTS = [' a, "b"\n\nc', "2020-01-01", "NA", "007", "x" * 140_000]


@pytest.mark.parametrize(
    "name",
    ["a.csv", "a[1].csv.gz", "a.tsv", "a.parquet", "a.json", "a.jsonl.bz2", "saved"],
)
def test_each_format_of_records_gives_the_same_tokens(tmp_path, name):
    frame, path = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS}), tmp_path / name
    if ".csv" in name or ".tsv" in name:
        frame.to_csv(path, sep="\t" if ".tsv" in name else ",")
    elif ".json" in name:
        lines = ".jsonl" in name
        frame.to_json(path, orient="records", lines=lines, indent=0 if lines else 2)
    elif name == "saved":
        datasets.Dataset.from_pandas(frame).save_to_disk(path)
    else:
        frame.to_parquet(path)
    assert stream(path) == "$".join(TEXTS) + "$"


@pytest.mark.parametrize(
    "names",
    [
        ("wiki.train.raw", "wiki.valid.raw"),
        ("train/a.txt", "val/a.txt"),
        ("data/train-00000-of-00001.txt", "data/test-00000-of-00001.txt"),
    ],
)
def test_a_folder_of_splits_keeps_them_apart(tmp_path, names):
    write(tmp_path, {names[0]: "a\n\nb", names[1]: "c\nd", "README.md": "about"})
    assert (stream(tmp_path, splits=["train"]), stream(tmp_path)) == ("a\n\nb", "c\nd")


def test_a_data_sets_card_says_what_its_splits_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    card = "---\nconfigs:\n- config_name: x\n  data_files:\n  - split: test\n    path: b.jsonl\n---"
    files = {"README.md": card, "a.jsonl": '{"text": "a"}', "b.jsonl": '{"text": "b"}'}
    write(tmp_path / "set", files)
    assert stream(tmp_path / "set") == stream(f"{tmp_path / 'set'}:x@test") == "b$"


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"train.txt": "a", "b.txt": "b"}, "", "train.txt is named as the train split, but"),
        ({"a.jsonl": '{"text": "a"}', "make.py": "b"}, "", "make.py lies among .jsonl files"),
        ({"a.txt": "a"}, "*.md", "no file matches"),
        ({"a.txt.gz": gzip.compress(b"abc" * 99)[:-9]}, "a.txt.gz", "a.txt.gz is cut short"),
        ({"a.txt.bz2": bz2.compress(b"abc")[2:]}, "a.txt.bz2", "a.txt.bz2 is cut short or damaged"),
        ({"a.parquet": "PAR1"}, "a.parquet", "cannot read .*a.parquet"),
        ({"a.zip": "PK"}, "a.zip", "a.zip is a .zip file; unpack it"),
        ({"a.csv": "id,body\n1,a"}, "a.csv", 'line 2: a record must have "text".* It has id, body'),
        ({"a.csv": "text\na, b"}, "a.csv", "line 2: 2 cells under 1"),
        ({"a.json": '[{"text": "a"}, {"text": 1}]'}, "a.json", 'record 2: "text" must be a string'),
    ],
)
def test_what_cannot_be_read_as_it_was_meant_is_refused(tmp_path, files, source, message):
    write(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        stream(tmp_path / source)


def letters(adds_bos=True):
    """A tokenizer with a token for each letter, ^ as its BOS and $ as its EOS."""
    vocabulary = {letter: number for number, letter in enumerate("_^$abcdefgh")}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="_"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("^ $A", special_tokens=[("^", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="^", eos_token="$"
    )


@pytest.mark.parametrize(
    ("name", "text", "adds_bos", "expected"),
    [
        ("a.txt", "abcdefgh", True, ["^abc", "^def", "^gh_"]),
        ("a.txt", "abcdefgh", False, ["abcd", "efgh"]),
        ("a.csv", "text\nab\n^c\ndefg", True, ["^ab$", "^c$^", "^def", "^g$_"]),
        ("a.csv", "prompt,completion\na,b", True, ["^ab$"]),
    ],
)
def test_each_window_starts_as_the_tokenizer_starts_a_text(
    tmp_path, name, text, adds_bos, expected
):
    write(tmp_path, {name: text})
    tokenizer = letters(adds_bos)
    rows = list(Windows(Source(str(tmp_path / name), tokenizer, ()), 4, whole_only=False))
    assert ["".join(tokenizer.convert_ids_to_tokens(r["input_ids"])) for r in rows] == expected
    for row in rows:
        assert row["attention_mask"].tolist() == (row["input_ids"] != 0).tolist()
        assert (row["labels"][row["input_ids"] < 2] == -100).all()


def test_text_with_no_bos_keeps_its_digest_and_is_described(tmp_path):
    write(tmp_path, {"a.txt": "abcdefghij"})
    given = {"model": "tiny", "seq_len": 4, "train": str(tmp_path), "eval": str(tmp_path)}
    task = task_for(resolve(given))
    tokens = np.arange(ord("a"), ord("k"), dtype=np.int32) + 3
    assert task.training_data.digest == hashlib.sha256(tokens).hexdigest()
    assert task.describe_data(task.training_data) == "1 file, 10 tokens, 6 with a loss, in 2 rows"
    assert task.describe_data(task.held_out_data) == "1 file, 10 tokens, 7 with a loss, in 3 rows"


def test_the_model_is_given_the_mask_and_padding_changes_no_loss(tmp_path):
    write(tmp_path, {"a.csv": "prompt,completion\nab,cde\na,b"})
    task = task_for(resolve({"model": "tiny", "seq_len": 512, "eval": str(tmp_path / "a.csv")}))
    model, batch, seen = task.build_model(), task.collate(list(task.held_out_data)), {}
    with model.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True):
        prediction = task.predict(model, batch)
    assert (seen["attention_mask"].sum(1).tolist(), batch["labels"].shape) == ([6, 3], (2, 128))
    alone = [
        task.predict(model, {name: batch[name][[n], :size] for name in ("input_ids", "labels")})
        for n, size in enumerate((6, 3))
    ]
    torch.testing.assert_close(prediction.loss, sum(part.loss for part in alone))
    assert prediction.terms == 6


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gemma2", "llama"])
def test_a_model_folder_with_no_tokenizer_is_refused(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        task_for(resolve({"model": str(tmp_path)}))


def test_another_models_tokenizer_is_refused(inputs, tmp_path):
    for part in (llama(vocab_size=64).config, ByT5Tokenizer(extra_ids=0)):
        part.save_pretrained(tmp_path)
    task = task_for(resolve({"model": str(tmp_path), "seq_len": 8}))
    with pytest.raises(ValueError, match="has only 64 embeddings"):
        task.load_data(str(inputs / "eval.txt"), for_training=False)
