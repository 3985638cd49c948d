"""Sharded runs build their models in parts, and give what one process gives on the same batches."""

import json

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from transformers import ByT5Tokenizer

import qat
from qat.exporting import dequantize
from qat_recipes.cli import main
from qat_recipes.run import restoring
from qat_recipes.run.checkpoints import newest_checkpoint
from qat_recipes.tasks import Prediction, Task
from qat_recipes.tasks.language import greedy, loading
from qat_recipes.tasks.language.task import LanguageTask
from support import architectures
from support.jobs import srun, stored_state

COMMON = {"steps": 2, "batch_size": 1, "learning_rate": 1e-3, "eval_batches": 3, "warmup": 0}
COMMON |= {"calibration_batches": 1, "trainer.accelerator": "cpu"}
TWO_BY_TWO = {"tensor_parallel": 2, "activation_checkpointing": True}
FSDP2 = {"trainer.strategy": "fsdp2"}
# Dropout draws by rank, and each of two ranks needs a head.
CHANGES = {
    "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "llama_tied": {"num_key_value_heads": 2},
}


def never_whole(_):
    def refuse(*_, **__):
        raise AssertionError("a rank loads the whole model")

    greedy.NEW_TOKENS, loading.load_weights = 1, refuse


def before_any_pass(rank):
    """Generate from weights that no pass has left gathered, as the harness may in a resumed run."""
    never_whole(rank)
    generations = LanguageTask.generations

    def resharded(task, model, device):
        model.reshard()
        return generations(task, model, device)

    LanguageTask.generations = resharded


def outcome(folder):
    """A run's losses, and the matrices that it ended with."""
    stored = restoring.read_weights(newest_checkpoint(folder / "checkpoints"))
    tensors = {name: restoring.whole(x) for name, x in stored.items()}
    matrices = {
        name: x.float() for name, x in tensors.items() if x.dim() > 1 and "amax" not in name
    }
    return json.loads((folder / "result.json").read_text())["loss"], matrices


def saved(family, parent):
    model = architectures.build(family, vocab_size=259, **CHANGES.get(family, {}))
    architectures.save(model, parent / family)
    ByT5Tokenizer(extra_ids=0).save_pretrained(parent / family)
    return parent / family


@pytest.fixture
def both(flags, tmp_path):
    """The outcomes of a job of several ranks, and of one process on the same batches."""

    def run(family, settings, placement, ranks, before=never_whole):
        settings = COMMON | settings | {"model": saved(family, tmp_path)}
        arguments = ["train", "--debug", *flags(**settings, **placement)]
        statuses, logs = srun(arguments, tmp_path, nodes=1, tasks=ranks, before=before)
        assert statuses == [0] * ranks, "\n".join(logs)
        batches = {"trainer.accumulate_grad_batches": ranks // placement.get("tensor_parallel", 1)}
        if settings.get("recipe") == "gptq":
            batches = {}
        main(["train", *flags(**settings | batches, out=tmp_path / "alone")])
        return outcome(tmp_path / "run"), outcome(tmp_path / "alone")

    return run


def assert_same_training(found, alone, scores=("float", "direct_cast", "qat")):
    for stage in scores:
        assert found[0][stage] == pytest.approx(alone[0][stage], rel=1e-4), stage
    # Each step moves a weight by about the rate.
    torch.testing.assert_close(found[1], alone[1], rtol=0, atol=COMMON["learning_rate"] / 10)


def test_two_by_two_ranks_in_mxfp4(both, tmp_path):
    found, alone = both("llama", {"spec": "mxfp4"}, TWO_BY_TWO, 4)
    assert_same_training(found, alone)
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    served = dequantize(tmp_path / "out").model.layers.state_dict(prefix="model.model.layers.")
    for name in (name for name in found[1] if ".layers." in name):
        assert torch.equal(served[name], qat.fake_quant(found[1][name], "mxfp4"))


def test_two_by_two_ranks_distill_in_nvfp4(both):
    settings = {"spec": "nvfp4", "recipe": "distill", "gptq_tokens": 64}
    # A stored amax decays with each batch that a process takes, so the last score has other scales.
    assert_same_training(*both("qwen3", settings, TWO_BY_TWO, 4), ("float", "direct_cast"))


@pytest.mark.parametrize(
    ("family", "settings", "placement"),
    [
        ("qwen3_moe", {"recipe": "distill"}, {"cpu_offload": True}),
        ("gpt2", {"recipe": "pretrain", "control": False}, FSDP2),
        ("gemma2", {"recipe": "lora", "eval_dtype": "bf16"}, FSDP2),
        ("llama_tied", {"recipe": "lora", "distill_weight": 1, "generated_share": 0}, TWO_BY_TWO),
    ],
)
def test_two_ranks(family, settings, placement, both):
    assert_same_training(*both(family, settings | {"spec": "mxfp8"}, placement, 2))


def test_gptq_has_the_weights_of_one_process(both):
    idle = dict.fromkeys(("steps", "learning_rate", "warmup"))
    found, alone = both("llama", {"recipe": "gptq", "spec": "nvfp4"} | idle, FSDP2, 2)
    torch.testing.assert_close(found, alone, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "tiny"])  # built in parts, and whole
