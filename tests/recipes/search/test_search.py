"""`qat sensitivity` and `qat search`."""

import copy
import itertools
import json
import random

import pytest
import torch

import qat
from qat.mixed_precision import assignment as search
from qat.mixed_precision.estimate import added_losses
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
    estimates = added_losses(probe, batches)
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


def test_the_choice_is_near_the_best_that_fits():
    draws = random.Random(0)
    groups = []
    for number in range(7):
        size, harm = draws.choice([1, 2, 3]), draws.lognormvariate(0, 2)
        options = [
            search.Option(str(bits), bits * size, harm * 4.0 ** (4 - bits)) for bits in (4, 8, 16)
        ]
        groups.append(search.Group((str(number),), size, options))
    for budget in (4, 5.5, 7, 16):
        choice = search.best_choice(groups, budget)
        fitting = [
            c
            for c in itertools.product(*(g.options for g in groups))
            if search.average_bits(groups, c) <= budget
        ]
        assert search.average_bits(groups, choice) <= budget
        assert sum(o.loss for o in choice) <= 1.3 * min(sum(o.loss for o in c) for c in fitting)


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
    assert all(label in drawn for label in ("searched", "at random", "float"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 4.2}, "at least 4.25"),
        ({"bits": 5, "formats": "mxfp6"}, "exportable"),
        ({}, "needs --bits"),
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
