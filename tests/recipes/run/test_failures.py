"""A run that fails says so and loses nothing, and no file of a run can run code."""

import dataclasses
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from qat_recipes.cli import main
from qat_recipes.run.checkpoints import newest_checkpoint, saved_steps
from qat_recipes.run.identity import identity_of
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks import Settings
from support import ROOT, environment
from support.jobs import stored_state

SHARDED = ROOT / "tests/samples/sharded-v1"
OVERFLOWING = "{input: {preset: fp8, amax: 0.001, overflow: nonfinite}}"


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def export(run, out, *more):
    main(["export", "--run", str(run), "--out", str(out), *more])
    return {path.name: path.read_bytes() for path in out.iterdir()}


def at_batch(monkeypatch, number, act, hook="training_step"):
    """Have `act` take the module and the hook's result, once. Returns the batches that follow."""
    step, later = getattr(TaskModule, hook), []

    def once(self, batch, batch_idx):
        result = step(self, batch, batch_idx)
        if later or batch_idx == number:
            later.append(batch_idx)
        return act(self, result) if later == [number] else result

    monkeypatch.setattr(TaskModule, hook, once)
    return later


def spoil_loss(_, loss):
    return loss * torch.nan


def spoil_gradient(_, loss):
    loss.register_hook(lambda gradient: gradient * torch.nan)
    return loss


@pytest.mark.parametrize(("spoil", "what"), [(spoil_loss, "loss"), (spoil_gradient, "weights")])
def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint(
    command, tmp_path, monkeypatch, spoil, what
):
    taken = at_batch(monkeypatch, 3, spoil)
    with pytest.raises(SystemExit, match=rf"diverged: the {what} .*step 4.*step-2\.ckpt is the"):
        command("train", checkpoint_every=2)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert (taken, checkpoint.name) == ([3], "step-2.ckpt")
    assert all(x.isfinite().all() for x in stored_state(checkpoint).values())
    with pytest.raises(SystemExit, match="does not hold a finished run"):
        export(tmp_path / "run", tmp_path / "out")


def test_a_cast_with_no_finite_loss_fails_and_leaves_valid_json(command, tmp_path):
    for _ in range(2):  # the second reads the stored scores
        with pytest.raises(SystemExit, match=r"direct cast model in .*run is not finite"):
            command("eval", spec=OVERFLOWING)
    assert set(strict_json(tmp_path / "run/scores.json")["direct_cast"]["batch_losses"]) == {None}


def test_a_diverged_run_that_was_stored_as_finished_fails_too(command, tmp_path):
    result = command("train", steps=1)
    result["loss"]["qat"] = float("nan")
    (tmp_path / "run/result.json").write_text(json.dumps(result | {"format_version": 1}))
    for act in (
        lambda: command("train", steps=1),
        lambda: export(tmp_path / "run", tmp_path / "o"),
    ):
        with pytest.raises(SystemExit, match=r"qat model .* is not finite"):
            act()


def sending(number):
    def send(_, result):
        signal.raise_signal(number)
        return result

    return send


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_end_of_the_step(command, tmp_path, monkeypatch, capsys, number):
    settings = {"trainer.accumulate_grad_batches": 2}
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    taken = at_batch(monkeypatch, 4, sending(number))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit, match=f"^{128 + number}$"):
        command("train", **settings)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert "step-3.ckpt; the same command resumes" in capsys.readouterr().err
    assert command("train", **settings)["loss"] == unbroken["loss"]
    assert taken == list(range(4, 12))


def test_sigterm_while_scoring_is_not_success(command, monkeypatch):
    at_batch(monkeypatch, 0, sending(signal.SIGTERM), "validation_step")
    with pytest.raises(SystemExit, match=r"^143$"):
        command("eval")


