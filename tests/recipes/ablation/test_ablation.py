"""Ablation studies, from Python and from the command."""

import argparse
import csv
import dataclasses
import html.parser
import json
import types

import numpy as np
import pytest
import torch
import yaml

import qat
from qat import Cast, Spec
from qat_recipes.ablation import Study, ablate
from qat_recipes.ablation.statistics import paired_interval
from qat_recipes.cli import main
from qat_recipes.cli.commands import STUDIES
from qat_recipes.run.runner import Runner
from support.models import mlp

GRID = {"format": ["e2m1", "e4m3fn"], "scale_rounding": ["floor", "even"]}


class Regression:
    """A model and its metric, which counts its calls on quantized models."""

    def __init__(self):
        self.model, self.batches, self.seen = mlp(), torch.randn(6, 8, 32), []
        self.targets = self.model(self.batches).detach()

    def evaluate(self, model):
        if spec := getattr(model[0], "spec", None):
            self.seen.append(spec)
        return (model(self.batches) - self.targets).square().mean((1, 2))

    def run(self, folder, evaluate=None, train=None, **study):
        return ablate(
            {"grid": GRID} | study, folder, self.model, evaluate or self.evaluate, train=train
        )


def test_axes_move_the_roles_that_they_name():
    grid = {
        "spec": ["fp8_pretrain"],
        "Rounding": ["up"],
        "grad_output.format": ["e5m2fnuz"],
        "input+grad_output.amax": [2.0],
        "rules": {"keep": {"0": None}},
        "output": [None, "mxfp8"],
    }
    _, first, second = Study(grid).variants()
    assert first.spec == Spec(
        Cast("e4m3fn", "tensor", rounding="up", amax=2),
        Cast("e4m3fn", "tensor", rounding="up"),
        Cast("e5m2fnuz", "tensor", amax=2),
    )
    assert (first.rules, second.spec.output, first.labels["output"]) == (
        {"0": None},
        Cast.preset("mxfp8"),
        "null",
    )


def test_the_ranking_bits_and_paired_differences(tmp_path):
    subject = Regression()
    rows = subject.run(
        tmp_path,
        baseline={"format": "E2M1", "scale_rounding": "even"},
        exclude=[{"format": "e4m3fn", "scale_rounding": ["floor"]}],
    )
    assert [(row.variant.name, row.bits) for row in rows[:2]] == [
        ("float", 16),
        ("format=e4m3fn, scale_rounding=even", pytest.approx(8.29, abs=0.01)),
    ]
    assert len(rows) == 4
    fp4, fp8 = (
        subject.evaluate(qat.prepare(subject.model, Spec.preset("mxfp4", format=name))).detach()
        for name in GRID["format"]
    )
    assert rows[1].difference == pytest.approx(float((fp8 - fp4).mean()))
    assert float((fp8 - fp4).min()) < rows[1].low < rows[1].difference < rows[1].high < 0


def test_the_interval_has_its_stated_coverage():
    random = np.random.default_rng(0)
    differences = random.normal(size=400)
    low, high = paired_interval(differences, np.ones(400))
    assert high - low == pytest.approx(2 * 1.96 * differences.std() / 20, rel=0.07)


def test_a_killed_study_resumes_and_an_edited_one_reruns_only_what_changed(tmp_path):
    subject, stop = Regression(), [True]

    def evaluate(model):
        if len(subject.seen) == 2 and stop and stop.pop():
            raise KeyboardInterrupt
        return subject.evaluate(model)

    with pytest.raises(KeyboardInterrupt):
        subject.run(tmp_path, evaluate)
    subject.run(tmp_path, evaluate)
    assert len(subject.seen) == len(set(subject.seen)) == 4
    subject.run(tmp_path, evaluate, grid=GRID | {"format": ["e2m1", "int4"]})
    assert len(subject.seen) == 6
    for edit in (lambda: subject.targets.add_(1), lambda: subject.model[0].bias.data.add_(1e-7)):
        subject.seen.clear()
        edit()
        subject.run(tmp_path, evaluate)
        assert len(subject.seen) == 4


def test_a_failed_cell_does_not_stop_the_rest_and_is_tried_again(tmp_path):
    subject, broken = Regression(), {"e2m1"}

    def train(model, learning_rate=0.0):
        if getattr(model[0], "quantizing", False) and model[0].spec.weight.format.name in broken:
            raise RuntimeError("out of <memory>")
        model[0].weight.data += learning_rate * torch.randn(48, 32)
        return [3, 2, 1]

    study = {
        "grid": {"format": GRID["format"], "learning_rate": [0.01, float("inf")]},
        "seeds": [0, 1],
        "train": train,
    }
    rows = subject.run(tmp_path, **study)
    failed, diverged = "failed: RuntimeError: out of <memory>", "not finite in 2 of 2 seeds"
    assert sorted(row.status for row in rows) == [failed, failed, diverged, diverged, "ok", "ok"]
    in_float, cast = sorted(rows[:2], key=lambda row: -row.bits)
    assert (in_float.variant.name, in_float.is_baseline) == ("float, learning_rate=0.01", True)
    assert cast.difference == pytest.approx(cast.value - in_float.value)
    assert cast.seed_spread > 0
    assert cast.curve == [3, 2, 1]
    broken.clear()
    assert sum(row.status == "ok" for row in subject.run(tmp_path, **study)) == 3


