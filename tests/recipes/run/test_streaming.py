"""`qat export` builds no whole language model, and writes the files that one would give."""

import re
import resource
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from qat_recipes.cli import main
from qat_recipes.run import restoring
from qat_recipes.run.runner import Runner
from qat_recipes.run.streaming import Streamed
from support import architectures, gguf_models
from support.jobs import srun, stored_state

LORA = {"recipe": "lora", "lora_rank": 2}
CPU = ["--trainer.accelerator", "cpu"]


def saved(name, folder):
    architectures.save(architectures.build(name, vocab_size=259), folder / "model")
    ByT5Tokenizer(extra_ids=0).save_pretrained(folder / "model")
    return folder / "model"


def assert_same_files(found, expected):
    names = sorted(path.name for path in expected.iterdir())
    assert sorted(path.name for path in found.iterdir()) == names
    for name in names:
        if name == "packed.safetensors":  # whose metadata has no fixed order
            pair = (load_file(folder / name) for folder in (found, expected))
            torch.testing.assert_close(*pair, rtol=0, atol=0)
        else:
            assert (found / name).read_bytes() == (expected / name).read_bytes(), name


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Run `qat export` with and without a whole model, compare, and return the folder."""

    def export(*flags):
        streamed, whole = tmp_path / "streamed/out", tmp_path / "whole/out"
        with monkeypatch.context() as patch:
            patch.delattr(Runner, "build")
            main(["export", *map(str, flags), "--out", str(streamed)])
        with monkeypatch.context() as patch:
            patch.setattr(Streamed, "of", lambda _: None)
            main(["export", *map(str, flags), "--out", str(whole)])
        assert_same_files(streamed, whole)
        return streamed

    return export


@pytest.mark.parametrize(
    ("name", "settings", "format"),
    [
        ("llama_tied", {"spec": "nvfp4", "kv_cache": "fp8"}, "compressed-tensors"),
        ("gemma3", {"spec": "fp8_weights", "recipe": "pretrain"}, "compressed-tensors"),
        ("gpt2", {"spec": "nvfp4", "trainer.precision": "bf16-true", **LORA}, "packed"),
        ("qwen3_moe", {"spec": "int4_weights", **LORA}, "compressed-tensors"),
        ("qwen3", {"rules": "{'*.o_proj': null}", "lora_base": "nvfp4", **LORA}, "packed"),
    ],
)
def test_a_run(name, settings, format, command, exported, tmp_path):
    small = {"steps": 2, "batch_size": 1, "seq_len": 8, "eval_batches": 1, "calibration_batches": 1}
    command("train", model=saved(name, tmp_path), **small, **settings)
    exported("--run", tmp_path / "run", "--format", format)


def test_a_run_whose_model_is_gone_and_an_evaluation(command, exported, tmp_path):
    model = saved("llama_tied", tmp_path)
    command("eval", model=model, steps=None, learning_rate=None, train=None, out=tmp_path / "eval")
    exported("--run", tmp_path / "eval")
    command("train", model=model, steps=1, smoothing=0)
    (model / "model.safetensors").unlink()
    exported("--run", tmp_path / "run")


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_a_direct_cast_and_then_one_of_that_export(name, exported, tmp_path):
    folder = exported("--model", saved(name, tmp_path), "--spec", "mxfp4_weights")
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    exported("--model", folder.rename(tmp_path / "cast"), "--format", "packed")


def test_a_direct_cast_to_gguf(exported, tmp_path):
    for part in (gguf_models.tiny("qwen3_moe").bfloat16(), gguf_models.byte_level()):
        part.save_pretrained(tmp_path / "model")
    exported("--model", tmp_path / "model", "--spec", "nvfp4_weights", "--format", "gguf")


def test_a_sharded_checkpoint_gives_its_extra_state_and_leaves_its_optimizer(tmp_path, monkeypatch):
    state = {"weight": torch.rand(3), "_extra_state": {"parts": [torch.rand(2), torch.rand(1)]}}
    stored = {"state_dict": state, "optimizer_0": {"state": {"weight": {"mean": torch.rand(3)}}}}
    dcp.save(stored, checkpoint_id=tmp_path, no_dist=True)
    calls, load = Counter(), restoring.load_data
    monkeypatch.setattr(restoring, "load_data", lambda x: calls.update(["read"]) or load(x))
    torch.testing.assert_close(stored_state(tmp_path), state)
    assert calls["read"] == 3


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the limit is Linux's")
def test_a_checkpoint_that_is_larger_than_memory_is_mapped(tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(2**24)}}, path := tmp_path / "step-1.ckpt")
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**24, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="unable to mmap"):
            torch.load(path, weights_only=True, mmap=True)
        assert restoring.read_weights(path)["weight"][-1] == 1
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_a_direct_cast_is_calibrated_on_sharded_ranks(inputs, tmp_path):
    flags = ["export", "--model", str(inputs / "model"), "--train", str(inputs / "train.txt")]
    flags += ["--seq-len", "16", "--batch-size", "1", "--spec", "fp8", *CPU]
    out, one = tmp_path / "sharded/out", tmp_path / "one/out"
    statuses, logs = srun([*flags, "--out", str(out)], tmp_path, 2)
    assert statuses == [1, 1]
    assert "add --trainer.strategy fsdp2" in logs[0]

    sharding = ["--calibration-batches", "1", "--trainer.strategy", "fsdp2"]
    statuses, logs = srun([*flags, *sharding, "--out", str(out)], tmp_path, 2)
    assert statuses == [0, 0], logs
    assert list(out.parent.iterdir()) == [out]
    main([*flags, "--calibration-batches", "2", "--out", str(one)])
    assert_same_files(out, one)
