import json
from pydoc_data.topics import topics

import pytest
import torch

from qat_recipes.cli import main
from qat_recipes.run import precision
from qat_recipes.tasks.language import greedy
from support.models import llama


@pytest.fixture(autouse=True)
def _fp32_on_any_device(monkeypatch):
    monkeypatch.setattr(precision, "has_bf16", lambda _: False)


@pytest.fixture(autouse=True)
def _short_generations(monkeypatch):
    monkeypatch.setattr(greedy, "NEW_TOKENS", 1)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A small model with dropout, and two texts."""
    from transformers import ByT5Tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("inputs"), ByT5Tokenizer(extra_ids=0)
    torch.manual_seed(0)
    llama(
        vocab_size=len(tokenizer), attention_dropout=0.1, max_position_embeddings=64
    ).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "train.txt").write_text(topics["types"][:5000], encoding="utf-8")
    (folder / "eval.txt").write_text(topics["function"][:500], encoding="utf-8")
    return folder


@pytest.fixture
def flags(inputs, tmp_path):
    def build(**changes):
        paths = {
            "model": inputs / "model",
            "train": inputs / "train.txt",
            "eval": inputs / "eval.txt",
            "out": tmp_path / "run",
        }
        settings = (
            paths | {"steps": 6, "batch_size": 4, "seq_len": 32, "learning_rate": 0.01} | changes
        )
        given = {
            name.replace("_", "-") if "." not in name else name: v
            for name, v in settings.items()
            if v is not None
        }
        return [part for name, value in given.items() for part in (f"--{name}", str(value))]

    return build


@pytest.fixture
def command(flags, tmp_path):
    """Run `qat NAME` in this process, and return its result file."""

    def run(name, **changes):
        main([name, *flags(**changes)])
        return json.loads((changes.get("out", tmp_path / "run") / "result.json").read_text())

    return run