SIGNALLING = """
import signal
from lightning.pytorch import Callback

class Once(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (1, 2):
            signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_on_one_rank_saves_the_shards_of_both(flags, tmp_path):
    (tmp_path / "signalling.py").write_text(SIGNALLING)
    trainer = {"strategy": "fsdp2", "devices": 2, "accelerator": "cpu"}
    trainer["callbacks"] = [{"class_path": "signalling.Once"}]
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    line = [sys.executable, "-m", "qat_recipes", "train", *flags(trainer=json.dumps(trainer))]
    done = subprocess.run(line, env=variables, capture_output=True, text=True, timeout=600)
    assert (done.returncode != 0, "the same command resumes" in done.stderr) == (True, True)
    checkpoint = newest_checkpoint(tmp_path / "run/checkpoints")
    assert checkpoint.name == "step-3.ckpt"
    index = checkpoint / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"lm_head", b"lm_heat"))
    with pytest.raises(ValueError, match=r"\.metadata .*checksum"):
        newest_checkpoint(checkpoint.parent)


class Planted:
    """Makes a folder if it is unpickled."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def plant_in_shard(checkpoint, planted):
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    part = next(part for key, part in index.storage_data.items() if key.fqn.endswith(".lr"))
    torch.save(planted, data := io.BytesIO())
    with (checkpoint / part.relative_path).open("ab") as shard:
        part.offset, part.length = shard.tell(), shard.write(data.getvalue())
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("name", [".metadata", "__0.metadata", "meta.pt", "distcp"])
def test_a_pickle_in_a_sharded_checkpoint_does_not_run(command, tmp_path, name):
    command("train", steps=4)
    checkpoint, planted = tmp_path / "run/checkpoints/step-4.ckpt", Planted(tmp_path / "marker")
    checkpoint.unlink()
    shutil.copytree(SHARDED / checkpoint.name, checkpoint)
    if name == "distcp":
        plant_in_shard(checkpoint, planted)
    elif name == "meta.pt":
        torch.save(planted, checkpoint / name)
    else:
        (checkpoint / name).write_bytes(pickle.dumps(planted))
    with pytest.raises(SystemExit, match=name):
        export(tmp_path / "run", tmp_path / "out")
    for finished in ("result.json", "scores.json"):
        (tmp_path / "run" / finished).unlink()
    with pytest.raises(SystemExit, match=name):
        command("train", steps=4)
    assert not (tmp_path / "marker").exists()


def test_an_export_imports_nothing_that_the_run_names(command, tmp_path, monkeypatch):
    command("train", steps=1)
    clean, path = export(tmp_path / "run", tmp_path / "out"), tmp_path / "run/run.json"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    stored, planted = json.loads(path.read_text()), {"class_path": "planted.Anything"}

    def export_with(part, **changes):
        path.write_text(json.dumps(stored | {part: stored[part] | changes}))
        return export(tmp_path / "run", tmp_path / "out")

    trainer = dict.fromkeys(("plugins", "logger", "callbacks", "precision", "benchmark"), planted)
    for part in ("config", "locations"):
        assert export_with(part, trainer=trainer) == clean
        for changes in (
            {"trainer": json.dumps(trainer)},
            {"spec": {"weight": planted}},
            {"seed": planted},
            {"recipe": "planted:Task"},
        ):
            with pytest.raises(SystemExit, match="qat: error"):
                export_with(part, **changes)
    assert not (tmp_path / "marker").exists()


