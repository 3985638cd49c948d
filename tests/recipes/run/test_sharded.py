"""Sharded runs build their models in parts, and give what one process gives on the same batches."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import ByT5Tokenizer

from qat_recipes.cli import main
from qat_recipes.tasks.language import greedy, loading
from support import architectures
from support.jobs import srun

COMMON = {"steps": 2, "batch_size": 1, "learning_rate": 1e-3, "eval_batches": 3}
COMMON |= {"calibration_batches": 1, "trainer.accelerator": "cpu"}
TWO_BY_TWO = {"tensor_parallel": 2, "activation_checkpointing": True}
FSDP2 = {"trainer.strategy": "fsdp2"}


def saved(family, folder):
    architectures.save(architectures.build(family, vocab_size=259), folder / family)
    ByT5Tokenizer(extra_ids=0).save_pretrained(folder / family)
    return folder / family


def never_whole(_):
    def refuse(*_, **__):
        raise AssertionError("a rank loads the whole model")

    greedy.NEW_TOKENS, loading.load_weights = 1, refuse


@pytest.fixture
def both(command, flags, tmp_path):
    """The results of a job of several ranks, and of one process on the same global batch."""

    def run(settings, placement, ranks):
        settings = COMMON | settings
        arguments = ["train", "--debug", *flags(**settings, **placement)]
        statuses, logs = srun(arguments, tmp_path, nodes=1, tasks=ranks, before=never_whole)
        assert statuses == [0] * ranks, "\n".join(logs)
        batches = {"trainer.accumulate_grad_batches": ranks // placement.get("tensor_parallel", 1)}
        if settings.get("recipe") == "gptq":
            batches = {"calibration_batches": ranks}
        alone = command("train", **settings | batches, out=tmp_path / "alone")
        return json.loads((tmp_path / "run/result.json").read_text()), alone

    return run


def exported(tmp_path, run):
    out = tmp_path / f"{run}-export"
    main(["export", "--run", str(tmp_path / run), "--out", str(out), "--format", "packed"])
    return load_file(out / "packed.safetensors")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"spec": "mxfp4"}),
        ("qwen3", {"spec": "nvfp4", "recipe": "distill", "gptq_tokens": 64}),
        (
            "llama_tied",
            {"spec": "mxfp4", "recipe": "lora", "distill_weight": 1.0, "generated_share": 0},
        ),
    ],
)
def test_two_by_two_ranks(family, settings, both, tmp_path):
    found, alone = both(settings | {"model": saved(family, tmp_path)}, TWO_BY_TWO, 4)
    print(found["loss"], alone["loss"], file=sys.__stdout__)
    assert found["loss"] == pytest.approx(alone["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "placement"),
    [
        ("qwen3_moe", {"recipe": "distill", "spec": "mxfp8"}, {"cpu_offload": True}),
        ("gpt2", {"recipe": "pretrain", "spec": "mxfp8"}, FSDP2),
        ("gemma2", {"recipe": "lora", "spec": "mxfp8", "eval_dtype": "bf16"}, FSDP2),
        ("qwen2", {"spec": "fp8", "control": True, "eval_dtype": "bf16"}, FSDP2),
    ],
)
def test_two_ranks(family, settings, placement, both, tmp_path):
    found, alone = both(settings | {"model": saved(family, tmp_path)}, placement, 2)
    print(found["loss"], alone["loss"], file=sys.__stdout__)
    assert found["loss"]["float"] == alone["loss"]["float"]
    assert found["loss"] == pytest.approx(alone["loss"], rel=1e-3)


def test_gptq_has_the_codes_of_one_process(both, tmp_path):
    settings = {"recipe": "gptq", "model": saved("llama", tmp_path), "spec": "nvfp4"}
    found, alone = both(settings | {"steps": None, "learning_rate": None}, FSDP2, 2)
    print(found["loss"], alone["loss"], file=sys.__stdout__)
    torch.testing.assert_close(
        exported(tmp_path, "run"), exported(tmp_path, "alone"), rtol=0, atol=0
    )
