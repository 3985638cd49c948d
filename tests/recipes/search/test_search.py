"""`qat sensitivity` and `qat search`."""

import copy
import json
import re

import pytest
import torch

import qat
from qat.mixed_precision import sensitivity
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.run.stages import loaded_runner


@pytest.fixture(scope="module")
def trained(inputs, tmp_path_factory):
    """A trained model in which two layers take an outlier channel, which a cast harms most."""
    config = resolve(
        {"recipe": "pretrain", "model": str(inputs / "model"), "steps": 150, "seq_len": 32}
    )
    config = resolve(
        config.to_dict(), {"train": str(inputs / "train.txt"), "eval": str(inputs / "train.txt")}
    )
    runner, folder = loaded_runner(config), tmp_path_factory.mktemp("trained")
    module = runner.start()
    runner.fit(module, False, None)
    mlp = module.model.model.layers[0].mlp
    mlp.up_proj.weight.data[5] *= 60
    mlp.down_proj.weight.data[:, 5] /= 60
    for part in (module.model, runner.task.tokenizer):
        part.save_pretrained(folder)
    return folder, runner, module.eval()


def test_one_pass_estimates_what_casting_each_layer_alone_adds(trained):
    _, runner, module = trained
    batches = runner.calibration_batches()[:4]
    cast, calls = copy.deepcopy(module.model), []
    probe = TaskModule(runner.task, qat.prepare(cast, "mxfp4"))
    cast.register_forward_hook(lambda *_: calls.append(1))
    estimates = sensitivity(
        cast, batches, probe.predict, task_loss=lambda found, _: (found.mean_loss, found.terms)
    )
    assert len(calls) == len(batches)

    def loss():
        with torch.no_grad():
            return sum(float(p.loss / p.terms) for p in map(probe.eval().predict, batches)) / len(
                batches
            )

    qat.restore(cast)
    exact, measured = loss(), {}
    for name in estimates:
        qat.prepare(cast, None, {name: "mxfp4"})
        measured[name] = loss() - exact
    worst = max(measured, key=measured.get)
    assert worst == max(estimates, key=estimates.get) == "model.layers.0.mlp.down_proj"
    assert 0.3 < sum(estimates.values()) / sum(measured.values()) < 3


def test_search_beats_random_choices_and_its_rules_train_and_export(
    command, trained, inputs, tmp_path, capsys
):
    settings = {"model": trained[0], "eval": inputs / "train.txt", "eval_batches": 12}
    ranked = command("sensitivity", **settings, out=tmp_path / "ranked")["added_loss"]
    assert next(iter(ranked)) == "model.layers.0.mlp.down_proj"
    assert "estimated added loss" in capsys.readouterr().out

    (found,) = command("search", **settings, bits=5.0, trials=6, out=tmp_path / "search")["budgets"]
    assert 4.8 < found["bits"] <= 5
    assert found["loss"] < sum(found["random"]) / 6
    assert found["search_loss"] < found["single"]["search_loss"]
    rules = qat.load_rules(tmp_path / "search/rules.yaml")
    assert rules["model.layers.0.mlp.down_proj"] == qat.Spec.preset("mxfp8")
    assert (
        command("train", **settings, rules=tmp_path / "search/rules.yaml")["loss"]["direct_cast"]
        == found["loss"]
    )
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    assert (
        json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["format"]
        == "mixed-precision"
    )


def test_several_budgets_give_a_file_of_rules_each_and_a_curve(flags, tmp_path):
    main(["search", *flags(trials=1, out=tmp_path), "--bits", "9", "4.5"])
    result = json.loads((tmp_path / "result.json").read_text())
    assert [found["rules"] for found in result["budgets"]] == ["rules-9.yaml", "rules-4.5.yaml"]
    assert all(found["bits"] <= found["budget"] for found in result["budgets"])
    drawn = (tmp_path / "curve.svg").read_text()
    assert all(label in drawn for label in ("searched", "at random", "float", "best single format"))
    assert result["budgets"][1]["single"]["format"] in drawn