def test_what_the_train_function_refers_to_is_part_of_a_cell_on_any_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    subject = Regression()

    def shifted_by(shift):
        def train(model):
            model[2].bias.data += shift

        return train

    for shift in (1.0, 2.0, 2.0):
        assert subject.run(tmp_path, train=shifted_by(shift))[0].value == pytest.approx(
            shift**2, rel=0.1
        )
    assert len(subject.seen) == 8


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (
            {"grid": {"format": ["e4m3fn", "e2m1"], "overflow": ["nonfinite"]}},
            "format=e2m1, overflow=nonfinite: .*list it under exclude",
        ),
        ({"grid": {"rules": [None, {"3": None}]}}, "matches no module"),
        ({"grid": {"formt": ["e2m1"]}}, "an axis must be one of"),
        ({"grid": {"format": "e2m1"}}, "must be a list"),
        ({"grid": {"grad_output.rounding": ["up"]}}, "no cast to change"),
        ({"grid": {"steps": [1]}}, "no effect without train"),
        ({"grid": {"block": list(range(1, 200)), "amax": list(range(1, 200))}}, "more than 10,000"),
        ({"baseline": {"format": "e2m1"}}, "picks 2"),
        ({"exclude": [{"format": "e2m2"}]}, "got 'e2m2'"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"sedes": [1]}, "got 'sedes'"),
    ],
)
def test_the_whole_grid_is_checked_before_the_first_run(tmp_path, study, message):
    subject = Regression()
    with pytest.raises(ValueError, match=message):
        subject.run(tmp_path / "out", **study)
    assert not subject.seen
    assert not (tmp_path / "out").exists()


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    names = ["=1+1", "<script>alert(1)</script>", "$\\bad{$", '"a", b']
    Regression().run(
        tmp_path,
        name="<b>mine</b>",
        grid={"spec": dict.fromkeys(names, "mxfp4"), "rounding": ["up"]},
    )
    with (tmp_path / "results.csv").open(newline="") as file:
        assert [row["spec"] for row in csv.DictReader(file)] == ["", "'=1+1", *names[1:]]

    tags, texts, page = [], [], html.parser.HTMLParser()
    page.handle_starttag, page.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    page.feed((tmp_path / "report.html").read_text())
    assert {*names, "<b>mine</b>"} <= set(texts)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:5] for _, attributes in tags if "src" in attributes] == ["data:"] * 2


@pytest.mark.parametrize("name", STUDIES)
def test_the_shipped_studies_are_sound(name):
    study = Study.load(STUDIES[name])
    variants = study.variants()
    assert (
        len({study.settings_of(variant, 0).quantization()[0] for variant in variants})
        == len(variants)
        > 8
    )


def test_the_command_splits_cells_among_workers_and_agrees_with_train(command, inputs, tmp_path):
    data = {
        "model": str(inputs / "model"),
        "train": str(inputs / "train.txt"),
        "eval": str(inputs / "eval.txt"),
    }
    run = data | {"steps": 6, "batch-size": 4, "seq_len": 32, "learning_rate": 0.01}
    (tmp_path / "study.yaml").write_text(
        yaml.safe_dump({"run": run, "train": True, "grid": {"spec": ["mxfp4", "fp8"]}})
    )
    main(
        ["ablate", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "study"), "--workers", "2"]
    )
    cells = {
        cell["variant"]: cell
        for cell in (json.loads(path.read_text()) for path in tmp_path.glob("study/cells/*.json"))
    }
    assert [len(cell["curve"]) for cell in cells.values()] == [6] * 3
    with (tmp_path / "study/results.csv").open(newline="") as file:
        losses = {row["variant"]: float(row["loss"]) for row in csv.DictReader(file)}
    trained = command("train", control=True)["loss"]
    assert (losses["float"], losses["spec=mxfp4"]) == pytest.approx(
        (trained["control"], trained["qat"]), rel=1e-3
    )


