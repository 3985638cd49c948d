"""`--recipe gptq`."""

import pytest
import torch

import qat
from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run.config import resolve

GPTQ = {"recipe": "gptq", "steps": None, "learning_rate": None, "calibration_batches": 4}


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
def test_a_run_is_exported_with_the_codes_that_it_scored(command, tmp_path, spec):
    result = command("train", **GPTQ, spec=spec)
    assert result["loss"]["qat"] != result["loss"]["direct_cast"]
    state = torch.load(tmp_path / "run/checkpoints/step-0.ckpt")["state_dict"]
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "export")])
    exported = qat.exporting.dequantize(tmp_path / "export").state_dict()
    weights = [key for key in exported if key.endswith("_proj.weight")]
    assert len(weights) == 14
    for key in weights:  # which the cast would move, had GPTQ not put them on its grid
        torch.testing.assert_close(exported[key], state[f"model.{key}"], rtol=1e-6, atol=0)
    assert command("train", **GPTQ, spec=spec) == result


@pytest.mark.parametrize(
    "setting", [{"steps": 5}, {"learning_rate": 0.1}, {"control": True}, {"eval_every": 2}]
)
def test_the_settings_of_training_are_refused(setting):
    with pytest.raises(ValueError, match="no effect in the recipe gptq"):
        resolve({"recipe": "gptq"} | setting)


def test_several_devices_are_refused_before_anything_is_scored(command, tmp_path):
    with pytest.raises(SystemExit, match="the recipe gptq runs on one device"):
        command("train", **GPTQ, **{"trainer.devices": 2, "trainer.accelerator": "cpu"})
    assert not (tmp_path / "run").exists()


def test_a_rotated_run_goes_to_vllm_and_its_export_scores_the_same(command, tmp_path):
    result = command("train", **GPTQ, spec="mxfp4_rotated", runtime="vllm")
    assert result["config"]["spec"]["input"]["scale_rounding"] == "rceil"
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "export")])
    flags = {"model": tmp_path / "export", "train": None, "out": tmp_path / "served"}
    served = command("eval", **flags, steps=None, learning_rate=None)
    assert served["loss"]["direct_cast"] == pytest.approx(result["loss"]["qat"], abs=1e-6)


def test_a_study_compares_with_the_float_model(command, inputs, tmp_path):
    loss = command("train", **GPTQ)["loss"]
    run = {name: str(inputs / f"{name}.txt") for name in ("train", "eval")}
    run |= {"recipe": "gptq", "model": str(inputs / "model"), "calibration_batches": 4}
    run |= {"seq_len": 32, "batch_size": 4}
    rows = ablate({"run": run, "train": True, "grid": {"spec": ["mxfp4"]}}, tmp_path / "study")
    found = {row.variant.name: row.value for row in rows}
    assert found == pytest.approx({"float": loss["float"], "spec=mxfp4": loss["qat"]}, abs=1e-7)
