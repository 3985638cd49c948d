"""`qat train`, `qat eval` and `qat demo`."""

import csv
import json
import math
import re
import shutil
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

import qat
from qat_recipes import cli
from qat_recipes.cli import demo
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks.language.distill import DistillSettings
from qat_recipes.tasks.language.task import LanguageTask
from support import environment


def perplexity(model, text):
    ids = torch.tensor([byte + 3 for byte in text.encode()])
    with torch.no_grad():
        losses = [(model(w[None], labels=w[None]).loss.item(), len(w) - 1) for w in ids.split(32)]
    return math.exp(sum(loss * count for loss, count in losses) / sum(count for _, count in losses))


def test_eval_matches_transformers_own_loss(command, inputs, capsys):
    from transformers import AutoModelForCausalLM

    result = command("eval", train=None, spec="MXFP4", rules='{"*.down_proj": "mxfp8"}')
    model, text = (
        AutoModelForCausalLM.from_pretrained(inputs / "model"),
        (inputs / "eval.txt").read_text(),
    )
    expected = {"float": perplexity(model, text)}
    expected["direct_cast"] = perplexity(
        qat.prepare(model, "mxfp4", {"*.down_proj": "mxfp8"}), text
    )
    assert result["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert result["config"]["spec"] == qat.Spec.preset("mxfp4").to_dict()
    assert (result["seed"], result["versions"]["torch"]) == (0, torch.__version__.split("+")[0])
    assert re.search(r"direct cast +\d", capsys.readouterr().out)


def test_train_improves_on_the_cast_and_does_not_call_adaptation_recovery(command, capsys):
    result = command("train")
    assert result["perplexity"].keys() == {"float", "direct_cast", "qat"}
    assert result["perplexity"]["qat"] < 0.8 * result["perplexity"]["direct_cast"]
    assert "recovery" not in result
    assert "includes adaptation" in capsys.readouterr().out


def test_the_control_has_the_same_training_in_float(command, tmp_path):
    alone = command("train")
    controlled = command("train", control=True)
    assert controlled["loss"]["qat"] == alone["loss"]["qat"]
    uncast = command("train", spec="{compute_dtype: fp32}", out=tmp_path / "uncast")
    assert controlled["loss"]["control"] == pytest.approx(uncast["loss"]["qat"], rel=1e-5)
    assert (
        controlled["loss"]["control"]
        != controlled["loss"]["qat"]
        != controlled["loss"]["control_cast"]
    )


def test_a_stored_amax_is_calibrated_before_the_direct_cast(command, monkeypatch):
    seen, predict = [], LanguageTask.predict

    def watch(self, model, batch):
        layer = model.model.layers[0].mlp.up_proj
        if getattr(layer, "quantizing", False) and not layer.calibrating:
            seen.append(float(layer.input_amax))
        return predict(self, model, batch)

    monkeypatch.setattr(LanguageTask, "predict", watch)
    command("eval", spec="fp8")
    assert len(set(seen)) == 1
    assert seen[0] > 0


@pytest.mark.parametrize(("accumulate", "stop_at"), [(1, 2), (1, 5), (2, 9)])
def test_an_interrupted_run_resumes_to_the_same_result(
    command, tmp_path, monkeypatch, accumulate, stop_at
):
    spec = "{preset: fp8, weight: {preset: mxfp4, rounding: stochastic}}"
    settings = {
        "spec": spec,
        "start_step": 3,
        "checkpoint_every": 2,
        "trainer.accumulate_grad_batches": accumulate,
    }
    unbroken, step, taken = (
        command("train", **settings, out=tmp_path / "unbroken"),
        TaskModule.training_step,
        [],
    )

    def interrupt_once(self, batch, batch_idx):
        taken.append(batch_idx)
        if len(taken) == stop_at + 1:
            raise OSError("the machine went away")
        return step(self, batch, batch_idx)

    monkeypatch.setattr(TaskModule, "training_step", interrupt_once)
    with pytest.raises(SystemExit, match="went away"):
        command("train", **settings)
    assert command("train", **settings)["loss"] == unbroken["loss"]
    assert taken[stop_at + 1 :] == list(range(stop_at - stop_at % (2 * accumulate), 6 * accumulate))
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 6


def test_a_run_interrupted_after_its_last_step_only_evaluates(command, tmp_path):
    finished = command("train", spec="fp8", smoothing=0.5)
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    del scores["qat"]
    (tmp_path / "run/scores.json").write_text(json.dumps(scores))
    (tmp_path / "run/result.json").unlink()
    assert command("train", spec="fp8", smoothing=0.5)["loss"] == finished["loss"]


def test_a_direct_cast_stands_when_training_settings_change(command, capsys):
    first = command("eval")
    assert command("eval", learning_rate=0.5, schedule="cosine", smoothing=0.1) == first
    assert "finished" in capsys.readouterr().err


def test_an_existing_run_is_never_overwritten(command, inputs, tmp_path, capsys):
    text = shutil.copy(inputs / "train.txt", tmp_path)
    first = command("train", train=text)
    assert command("train") == first
    assert "finished" in capsys.readouterr().err
    for name, changes, cause in (
        ("train", {"steps": 5}, "steps"),
        ("train", {"seed": 1}, "seed"),
        ("eval", {}, "command"),
    ):
        with pytest.raises(SystemExit, match=f"differs in {cause}"):
            command(name, **changes)
    (tmp_path / "train.txt").write_text("other text " * 50)
    with pytest.raises(SystemExit, match="differs in train data"):
        command("train", train=text)
    with FileLock(tmp_path / "run/.lock"), pytest.raises(SystemExit, match="another process"):
        command("train")
    (tmp_path / "run/run.json").unlink()
    with pytest.raises(SystemExit, match=r"already holds result\.json"):
        command("train")
    assert json.loads((tmp_path / "run/result.json").read_text()) == first


def test_files_as_people_save_them_give_the_same_result(command, inputs, tmp_path):
    clean = command("train", steps=2, learning_rate=0.001, rules='{"*.0.mlp": null}')
    for name in ("train.txt", "eval.txt"):
        (tmp_path / name).write_text((inputs / name).read_text(), "utf-8-sig", newline="\r\n")
    config = "steps: 9\n\nlearning-rate: 1e-3\nrules:\n  '*.0.mlp': null\n"
    (tmp_path / "run.yaml").write_text(config, "utf-8-sig", newline="\r\n")
    paths = {
        "train": tmp_path / "train.txt",
        "eval": tmp_path / "eval.txt",
        "out": tmp_path / "saved",
    }
    assert (
        command("train", steps=2, learning_rate=None, config=tmp_path / "run.yaml", **paths)["loss"]
        == clean["loss"]
    )


def test_trainer_settings_pass_through(command, tmp_path):
    logger = {
        "class_path": "lightning.pytorch.loggers.CSVLogger",
        "init_args": {"save_dir": str(tmp_path)},
    }
    trainer = {"precision": "bf16-mixed", "log_every_n_steps": 1, "logger": logger}
    result = command("train", steps=2, trainer=json.dumps(trainer))
    assert result["config"]["trainer"]["gradient_clip_val"] == 1
    assert len(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spec": "mxfp5"}, "spec must be one of .*mxfp4.*got 'mxfp5'"),
        ({"spec": "{weight: null}"}, "cast nothing"),
        ({"spec": "missing.yaml"}, "missing.yaml: No such file"),
        ({"spec": "bad.yaml"}, "bad.yaml cannot be read"),
        ({"config": "unknown.yaml"}, "got 'stpes'"),
        ({"rules": '{"*.dwon_proj": null}'}, "matches no module"),
        ({"train": "missing.txt"}, "missing.txt: No such file"),
        ({"train": None}, "--train is required"),
        ({"eval": "empty.txt"}, "empty.txt is empty"),
        ({"train": "short.txt"}, "too short: 5 tokens, and --seq-len is 32"),
        ({"train": "latin.txt"}, "latin.txt is not UTF-8"),
        ({"model": "nobody/nothing"}, "cannot load the model 'nobody/nothing'"),
        ({"seq_len": 65}, "at most 64"),
        ({"steps": 0}, "steps must be an integer of at least 1"),
        ({"steps": "many"}, "steps"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"schedule": "cosin"}, "schedule must be one of linear, cosine, "),
        ({"stpes": 3}, "stpes"),
        ({"trainer.precison": "32"}, "precison"),
        ({"trainer.accelerator": "tpu"}, "torch_xla"),
        ({"trainer.strategy": "ddp_spawn"}, "use ddp"),
        ({"recipe": "distill", "model": "tiny"}, "needs --teacher"),
        ({"trainer.max_steps": 3}, "use --steps"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_before_any_work(command, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    files = {
        "bad.yaml": b"weight: [",
        "unknown.yaml": b"stpes: 3",
        "empty.txt": b"\n",
        "short.txt": b"short",
        "latin.txt": b"caf\xe9 " * 50,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"^qat: error: [^\n]*{message}[^\n]*$"):
        command("train", **changes)
    assert not (tmp_path / "run").exists()


def test_an_error_exits_non_zero_without_a_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "qat_recipes", "trian"],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.fullmatch(
        r"qat: error: the command must be one of train, eval, .*; got 'trian'\n", done.stderr
    )


def test_the_seed_alone_decides_how_gradients_are_rounded(command, tmp_path):
    losses = []
    for process_seed in (1, 2):
        torch.manual_seed(process_seed)
        run = {"spec": "nvfp4_pretrain", "steps": 2, "out": tmp_path / str(process_seed)}
        losses.append(command("train", **run)["loss"])
    assert losses[0] == losses[1]


def test_debug_lets_the_error_through():
    with pytest.raises(ValueError, match="steps must be"):
        cli.main(["train", "--debug", "--steps", "0"])


def test_a_checkpoint_is_never_saved_amid_accumulation_after_a_resume(
    command, tmp_path, monkeypatch
):
    settings = {"checkpoint_every": 2, "trainer.accumulate_grad_batches": 2}
    unbroken = command("train", **settings, out=tmp_path / "unbroken")
    step, stops = TaskModule.training_step, [4, 5]

    def interrupt(self, batch, batch_idx):
        if stops and batch_idx == stops[0]:
            raise OSError(f"stopped at {stops.pop(0)}")
        return step(self, batch, batch_idx)

    monkeypatch.setattr(TaskModule, "training_step", interrupt)
    for _ in range(2):
        with pytest.raises(SystemExit, match="stopped at"):
            command("train", **settings)
    assert command("train", **settings)["loss"] == unbroken["loss"]


def test_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    with pytest.raises(SystemExit, match=r"needs jsonargparse.*\[recipes\]"):
        cli.main(["demo"])


def test_the_demo_distills_with_the_defaults_and_shows_one_float_loss(
    capsys, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    demo.run(pretraining_steps=5, recovery_steps=3)
    printed = capsys.readouterr().out
    (folder,) = tmp_path.glob("qat-demo-*")
    result = json.loads((folder / "run/result.json").read_text())
    loss, defaults = result["loss"], resolve({"recipe": "distill", "train": "any"}).to_dict()
    tuned = [
        name for name in DistillSettings.training_only if result["config"][name] != defaults[name]
    ]
    assert tuned == ["steps"]
    rows = csv.DictReader((folder / "study/results.csv").read_text("utf-8-sig").splitlines())
    assert float(next(x for x in rows if x["variant"] == "float")["loss"]) == pytest.approx(
        loss["float"], abs=1e-5
    )
    for stage, row in (
        ("float", "float"),
        ("direct_cast", "direct cast"),
        ("qat", "QAT, trained 3 steps"),
    ):
        assert re.search(rf"{row} +{math.exp(loss[stage]):.4g} +{loss[stage]:.4f}", printed)
    assert max(loss.values()) < math.log(259) - 0.5  # pretraining took it below a uniform guess
    assert len(list(folder.glob("study/cells/*.json"))) == 1 + 4 * 3


def test_attention_is_cast_in_training_and_in_the_export(command, tmp_path):
    plain = command("eval", out=tmp_path / "plain")["loss"]
    loss = command("train", attention="mxfp4", steps=1)["loss"]
    assert (loss["float"], loss["direct_cast"] != plain["direct_cast"]) == (plain["float"], True)
    cli.main(
        [
            "export",
            "--run",
            str(tmp_path / "run"),
            "--out",
            str(tmp_path / "out"),
            "--format=packed",
        ]
    )
    assert b"self_attn.qat_attention" in (tmp_path / "out/packed.safetensors").read_bytes()


@pytest.mark.parametrize("given_as", ["config", "trainer", "trainer.callbacks"])
def test_callbacks_are_built_from_their_class_paths(command, tmp_path, given_as):
    mine = {"dirpath": str(tmp_path / "mine"), "every_n_train_steps": 2}
    callbacks = [
        {"class_path": f"lightning.pytorch.callbacks.{name}", **more}
        for name, more in (
            ("LearningRateMonitor", {}),
            ("TQDMProgressBar", {}),
            ("ModelCheckpoint", {"init_args": mine}),
        )
    ]
    (tmp_path / "run.yaml").write_text(json.dumps({"trainer": {"callbacks": callbacks}}))
    value = {
        "config": tmp_path / "run.yaml",
        "trainer": json.dumps({"callbacks": callbacks}),
        "trainer.callbacks": json.dumps(callbacks),
    }[given_as]
    settings = {given_as: value, "steps": 2, "trainer.log_every_n_steps": 1}
    settings |= {"trainer.logger": True, "trainer.default_root_dir": tmp_path}
    result = command("train", **settings)
    assert result["config"]["trainer"]["callbacks"] == callbacks
    assert command("train", **settings) == result
    assert "lr-AdamW" in "".join(
        path.read_text("latin-1") for path in tmp_path.glob("lightning_logs/*/*")
    )
    assert list(tmp_path.glob("mine/*.ckpt"))


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ({"class_path": "LearningRateMonitor"}, "no logger"),
        ({"class_path": "Timer", "init_args": {"duration": "00:00:00:00"}}, "at step . of 6"),
    ],
)
def test_a_callback_that_cannot_work_or_ends_training_is_an_error(command, callback, message):
    with pytest.raises(SystemExit, match=f"^qat: error: .*{message}"):
        command("train", trainer=json.dumps({"callbacks": [callback]}))


@pytest.mark.parametrize(
    ("name", "changes"), [("eval", {"control": True}), ("train", {"pretrain_learning_rate": 0.1})]
)
def test_a_setting_with_no_effect_is_an_error(command, name, changes):
    with pytest.raises(SystemExit, match=f"{min(changes)} has no effect"):
        command(name, **changes)