def test_a_metric_can_rise_a_stored_amax_is_calibrated_and_a_tag_starts_afresh(tmp_path):
    subject, amaxes = Regression(), []

    def closeness(model):
        if hasattr(model[0], "input_amax"):
            amaxes.append(float(model[0].input_amax))
        return -subject.evaluate(model)

    def run(tag):
        study, batches = {"grid": {"spec": ["nvfp4", "fp8"]}}, [torch.full((2, 32), 9.0)]
        options = {"metric": "closeness", "higher_is_better": True, "calibration": batches}
        return ablate(study, tmp_path, subject.model, closeness, tag=tag, **options)

    for tag in ("one", "one", "two"):
        assert [row.variant.name for row in run(tag)] == ["float", "spec=fp8", "spec=nvfp4"]
    assert amaxes == [9] * 4
    assert "bits,closeness," in (tmp_path / "results.csv").read_text()


@dataclasses.dataclass
class Shifter:
    shift: float = 1.0

    def __call__(self, model):
        model[2].bias.data += self.shift


def on_a_class(shift):
    options = type("Options", (), {"shift": shift})
    return lambda model: Shifter(options.shift)(model)


def on_a_module(shift):
    names = {"options": types.ModuleType("options"), "Shifter": Shifter}
    names["options"].shift = shift
    return eval("lambda model: (lambda: Shifter(options.shift)(model))()", names)


def in_a_loader(shift):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.full((1,), shift)))
    return torch.no_grad()(lambda model: Shifter(next(iter(loader))[0])(model))


def on_a_namespace(shift):
    options = argparse.Namespace(shift=np.float32(shift))
    return lambda model: Shifter(float(options.shift))(model)


def on_a_method(shift):
    return Shifter(shift).__call__


@pytest.mark.parametrize(
    "shifting", [Shifter, on_a_method, on_a_namespace, on_a_class, on_a_module, in_a_loader]
)
def test_a_setting_on_an_object_is_part_of_a_cell(tmp_path, shifting):
    subject = Regression()
    for shift in (1.0, 2.0, 2.0):
        rows = subject.run(tmp_path, train=shifting(shift), grid={"spec": ["mxfp8"]})
        assert rows[0].value == pytest.approx(shift**2, rel=0.1)
    assert len(subject.seen) == 2


def test_training_with_hidden_state_is_reused_only_under_a_tag(tmp_path, capsys):
    subject, shifts = Regression(), (1.0 for _ in range(9))
    for tag, runs in (("", 1), ("", 2), ("mine", 3), ("mine", 3)):
        options = {"train": lambda model: Shifter(next(shifts))(model), "tag": tag}
        ablate({"grid": {"spec": ["mxfp8"]}}, tmp_path, subject.model, subject.evaluate, **options)
        assert len(subject.seen) == runs
    assert "refers to a generator" in capsys.readouterr().err


def test_a_cut_cell_is_named_and_run_again(tmp_path, capsys):
    subject = Regression()
    values = [row.value for row in subject.run(tmp_path)]
    cell = next(path for path in tmp_path.glob("cells/*.json") if "e2m1" in path.read_text())
    for path in (cell, tmp_path / "study.json"):
        path.write_text(path.read_text()[:9])
    assert [row.value for row in subject.run(tmp_path)] == values
    assert (len(subject.seen), f"{cell} is damaged" in capsys.readouterr().err) == (5, True)


def test_a_diverged_cell_is_recorded_and_not_tried_again(inputs, tmp_path, monkeypatch):
    run = {name: str(inputs / f"{name}.txt") for name in ("train", "eval")}
    run |= {"model": str(inputs / "model"), "steps": 3, "seq_len": 32}
    overflowing = {"input": {"preset": "fp8", "amax": 0.001, "overflow": "nonfinite"}}
    study = {"run": run, "train": True, "grid": {"spec": {"overflowing": overflowing}}}
    for _ in range(2):
        rows = ablate(study, tmp_path)
        assert [(row.status, len(row.curve)) for row in rows] == [
            ("ok", 3),
            ("diverged in 1 of 1 seeds", 1),
        ]
        monkeypatch.setattr(Runner, "fit", None)
    for path in tmp_path.rglob("*.json"):
        json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"run": {"steps": 5}}, {}, "run.steps has no effect without train: true"),
        ({"run": {"trainer": {"gradient_clip_val": 2}}}, {}, "gradient_clip_val has no effect"),
        ({"run": {"checkpoint-every": 5}, "train": True}, {}, "checkpoint_every has no effect"),
        ({"run": {"eval-every": 5}, "train": True}, {}, "eval_every has no effect in a study"),
        ({"run": {"eval_prompts": ["a"]}}, {}, "eval_prompts has no effect"),
        ({"spec": "fp8", "grid": {"spec": ["mxfp8"]}}, {}, "spec has no effect"),
        ({}, {"higher_is_better": True}, "no effect without model"),
        ({"run": {"seq_len": 8}}, {"model": mlp(), "evaluate": len}, "no effect on a model of"),
    ],
)
def test_a_setting_with_no_effect_is_an_error(tmp_path, changes, options, message):
    with pytest.raises(ValueError, match=message):
        ablate({"grid": GRID} | changes, tmp_path, **options)
