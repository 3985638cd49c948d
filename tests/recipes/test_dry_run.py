"""`qat train --dry-run`."""

import gc
import json
import re
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from qat_recipes.cli import main
from qat_recipes.planning.plan import plan_for
from qat_recipes.run.config import resolve
from support import ROOT, architectures

# The shapes of Llama 3.1.
LLAMAS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
}
SMALL = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8}
OWN_TASK = """
from dataclasses import dataclass
import torch
from qat_recipes.tasks import Prediction, Settings, Task

class Plain(Task):
    def load_data(self, source, for_training):
        return list(torch.ones(8, 1024))
    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.Linear(512, 1024))
    def predict(self, model, x):
        return Prediction(model(x).square().sum(), len(x))
    def build_optimizer(self, groups, fused):
        return torch.optim.SGD(groups, 0.1, momentum=0.9)

class Selecting(Plain):
    def predict(self, model, x):
        y = model(x)
        return Prediction(y[y > 0].sum(), len(x))

@dataclass(frozen=True)
class Own(Settings):
    dry_run: bool = False

class WithTheFlag(Plain):
    settings_class = Own
    def __init__(self, settings):
        raise ValueError(f"its own dry_run is {settings.dry_run}")
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("planned", None)


def config_only(folder, **shape):
    common = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
    heads = {"num_attention_heads": shape["hidden_size"] // 128, "num_key_value_heads": 8}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(common | heads | {"dtype": "bfloat16"} | shape))
    return str(folder)


@pytest.fixture
def small(tmp_path):
    return ["--model", config_only(tmp_path / "small", **SMALL), "--seq-len", "1024"]


@pytest.fixture
def dry_run(capsys):
    def run(*flags):
        main(["train", "--dry-run", *map(str, flags)])
        return capsys.readouterr().out

    return run


def peak_in(text):
    return re.search(r"Peak: (.*?) on each device", text)[1]


def documented():
    page = (ROOT / "docs/distributed.md").read_text()
    rows = re.findall(r"(?m)^\| (\d+B) \| (\w+) \| `(.*?)` \| (.*?) \|$", page)
    assert len({row[:2] for row in rows}) == 6
    (command,) = re.findall(r"(?s)```sh\nqat train --dry-run (.*?)\n```", page)
    return [(shlex.split(command.replace("\\\n", "")), *row) for row in rows]


@pytest.mark.parametrize("row", documented(), ids=lambda row: f"{row[1]} {row[2]}")
def test_the_manuals_table_is_what_it_prints(row, dry_run, tmp_path):
    command, size, recipe, flags, peak = row
    model = config_only(tmp_path / size, **LLAMAS[size])
    text = dry_run(*command, "--model", model, "--recipe", recipe, *shlex.split(flags))
    assert peak_in(text) == peak
    assert "It fits." in text
    assert [path.name for path in tmp_path.rglob("*")] == [size, "config.json"]
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("memory", "wanted"),
    [
        (16, ["--trainer.strategy fsdp2"]),
        (6.5, ["--cpu-offload", "--trainer.devices 8", "--recipe lora"]),
    ],
)
def test_the_flags_that_it_names_fit(memory, wanted, small, dry_run):
    given = *small, "--trainer.devices", 4, "--device-memory", memory
    text = dry_run(*given)
    advice = re.findall(r"(?m)^  (--.*)\n    for (.*?) on each device", text)
    assert "It does not fit." in text
    for (flags, peak), flag in zip(advice, wanted, strict=True):
        assert flag in flags
        again = dry_run(*given, *shlex.split(flags))
        assert "It fits." in again
        assert peak_in(again) == peak


def test_it_names_a_packed_base(tmp_path, dry_run):
    model = config_only(
        tmp_path / "model", **LLAMAS["8B"] | {"num_hidden_layers": 8}, vocab_size=512
    )
    text = dry_run("--model", model, "--recipe", "lora", "--device-memory", "3.5GB")
    assert re.search(r"--cpu-offload\n.* on each host", text)
    assert "--lora-base mxfp4" in text


def peak_of_tensors(run):
    """The most that torch's allocator held."""
    gc.collect()  # or freeing an earlier test's tensors would count against this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    sizes = torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])
    return int(sizes.cumsum(0).max())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma2", {"recipe": "distill"}),
        ("qwen3_moe", {"recipe": "finetune", "activation_checkpointing": True}),
        ("llama_tied", {"recipe": "lora"}),
    ],
)
def test_it_agrees_with_a_real_run_and_its_export(name, changes, inputs, tmp_path):
    from transformers import AutoTokenizer

    model, tokenizer = tmp_path / name, AutoTokenizer.from_pretrained(inputs / "model")
    architectures.save(architectures.build(name, vocab_size=len(tokenizer)), model)
    tokenizer.save_pretrained(model)
    given = {"model": str(model), "train": str(inputs / "train.txt"), "seq_len": 128}
    given |= {"eval": str(inputs / "eval.txt"), "batch_size": 8, "steps": 2, "out": "run"}
    given |= {"calibration_batches": 1, "eval_prompts": [], **changes}
    plan = plan_for(resolve(given))
    (tmp_path / "run.json").write_text(json.dumps(given))
    measured = peak_of_tensors(lambda: main(["train", "--config", "run.json"]))
    assert plan.estimate.peak == pytest.approx(measured, rel=0.15)
    main(["export", "--run", "run", "--out", "export", "--format", plan.export.format])
    written = sum(
        x.nbytes for f in tmp_path.glob("export/*.safetensors") for x in load_file(f).values()
    )
    assert plan.export.size == written


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spec mxfp5", "mxfp5"),
        ("--rules '{nothing: null}'", "nothing"),
        ("--runtime llama.cpp --spec fp8", "GGUF"),
        ("--tensor-parallel 3 --trainer.devices 3", "heads"),
        ("--tensor-parallel 2", "must divide the number of devices"),
        ("--seq-len 200000", "seq_len must be at most"),
        ("--recipe gptq --trainer.devices 2", "runs on one device"),
        ("--recipe lora --lora-base nvfp4 --cpu-offload", "a packed base cannot be sharded"),
        ("--device-memory plenty", "must be a size in GB"),
        ("--trainer.devices auto", "trainer.devices must be a number"),
    ],
)
def test_it_raises_what_a_run_would(flags, message, small, dry_run):
    with pytest.raises(SystemExit, match=message):
        dry_run(*small, "--device-memory", 80, *shlex.split(flags))


def test_a_real_run_takes_no_device_memory_and_needs_a_tokenizer(small, dry_run):
    dry_run(*small)
    with pytest.raises(SystemExit, match="no effect without --dry-run"):
        main(["train", *small, "--device-memory", "80"])
    with pytest.raises(SystemExit, match="has no tokenizer"):
        main(["train", *small, "--train", "text.txt"])


def test_a_task_of_ones_own(tmp_path, dry_run):
    (tmp_path / "planned.py").write_text(OWN_TASK)
    text = dry_run("--recipe", "planned:Plain")
    assert re.search(r"optimizer +4.01 MiB", text)  # its one moment
    assert "Left out: activations, which need a batch of --train" in text
    assert "Left out" not in dry_run("--recipe", "planned:Plain", "--train", "any")
    assert "does not run without its weights" in dry_run(
        "--recipe", "planned:Selecting", "--train", "any"
    )
    with pytest.raises(SystemExit, match="its own dry_run is True"):
        dry_run("--recipe", "planned:WithTheFlag", "--train", "any")
