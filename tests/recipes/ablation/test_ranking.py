"""A study ranks by any figure that a run reports, on any set."""

import csv
import json
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run.runner import Runner


@pytest.fixture
def run(inputs, tmp_path):
    (other := tmp_path / "<b>other.txt").write_text(topics["lambda"][:70], encoding="utf-8")
    sets = [str(inputs / "eval.txt"), str(other)]
    return {"model": str(inputs / "model"), "eval": sets, "seq_len": 32, "batch_size": 2}


def result_of(command, run, folder):
    (config := folder / "run.json").write_text(json.dumps(run))
    main([command, "--config", str(config), "--out", str(folder / "run")])
    return json.loads((folder / "run/result.json").read_text())["sets"]


def test_a_direct_cast_by_each_figure(run, tmp_path, monkeypatch, capsys):
    run |= {"eval_batches": 3}
    sets = result_of("eval", run, tmp_path)
    expected = {
        name: [x["fidelity"]["direct_cast"][name]["value"] for x in sets.values()]
        for name in ("kl", "agreement", "worst_window")
    } | {name: [x[name]["direct_cast"] for x in sets.values()] for name in ("loss", "perplexity")}
    study, out = {"run": run, "grid": {"spec": ["mxfp4", "mxfp8"]}}, tmp_path / "study"
    ablate(study, out)
    ablate(study | {"rank_by": "kl"}, out)  # its cells lack that, and run again
    monkeypatch.delattr(Runner, "score")
    for figure, values in expected.items():
        for on, value in (
            (None, np.mean(values)),
            ("eval.txt", values[0]),
            (run["eval"][1], values[1]),
        ):
            with monkeypatch.context() as quickly:
                quickly.setattr("qat_recipes.ablation.runner.write_report", lambda *_: None)
                rows = ablate(study | {"rank_by": figure, "rank_on": on}, out)
            found = {row.variant.name: row.value for row in rows}
            assert found["spec=mxfp4"] == pytest.approx(value)
            if figure in ("kl", "agreement"):
                assert list(found) == ["float", "spec=mxfp8", "spec=mxfp4"]

    (path := tmp_path / "study.json").write_text(json.dumps(study | {"run": run | {"eval": "x"}}))
    main(["ablate", "--out", str(out), "--rank-by", "kl", "--eval", *run["eval"], str(path)])
    assert "mean kl   kl on eval.txt   kl on <b>other.txt" in capsys.readouterr().out
    *_, last = csv.DictReader((out / "results.csv").read_text().splitlines())
    assert float(last["kl on eval.txt"]) == pytest.approx(expected["kl"][0])
    assert 0 < float(last["low"]) < float(last["mean kl"]) < float(last["high"])
    assert "<b>" not in (out / "report.html").read_text()


def test_a_trained_variant_by_its_recovery(run, inputs, tmp_path):
    spec = {"weight": {"format": "e2m1", "block": "tensor", "amax": 9.0}}  # it loses plenty
    model = AutoModelForCausalLM.from_pretrained(run["model"])  # once it has something to lose
    tokens = torch.tensor(list((inputs / "train.txt").read_bytes()[:512])).view(-1, 32) + 3
    optimizer = torch.optim.Adam(model.model.layers.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(folder := shutil.copytree(run["model"], tmp_path / "model"))
    run |= {"recipe": "distill", "train": str(inputs / "train.txt"), "steps": 2}
    run |= {"model": str(folder)}
    sets = result_of("train", run | {"spec": spec}, tmp_path)
    study = {"run": run, "train": True, "grid": {"spec": {"coarse": spec}}}
    assert sets["eval.txt"]["recovery"] is not None
    for name, figures in sets.items():
        expected = {x: figures["fidelity"]["qat"][x]["value"] for x in ("worse_windows", "kl")}
        if name == "eval.txt":
            expected = {"recovery": figures["recovery"]} | expected
        for figure, value in expected.items():
            rows = ablate(study | {"rank_by": figure, "rank_on": name}, tmp_path / "study")
            (row,) = (row for row in rows if row.variant.spec)
            assert row.value == pytest.approx(value)
            assert "recovery on <b>other.txt" not in row.metrics  # which has too few batches
    with pytest.raises(ValueError, match=r"needs 8 held-out batches, and <b>other\.txt has"):
        ablate(study | {"rank_by": "recovery"}, tmp_path / "study")


def test_a_recovery_that_a_run_withholds_is_not_ranked(run, inputs, tmp_path):
    run |= {"recipe": "distill", "train": str(inputs / "train.txt"), "steps": 1}
    figures = result_of("train", run | {"spec": "mxfp8"}, tmp_path)["eval.txt"]
    study = {"run": run, "train": True, "grid": {"spec": ["mxfp8"]}}
    _, row = ablate(study | {"rank_by": "recovery", "rank_on": "eval.txt"}, tmp_path / "study")
    assert row.value is None
    assert row.status == f"no recovery on eval.txt: {figures['recovery_withheld']}"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rank_by": "accuracy"}, "rank_by must be .*perplexity"),
        ({"rank_on": "test.txt"}, "rank_on must be one of eval.txt, <b>other.txt"),
        ({"rank_by": "recovery"}, "needs train: true"),
        ({"rank_by": "recovery", "train": True}, "distilled from itself"),
    ],
)
def test_a_ranking_that_cannot_be_made_is_refused_first(run, tmp_path, changes, cause):
    study = {"run": run | {"train": run["eval"][0]}, "grid": {"spec": ["mxfp4"]}}
    with pytest.raises(ValueError, match=cause):
        ablate(study | changes, tmp_path / "study")
    assert not (tmp_path / "study").exists()
