"""Jobs that torchrun and srun start, that lose a rank, and that resume on other devices."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from qat_recipes import ranks
from qat_recipes.cli import main
from qat_recipes.run import identity, sharded_checkpoints
from qat_recipes.run.accumulation import StepSplit
from qat_recipes.run.checkpoints import saved_steps
from qat_recipes.run.trainer import make_trainer
from qat_recipes.tasks import Settings
from qat_recipes.tasks.language import greedy
from qat_recipes.tasks.language.tokens import Tokens
from support import architectures, environment
from support.jobs import free_port, srun
from support.models import llama

COMMON = {
    "spec": "{weight: mxfp8}",
    "smoothing": 0,
    "learning_rate": 0.002,
    "checkpoint_every": 1,
    "eval_batches": 2,
    "trainer.accelerator": "cpu",
    "trainer.callbacks": "[{class_path: support.jobs.Fault}]",
}
FSDP2 = {"trainer.strategy": "fsdp2"}
TASK = {"SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_NODELIST": "127.0.0.1", "SLURM_JOB_ID": 7}
TASK |= {"SLURM_PROCID": 3, "SLURM_NODEID": 1, "SLURM_LOCALID": 1}
WORKER = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 4, "GROUP_WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
WORKER |= {"RANK": 0, "GROUP_RANK": 0, "LOCAL_RANK": 0}


def saved(model, folder):
    model.save_pretrained(folder)
    alphabet = sorted(ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({token: number for number, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def dense(tmp_path):
    """With no dropout, whose draws depend on the rank."""
    torch.manual_seed(0)
    model = llama(vocab_size=259, hidden_size=128, intermediate_size=128, tie_word_embeddings=True)
    return COMMON | {"model": saved(model, tmp_path / "dense")}


def loud(rank):
    """Say what this rank does of the work that only one should."""
    greedy.NEW_TOKENS, sharded_checkpoints._FILE_BYTES = 1, 2**16
    for owner, name in ((Tokens, "read"), (identity, "model_digest")):
        setattr(owner, name, partial(_say_and_call, name, getattr(owner, name)))


def _say_and_call(name, function, *arguments):
    print(f"<{name}>", file=sys.stderr)
    return function(*arguments)


def test_two_torchrun_nodes_of_experts_are_killed_resume_on_three_and_export(
    command, flags, tmp_path
):
    model = saved(architectures.build("mixtral", vocab_size=259), tmp_path / "experts")
    settings = COMMON | {"model": model, "steps": 4, "batch_size": 3, "spec": "{weight: mxfp4}"}
    arguments = ["train", *flags(**settings, **FSDP2)]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, FAULT="1 2 kill")
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={n}", "-m", "qat_recipes", *arguments], env=variables
        )
        for n in range(2)
    ]
    try:
        assert all(node.wait(600) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [2]

    statuses, logs = srun(arguments, tmp_path, nodes=3, before=loud, FAULT="0 0 raise")
    assert statuses == [0] * 3, logs
    assert "<read>" not in "".join(logs)  # the first job's tokens are still there
    settings |= {"trainer.accumulate_grad_batches": 2, "out": tmp_path / "unbroken"}
    losses = json.loads((tmp_path / "run/result.json").read_text())["loss"]
    assert losses == pytest.approx(command("train", **settings)["loss"], rel=2e-3)
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert loaded(torch.arange(8)[None]).logits.isfinite().all()


def test_a_run_goes_from_one_device_to_shards_and_back(
    command, flags, dense, tmp_path, monkeypatch
):
    settings = dense | {"batch_size": 1, "trainer.accumulate_grad_batches": 4}
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    monkeypatch.setenv("FAULT", "0 1 raise")
    with pytest.raises(MemoryError):
        command("train", **settings)
    monkeypatch.delenv("FAULT")

    # Three ranks take the four batches in two rounds, with two fillers.
    arguments = ["train", *flags(**settings, **FSDP2)]
    statuses, logs = srun(arguments, tmp_path, 3, before=loud, FAULT="2 3 raise")
    assert statuses == [1] * 3
    assert ["rank 2 has failed" in log for log in logs] == [True, True, False], logs
    counts = [(log.count("<read>"), log.count("<model_digest>")) for log in logs]
    assert counts == [(2, 1), (0, 0), (0, 0)]
    assert saved_steps(tmp_path / "run/checkpoints")[3].is_dir()

    arguments = ["train", *flags(**settings, tensor_parallel=2)]
    statuses, logs = srun(arguments, tmp_path, 1, 2, FAULT="1 4 kill")
    assert (statuses, list(saved_steps(tmp_path / "run/checkpoints"))) == ([1, -9], [4]), logs

    statuses, logs = srun(["train", *flags(**settings)], tmp_path, 1, 2, FAULT="0 5 kill")
    assert statuses == [-9, 1], logs
    assert saved_steps(tmp_path / "run/checkpoints")[5].is_file()
    monkeypatch.setenv("FAULT", "0 4 raise")  # no step is taken again
    resumed = command("train", **settings)
    assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=1e-5)
    assert resumed["loss"]["direct_cast"] - resumed["loss"]["qat"] > 0.01  # far above that margin


def dies_in_the_third_save(rank):
    save = torch.save

    def saving(value, file, *arguments, **options):
        if rank == 1 and "step-3" in _open_files():
            os._exit(9)
        return save(value, file, *arguments, **options)

    torch.save = saving


def _open_files():
    with os.scandir("/proc/self/fd") as entries:
        return " ".join(os.path.realpath(entry) for entry in entries)


def test_8_bit_state_is_resharded_and_a_broken_save_leaves_the_last(
    command, flags, dense, tmp_path, monkeypatch
):
    pytest.importorskip("torchao")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling its step would take a minute
    settings = dense | {"optimizer": "adamw8bit"}
    arguments = ["train", *flags(**settings, **FSDP2)]
    statuses, logs = srun(arguments, tmp_path, 2, before=dies_in_the_third_save)
    assert statuses == [1, 9], logs
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step-*")] == ["step-2.ckpt"]
    statuses, logs = srun(arguments, tmp_path, 3, FAULT="0 4 kill")
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [4], logs
    resumed = command("train", **settings)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-6.ckpt"]
    settings |= {"trainer.accumulate_grad_batches": 2, "out": tmp_path / "unbroken"}
    assert resumed["loss"] == pytest.approx(command("train", **settings)["loss"], rel=1e-3)


def test_a_sharded_teacher_writes_what_a_whole_one_does(command, flags, dense, tmp_path):
    settings = dense | {"recipe": "distill", "train": None, "steps": 1, "calibration_batches": 1}
    settings |= {"gptq_tokens": 0, "seq_len": 16}
    statuses, logs = srun(["train", *flags(**settings, **FSDP2)], tmp_path, 2, before=loud)
    assert (statuses, "<read>" in logs[1]) == ([0, 0], False), logs
    command("train", **settings, batch_size=8, out=tmp_path / "whole")
    sharded, whole = ((tmp_path / x / "generated.jsonl").read_text() for x in ("run", "whole"))
    assert (sharded, whole.count("\n")) == (whole, 8)


def on_its_own_disk(folder, rank):
    ranks.files._PATIENCE = 0.5
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))


def test_a_node_that_does_not_see_the_folder_says_so(flags, tmp_path):
    before = partial(on_its_own_disk, tmp_path)
    statuses, logs = srun(["train", *flags(out=None)], tmp_path, 2, before=before)
    assert statuses == [1, 1]
    assert "a file system that all nodes share" in logs[1]


def second_is_stuck(rank):
    if rank == 1:
        ranks.are_several = lambda: time.sleep(3600)


def test_a_bad_flag_on_the_first_rank_ends_one_that_is_stuck(tmp_path):
    statuses, logs = srun(["export"], tmp_path, 2, before=second_is_stuck)
    assert statuses == [1, 1]
    assert ("runs as one process" in logs[0], "rank 0 has failed" in logs[1]) == (True, True)


def trainer_of(given):
    return make_trainer(Settings(trainer={"accelerator": "cpu", **given}))


@pytest.fixture
def set_variables(monkeypatch):
    def change(variables):
        monkeypatch.setattr(os, "environ", environment(**variables))

    return change


@pytest.mark.parametrize(
    ("variables", "size", "rank"),
    [
        (TASK, 4, 3),
        (WORKER, 4, 0),
        (TASK | WORKER, 4, 0),  # srun torchrun
        (TASK | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": 0}, 4, 3),
        (TASK | {"ENVIRONMENT": "BATCH"}, 1, 0),  # the script itself
        (TASK | {"SLURM_PTY_PORT": 1}, 1, 0),
    ],
)
def test_the_launcher_gives_the_devices(set_variables, variables, size, rank):
    set_variables(variables)
    trainer = trainer_of({})
    assert (trainer.world_size, trainer.global_rank) == (size, rank)
    assert ranks.is_main_process() == (rank == 0)
    set_variables({})
    trainer_of({"devices": 2})  # Lightning keeps the rank in a global


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        (TASK, {"devices": 1}, "trainer.devices is 1, but srun started 2"),
        (WORKER, {"devices": 2, "num_nodes": 1}, "trainer.num_nodes is 1, but torchrun"),
        (TASK | {"SLURM_PROCID": 1}, {}, "one --ntasks-per-node"),
        (WORKER | {"LOCAL_WORLD_SIZE": 3}, {}, "one --nproc-per-node"),
    ],
)
def test_what_contradicts_the_launcher_is_refused(set_variables, variables, given, message):
    set_variables(variables)
    with pytest.raises(ValueError, match=message):
        trainer_of(given)


def test_any_ranks_take_each_example_of_a_step_once():
    for batches, size, count in product(range(1, 7), range(1, 5), range(1, 10)):
        split = StepSplit.of(batches, size, count)
        second = product(range(count), range(split.accumulation, 2 * split.accumulation))
        numbers = sorted(split.number(*at) for at in second if not split.is_filler(*at))
        taken = [n * split.size + i for n in numbers for i in range(split.size)]
        assert taken == list(range(batches * size, 2 * batches * size))
        assert split.size == size if batches % count == 0 else split.size <= size
    assert StepSplit.of(2, 4, 4) == StepSplit(4, 2, 4)
