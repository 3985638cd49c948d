"""`qat export`, and `qat train` on two processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import qat
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.stages import loaded_runner
from support import environment, run_python
from support.jobs import stored_state
from support.models import llama


def export_packed(run, out):
    main(["export", "--run", str(run), "--out", str(out), "--format", "packed"])


def loss_of(inputs, load):
    paths = {"model": str(inputs / "model"), "eval": str(inputs / "eval.txt")}
    runner = loaded_runner(resolve(paths, {"seq_len": 32, "batch_size": 4}))
    module = runner.build()
    module.model = load(module.model)
    return runner.score(module).loss


@pytest.mark.parametrize(("name", "stage"), [("train", "qat"), ("eval", "direct_cast")])
def test_the_export_is_the_model_that_the_run_scored(command, inputs, tmp_path, name, stage):
    from transformers import AutoModelForCausalLM

    result = command(name, spec="nvfp4")
    export_packed(tmp_path / "run", tmp_path / "packed")
    assert (
        loss_of(inputs, lambda model: qat.load(model, tmp_path / "packed")) == result["loss"][stage]
    )
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "ct")])
    assert loss_of(
        inputs, lambda _: AutoModelForCausalLM.from_pretrained(tmp_path / "ct")
    ) == pytest.approx(result["loss"][stage], abs=0.01)
    assert (tmp_path / "ct/tokenizer_config.json").exists()


def test_an_evaluation_is_exported_with_the_calibration_that_it_had(command, inputs, tmp_path):
    steps = {"calibration_batches": 1, "trainer.accumulate_grad_batches": 8}
    result = command("eval", spec="nvfp4", **steps)
    export_packed(tmp_path / "run", tmp_path / "packed")
    loss = loss_of(inputs, lambda model: qat.load(model, tmp_path / "packed"))
    assert loss == result["loss"]["direct_cast"]


def test_an_export_keeps_the_runs_precision_and_refuses_a_model_that_has_changed(
    command, inputs, tmp_path
):
    model = shutil.copytree(inputs / "model", tmp_path / "run")  # the run's folder is the model's
    settings = {
        "model": model,
        "pretrain_steps": 2,
        "diagnostics": 1,
        "trainer.precision": "bf16-true",
    }
    settings |= {"trainer.logger": True, "trainer.default_root_dir": tmp_path}
    assert command("eval", **settings) == command(
        "eval", **settings, **{"trainer.enable_progress_bar": False}
    )
    export = ["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")]
    main(export)
    pretrained = torch.load(tmp_path / "run/pretraining/step-2.ckpt", weights_only=True)[
        "state_dict"
    ]
    assert_close(
        load_file(tmp_path / "out/model.safetensors")["lm_head.weight"],
        pretrained["model.lm_head.weight"].bfloat16(),
        rtol=0,
        atol=0,
    )
    (tmp_path / "run/pretraining/step-2.ckpt").write_bytes(b"PK")
    with pytest.raises(SystemExit, match="cut short or damaged"):
        main(export)
    with (model / "config.json").open("a") as config:
        config.write("\n")
    with pytest.raises(SystemExit, match="model files changed"):
        main(export)


def test_a_direct_cast_needs_data_only_for_a_stored_amax(inputs, tmp_path):
    flags = [
        "export",
        "--model",
        str(inputs / "model"),
        "--seq-len",
        "32",
        "--out",
        str(tmp_path / "out"),
    ]
    main([*flags, "--spec", "mxfp4"])
    with pytest.raises(SystemExit, match="give --train"):
        main([*flags, "--spec", "fp8"])
    main([*flags, "--spec", "fp8", "--train", str(inputs / "train.txt")])
    assert (
        json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["format"]
        == "float-quantized"
    )
    with pytest.raises(SystemExit, match="finished run"):
        main(["export", "--run", str(tmp_path), "--out", str(tmp_path / "out")])


def test_train_says_first_if_the_result_could_not_be_exported(command, capsys):
    command("train", steps=1, spec="{weight: mxfp4, input: {preset: mxfp4, scale_rounding: floor}}")
    printed = capsys.readouterr().err
    assert printed.index("set scale_rounding='even'") < printed.index("direct cast")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_survive_a_kill_and_match_one_process(command, flags, inputs, tmp_path, strategy):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Without dropout, whose draws depend on how a batch is split.
    AutoModelForCausalLM.from_pretrained(inputs / "model", attention_dropout=0.0).save_pretrained(
        tmp_path / "model"
    )
    AutoTokenizer.from_pretrained(inputs / "model").save_pretrained(tmp_path / "model")
    settings = {
        "model": tmp_path / "model",
        "spec": "mxfp8",
        "steps": 40,
        "learning_rate": 0.001,
        "checkpoint_every": 4,
    }
    placement = {"trainer.strategy": strategy, "trainer.devices": 2, "trainer.accelerator": "cpu"}
    line = [
        sys.executable,
        "-m",
        "qat_recipes",
        "train",
        *flags(**settings, **placement, batch_size=2),
    ]
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)

    with subprocess.Popen(line, env=variables, start_new_session=True) as first:
        while first.poll() is None and not list(tmp_path.glob("run/checkpoints/step-*")):
            time.sleep(0.01)
        os.killpg(first.pid, signal.SIGKILL)
    assert not (tmp_path / "run/result.json").exists()
    subprocess.run(line, env=variables, check=True, timeout=600)

    result = json.loads((tmp_path / "run/result.json").read_text())
    single = command("train", **settings, out=tmp_path / "single")
    assert result["loss"] == pytest.approx(single["loss"], rel=1e-3)
    assert result["loss"]["direct_cast"] == pytest.approx(single["loss"]["direct_cast"], rel=1e-6)
    for stage, tolerance in (("direct_cast", 1e-4), ("qat", 0.02)):
        for name in ("kl", "agreement", "worst_window"):
            own, expected = (x["fidelity"][stage][name]["value"] for x in (result, single))
            assert own == pytest.approx(expected, rel=tolerance), (stage, name)
    for own, expected in zip(result["history"], single["history"], strict=True):
        assert own["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert [list(x) for x in result["generations"].values()] == [list(result["loss"])] * 3
    export_packed(tmp_path / "run", tmp_path / "packed")
    with torch.no_grad():
        assert loss_of(inputs, lambda model: qat.load(model, tmp_path / "packed")) == pytest.approx(
            result["loss"]["qat"], rel=1e-5
        )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_store_the_amax_of_both(command, flags, tmp_path, strategy):
    settings = {"spec": "fp8", "steps": 1, "smoothing": 0}
    placement = {"trainer.strategy": strategy, "trainer.devices": 2, "trainer.accelerator": "cpu"}
    run_python(
        *("-m", "qat_recipes", "train", *flags(**settings, **placement, batch_size=1)),
        GLOO_SOCKET_IFNAME="lo",
    )
    command("train", **settings, batch_size=1, out=tmp_path / "first")  # the first rank's batch
    found = {}
    for name in ("run", "first"):
        state = stored_state(tmp_path / name / "checkpoints/step-1.ckpt")
        found[name] = torch.stack([state[key] for key in sorted(state) if key.endswith("amax")])
    assert (found["run"] >= found["first"]).all()
    assert (found["run"] > 1.1 * found["first"]).any()


@pytest.mark.parametrize("name", ["steps", "learning-rate", "control", "train", "eval", "trainer"])
def test_a_config_for_training_does_not_export_the_untrained_cast(inputs, tmp_path, name):
    values = {"train": str(inputs / "train.txt"), "eval": str(inputs / "eval.txt"), "control": True}
    values["trainer"] = {"accumulate_grad_batches": 2}
    config = {"model": str(inputs / "model"), name: values.get(name, 5)}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=f"{name[:5]}.* has no effect here.*give --run"):
        main(["export", "--config", str(tmp_path / "run.yaml"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["packed", "compressed-tensors"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["norm", "layers.0.mlp.up_proj"])
def test_no_export_holds_nan(tmp_path, format, value, name):
    model = qat.prepare(llama(), "mxfp4")
    model.model.get_submodule(name).weight.data[0] = value
    with pytest.raises(ValueError, match=f"{name}.*NaN or Inf"):
        qat.export(model, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())