def flip_a_bit(path, within):
    data = bytearray(path.read_bytes())
    data[data.index(within.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def test_a_damaged_checkpoint_is_named_and_deleting_it_trains_again(command, tmp_path):
    first = command("train")
    exported = export(tmp_path / "run", tmp_path / "out")
    checkpoint = tmp_path / "run/checkpoints/step-6.ckpt"
    flip_a_bit(checkpoint, stored_state(checkpoint)["model.lm_head.weight"].clone())
    with pytest.raises(SystemExit, match=r"step-6\.ckpt is cut short or damaged.*delete"):
        export(tmp_path / "run", tmp_path / "out")
    checkpoint.unlink()
    assert command("train")["loss"] == first["loss"]
    assert export(tmp_path / "run", tmp_path / "out") == exported
    for name in ("result.json", "scores.json"):
        (tmp_path / "run" / name).write_text('{"format_version": 2, "float": 3}')
        with pytest.raises(SystemExit, match=f"{name} is damaged.*delete it"):
            command("train")
        (tmp_path / "run" / name).unlink()
    assert command("train")["loss"] == first["loss"]


def test_a_damaged_shard_is_named(tmp_path):
    checkpoint = newest_checkpoint(shutil.copytree(SHARDED, tmp_path / "checkpoints"))
    flip_a_bit(checkpoint / "__1_0.distcp", stored_state(checkpoint)["model.lm_head.weight"][-1])
    with pytest.raises(ValueError, match=r"__1_0\.distcp is cut short or damaged"):
        newest_checkpoint(checkpoint.parent)


@pytest.mark.parametrize("recipe", ["finetune", "lora", "distill"])
def test_a_run_keeps_its_config_and_tokenizer(command, inputs, tmp_path, recipe):
    model = shutil.copytree(inputs / "model", tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    command("train", recipe=recipe, model=model, steps=1, spec="nvfp4")
    exported = export(tmp_path / "run", tmp_path / "out")
    assert json.loads(exported["generation_config.json"])["eos_token_id"] == [1, 7]
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    for _ in ("changed", "gone"):
        again = export(tmp_path / "run", tmp_path / "again")
        assert again["model.safetensors"] == exported["model.safetensors"]
        for name in ("config.json", "generation_config.json"):
            assert json.loads(again[name]) == json.loads(exported[name])
        assert again.keys() == exported.keys()
        shutil.rmtree(model, ignore_errors=True)


def test_notes_and_times_in_the_models_folder_do_not_count(flags, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(inputs / "model", tmp_path / "model")
    main(line := ["train", *flags(model=model, out=None, steps=1)])
    (model / "README.md").write_text("My model")
    os.utime(model / "model.safetensors", (1, 1))
    main(line)
    (run,) = Path("runs").iterdir()
    # Other weights count, even under the same size and time.
    flip_a_bit(
        model / "model.safetensors", load_file(model / "model.safetensors")["lm_head.weight"]
    )
    os.utime(model / "model.safetensors", (1, 1))
    with pytest.raises(SystemExit, match="differs in model files"):
        main([*line, "--out", str(run)])


def test_a_changed_default_is_another_run():
    @dataclasses.dataclass(frozen=True)
    class Later(Settings):
        warmup: float = 0.5

    assert identity_of(Later(), {}, True) != identity_of(Settings(), {}, True)
    assert identity_of(Later(warmup=0.1), {}, True) == identity_of(Settings(), {}, True)


def test_a_finished_run_can_be_given_more_steps(command, tmp_path, monkeypatch):
    settings = {"schedule": "constant", "warmup": 0, "control": True}
    settings["trainer.accumulate_grad_batches"] = 2
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    command("train", **settings, steps=3)
    short = export(tmp_path / "run", tmp_path / "out")
    taken = at_batch(monkeypatch, 6, lambda _, loss: loss)
    longer = command("train", **settings)
    assert (longer["loss"], longer["continued_from"]) == (unbroken["loss"], [3])
    assert taken == [*range(6, 12)] * 2
    assert export(tmp_path / "run/steps-3", tmp_path / "out") == short
    assert export(tmp_path / "run", tmp_path / "out") != short


def test_more_steps_follow_the_longer_schedule_and_get_no_unlike_control(
    command, tmp_path, monkeypatch
):
    command("train", steps=3, warmup=0)
    with pytest.raises(SystemExit, match="first add --control with --steps 3"):
        command("train", warmup=0, control=True)
    rates = []

    def note_rate(module, loss):
        rates.append(module.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    at_batch(monkeypatch, 3, note_rate)
    command("train", warmup=0)
    assert (rates, list(saved_steps(tmp_path / "run/checkpoints"))) == ([0.01], [6])
    with pytest.raises(SystemExit, match="would not have the same training"):
        command("train", warmup=0, control=True)


def test_the_order_of_the_trainers_flags_does_not_count_and_that_of_rules_does(command):
    trainer, rules = {"devices": 1, "accelerator": "cpu"}, {"*.up_proj": None, "*.0.*": "mxfp8"}

    def run(trainer, rules):
        return command("eval", trainer=json.dumps(dict(trainer)), rules=json.dumps(dict(rules)))

    assert run(trainer, rules) == run(reversed(trainer.items()), rules)
    with pytest.raises(SystemExit, match="differs in rules"):
        run(trainer, reversed(rules.items()))