def test_one_offloaded_device_pretrains(family, flags, tmp_path):
    settings = COMMON | {"spec": "{weight: mxfp8}", "pretrain_steps": 1, "control": True}
    settings["model"] = "tiny" if family == "tiny" else saved(family, tmp_path)
    arguments = ["train", *flags(**settings, cpu_offload=True)]
    statuses, logs = srun(arguments, tmp_path, nodes=1, before=never_whole)
    assert statuses == [0], logs
    main(["train", *flags(**settings, out=tmp_path / "alone")])
    found, alone = outcome(tmp_path / "run"), outcome(tmp_path / "alone")
    assert_same_training(found, alone, alone[0])


def test_adapters_generate_from_shards(both, tmp_path):
    both("llama", {"recipe": "lora", "spec": "mxfp8"}, {"cpu_offload": True}, 1, before_any_pass)
    found, alone = (
        json.loads((tmp_path / name / "result.json").read_text()) for name in ("run", "alone")
    )
    assert found.get("generations") == alone["generations"]


class Normalized(Task):
    """Regression through a batch norm, whose statistics differ from batch to batch."""

    def load_data(self, source, for_training):
        return torch.randn(16, 32) + 3 * torch.randn(16, 1)

    def build_model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(32, momentum=0.5), torch.nn.Linear(32, 1))

    def predict(self, model, x):
        return Prediction((model(x)[:, 0] - x[:, 0]).square().sum(), len(x))


def test_batch_norms_end_with_the_statistics_that_ddp_gives(flags, tmp_path):
    settings = COMMON | {"recipe": f"{__name__}:Normalized", "batch_size": 4, "spec": "mxfp8"}
    settings |= {"model": None, "seq_len": None}
    ends = []
    for strategy in ("fsdp2", "ddp"):
        out = tmp_path / strategy
        arguments = ["train", *flags(**settings, **{"trainer.strategy": strategy}, out=out)]
        statuses, logs = srun(arguments, tmp_path, nodes=1, tasks=2, before=never_whole)
        assert statuses == [0, 0], logs
        ends.append((outcome(out)[0], stored_state(newest_checkpoint(out / "checkpoints"))))
    torch.testing.assert_close(*ends, rtol=1e-5, atol=1e-5)


def test_a_model_with_no_blocks_is_refused_before_it_is_scored(command, tmp_path):
    settings = {"recipe": f"{__name__}:Normalized", "model": None, "seq_len": None}
    with pytest.raises(SystemExit, match="this Sequential has none"):
        command("train", **settings, activation_checkpointing=True)
    assert not (tmp_path / "run").exists()


def test_lightnings_own_strategy_resumes_adapters(flags, tmp_path):
    settings = COMMON | {"model": saved("llama", tmp_path), "recipe": "lora", "checkpoint_every": 1}
    settings |= {"spec": "{weight: mxfp8}", "trainer.callbacks": "{class_path: support.jobs.Fault}"}
    own = {"class_path": "ModelParallelStrategy", "init_args": {"tensor_parallel_size": 2}}
    arguments = ["train", *flags(**settings, **{"trainer.strategy": json.dumps(own)})]
    for fault, expected in (("1 1 raise", [1, 1]), ("0 0 raise", [0, 0])):
        statuses, logs = srun(arguments, tmp_path, 1, 2, never_whole, FAULT=fault)
        assert statuses == expected, logs
    main(["train", *flags(**settings, out=tmp_path / "alone")])
    assert_same_training(outcome(tmp_path / "run"), outcome(tmp_path / "alone"))


class Split(ModelParallelStrategy):
    """Its arguments do not say that it splits each layer."""

    def __init__(self):
        super().__init__(data_parallel_size=1, tensor_parallel_size=2)


def test_a_strategy_that_hides_its_tensor_parallelism_is_refused(flags, tmp_path):
    strategy = {"trainer.strategy": json.dumps({"class_path": f"{__name__}.Split"})}
    statuses, logs = srun(["train", *flags(**COMMON, **strategy)], tmp_path, 1, 2, never_whole)
    assert statuses == [1, 1]
    assert "give tensor_parallel_size in its init_args" in logs[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tensor_parallel": 2}, "must divide the number of devices, 1"),
        ({"cpu_offload": True, "trainer.strategy": "ddp"}, "cpu_offload needs trainer.strategy"),
        (
            {"cpu_offload": True, "trainer.strategy": "{class_path: ModelParallelStrategy}"},
            "cpu_offload needs trainer.strategy",
        ),
    ],
)
def test_flags_that_do_not_agree(given, message, command):
    with pytest.raises(SystemExit, match=message):
        command("train", **given)