def test_each_budget_is_shown_beside_the_best_single_format_that_fits(command, tmp_path, capsys):
    quick = {"calibration_batches": 2, "eval_batches": 2}
    (found,) = command("search", bits=4.5, trials=0, **quick)["budgets"]
    printed = capsys.readouterr().out
    losses = {
        name: command("eval", spec=name, out=tmp_path / name, **quick)["loss"]["direct_cast"]
        for name in ("mxfp4", "nvfp4")
    }
    best = min(losses, key=losses.get)
    assert (found["single"]["format"], found["single"]["loss"]) == (best, losses[best])
    assert found["search_loss"] <= found["single"]["search_loss"]
    assert re.search(rf"{best} +{found['single']['bits']:.3f} +{losses[best]:.4f}", printed)


def test_with_no_training_text_the_model_writes_what_is_searched_on(command, inputs, tmp_path):
    settings = {"train": None, "bits": 5, "trials": 0, "calibration_batches": 1, "eval_batches": 1}
    first = command("search", **settings)
    second = command("search", **settings, eval=inputs / "train.txt", out=tmp_path / "other")
    assert first["searched_on"] == "generated.jsonl"
    assert len((tmp_path / "run/generated.jsonl").read_text().splitlines()) == 4
    assert first["float"] != second["float"]
    assert first["budgets"][0]["search_loss"] == second["budgets"][0]["search_loss"]


def test_held_out_data_is_never_used_unsaid(command, inputs, tmp_path, capsys):
    quick = {"calibration_batches": 1, "eval_batches": 1}
    with pytest.raises(SystemExit, match="needs --train"):
        command("search", recipe="pretrain", train=None, bits=5, **quick)
    command("search", train=inputs / "eval.txt", bits=4.25, formats="mxfp4", **quick)
    assert "--train is also in --eval" in capsys.readouterr().err
    command("sensitivity", train=None, out=tmp_path / "ranked", **quick)
    assert "ranked on --eval" in capsys.readouterr().err


def test_a_result_from_before_single_formats_stands(flags, tmp_path, capsys):
    arguments = ["search", *flags(calibration_batches=1, eval_batches=1, formats="mxfp4", trials=1)]
    main([*arguments, "--bits", "5", "6"])
    path = tmp_path / "run/result.json"
    result = json.loads(path.read_text())
    del result["searched_on"]
    for found in result["budgets"]:
        del found["single"], found["search_loss"]
    path.write_text(json.dumps(result))
    main([*arguments, "--bits", "5", "6"])
    assert capsys.readouterr().out.count("An earlier release made this result") == 1
    assert json.loads(path.read_text()) == result


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 4.2}, "at least 4.25"),
        ({"bits": 5, "formats": "mxfp6"}, "exportable"),
        ({}, "needs --bits"),
        ({"bits": 5, "cpu_offload": True}, "leave out --cpu-offload"),
    ],
)
def test_bad_budgets_and_formats(command, changes, message):
    with pytest.raises(SystemExit, match=message):
        command("search", **changes)


def test_search_leaves_the_users_own_rules_alone(command, tmp_path):
    (tmp_path / "rules.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"already holds rules\.yaml"):
        command("search", bits=5, out=tmp_path)
    assert (tmp_path / "rules.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["sensitivity", "search"])
@pytest.mark.parametrize("flag", ["harness-tasks", "harness-limit", "eval-prompts", "eval-every"])
def test_a_flag_that_would_do_nothing_is_refused(command, name, flag):
    with pytest.raises(SystemExit, match=f"--{flag} has no effect in qat {name}"):
        command(name, **{flag: 2})


def test_a_config_may_be_shared_with_training(command, tmp_path):
    (config := tmp_path / "run.yaml").write_text("harness_tasks: absent\neval_prompts: [a]")
    assert command("sensitivity", config=config, calibration_batches=1)["added_loss"]
