"""The generations that a run shows beside the float model's."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer, GenerationConfig

import qat
from qat_recipes.cli import main
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks.language import greedy


@torch.no_grad()
def most_likely(model, text, count):
    tokens = [byte + 3 for byte in text.encode()]
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[-count:]


@pytest.mark.parametrize("is_chat", [False, True])
def test_they_are_greedy_whatever_the_model_asks(command, inputs, tmp_path, monkeypatch, is_chat):
    monkeypatch.setattr(greedy, "NEW_TOKENS", 6)
    monkeypatch.setattr(ByT5Tokenizer, "decode", lambda _, tokens, **__: str(tokens))
    folder = shutil.copytree(inputs / "model", tmp_path / "model")
    GenerationConfig(do_sample=True, temperature=9.0, repetition_penalty=9.0).save_pretrained(
        folder
    )
    if is_chat:
        template = "<{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
        ByT5Tokenizer(extra_ids=0, chat_template=template).save_pretrained(folder)
    result = command("eval", model=folder, eval_prompts="a: [b]", eval_batches=1)
    model, text = AutoModelForCausalLM.from_pretrained(folder), "<a: [b]>" if is_chat else "a: [b]"
    expected = {"float": str(most_likely(model, text, 6))}
    expected["direct_cast"] = str(most_likely(qat.prepare(model, "mxfp4"), text, 6))
    assert result["generations"] == {"a: [b]": expected}


def test_a_finished_run_takes_other_prompts_without_training(flags, tmp_path, monkeypatch, capsys):
    def run(*more):
        main(["train", *flags(steps=1, eval_batches=1), *more])
        return json.loads((tmp_path / "run/result.json").read_text())

    first = run("--eval-prompts")
    assert "generations" not in first
    monkeypatch.setattr(TaskModule, "training_step", lambda *_: 1 / 0)
    prompts = ["[bold]\x1b[2J\nx", "longer than the model's context " * 3]
    second = run("--eval-prompts", *prompts)
    assert (second["loss"], list(second["generations"])) == (first["loss"], prompts)
    assert second["generations"][prompts[1]] == {"float": "", "direct_cast": "", "qat": ""}
    printed = capsys.readouterr().out
    assert r"> [bold]\x1b[2J\nx" in printed
    assert "\x1b" not in printed


def test_a_model_that_cannot_generate_is_still_scored(command, monkeypatch, capsys):
    monkeypatch.setattr(greedy, "_continued", lambda *_: 1 / 0)
    assert "generations" not in command("eval", eval_batches=1)
    assert "no generations, which failed with ZeroDivisionError" in capsys.readouterr().err
