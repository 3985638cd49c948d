"""Several held-out sets, and what is reported beside the loss."""

import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM

import qat
from qat_recipes.cli import main
from qat_recipes.cli.tables import print_result
from qat_recipes.run import fidelity, stages
from qat_recipes.run.config import resolve
from qat_recipes.run.evaluation import Evaluation
from qat_recipes.run.figures import figures_of
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.tasks import Prediction
from qat_recipes.tasks.registry import task_for


@pytest.fixture
def other(tmp_path):
    path = tmp_path / "my notes, [v2].txt"
    path.write_text(topics["lambda"][:300], encoding="utf-8")
    return path


def read(folder, name="result.json"):
    return json.loads((folder / name).read_text())


def test_each_set_scores_as_it_does_alone(command, flags, inputs, other, tmp_path, capsys):
    sources = {"eval.txt": inputs / "eval.txt", other.name: other}
    main(["eval", *flags(eval=None), "--eval", *map(str, sources.values())])
    result, printed = read(tmp_path / "run"), capsys.readouterr().out
    assert re.search(rf"held out +eval.txt +{re.escape(other.name)}", printed)
    for name, source in sources.items():
        alone = command("eval", eval=source, out=tmp_path / f"{name} alone")
        assert result["sets"][name].items() <= alone.items()
        assert (alone["config"]["eval"], "sets" in alone) == (str(source), False)
    assert result["loss"] == result["sets"]["eval.txt"]["loss"]

    (config := tmp_path / "run.yaml").write_text(json.dumps({"eval": result["config"]["eval"]}))
    main(again := ["eval", *flags(eval=None), "--config", str(config)])
    assert printed in capsys.readouterr().out
    main(["export", "--run", str(tmp_path / "run"), "--out", str(tmp_path / "exported")])
    other.write_text("some other text, which is long enough to fill a window")
    with pytest.raises(SystemExit, match="differs in eval set 2"):
        main(again)


def test_the_names_of_sets():
    assert (
        resolve({"eval": ["[ab]*.txt"]}).eval == resolve({"eval": "[ab]*.txt"}).eval == "[ab]*.txt"
    )
    assert list(resolve({"eval": ["a/x.txt", "b/x.txt"]}).eval_sets) == ["a/x.txt", "b/x.txt"]
    with pytest.raises(ValueError, match="each set once"):
        resolve({"eval": ["a", "a"]})


def weights_in(model, checkpoints):
    state = torch.load(next(checkpoints.iterdir()), weights_only=True)["state_dict"]
    # LoRA's checkpoints leave out the frozen base.
    frozen = {key: x for key, x in model.named_parameters() if not x.requires_grad}
    model.load_state_dict(frozen | {key.removeprefix("model."): x for key, x in state.items()})
    return model.eval()


@torch.no_grad()
def by_definition(model, exact, text):
    divergences, agreements, added = [], [], []
    for window in torch.tensor([byte + 3 for byte in text.read_bytes()]).split(32):
        own, wanted = (m(window[None], labels=window[None]) for m in (model, exact))
        q, p = own.logits[0, :-1].double(), wanted.logits[0, :-1].double()
        divergences += kl_divergence(Categorical(logits=p), Categorical(logits=q)).tolist()
        agreements += (p.argmax(1) == q.argmax(1)).tolist()
        added.append(float(own.loss - wanted.loss))
    figures = np.mean(divergences), np.mean(agreements), max(added)
    return dict(zip(("kl", "agreement", "worst_window"), figures, strict=True))


@pytest.mark.parametrize("settings", [{}, {"control": True}, {"recipe": "lora"}], ids=str)
def test_the_figures_match_their_definitions(command, inputs, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("qat_recipes.tasks.base._CHUNK", 50)
    result = command("train", **settings, steps=3, batch_size=2, spec="mxfp4_weights")

    def load():
        return AutoModelForCausalLM.from_pretrained(inputs / "model")

    task = resolve(result["config"])
    trained = task.prepare(Runner(task_for(task)).build().model)
    exact = weights_in(load(), tmp_path / "run/control") if "control" in settings else load()
    for stage, model, wanted in (
        ("direct_cast", qat.prepare(load(), "mxfp4_weights"), load()),
        ("qat", weights_in(trained, tmp_path / "run/checkpoints"), exact),
    ):
        for name, value in by_definition(model, wanted, inputs / "eval.txt").items():
            figure = result["fidelity"][stage][name]
            assert figure["value"] == pytest.approx(value, rel=1e-3, abs=2e-6), (stage, name)
            assert figure["interval"][0] <= figure["value"] <= figure["interval"][1]
    assert result["fidelity"]["qat"]["against"] == ("control" if "control" in settings else "float")


def test_a_control_that_is_added_later_gives_the_same_figures(command, tmp_path):
    command("train", steps=2)
    at_once = command("train", steps=2, control=True, out=tmp_path / "at once")
    assert command("train", steps=2, control=True)["fidelity"] == at_once["fidelity"]


def test_a_float_model_that_does_not_fit_costs_only_its_figures(command, monkeypatch, capsys):
    step = TaskModule.validation_step

    def fill_up(self, batch, index):
        if self.reference and self.reference.model is not self.model:
            raise torch.OutOfMemoryError
        return step(self, batch, index)

    monkeypatch.setattr(TaskModule, "validation_step", fill_up)
    figures = command("train", steps=1)["fidelity"]
    assert figures["direct_cast"].keys() - figures["qat"].keys() == {"kl", "agreement"}
    assert "does not fit beside it" in capsys.readouterr().err


def test_masked_classes_and_ignored_labels_add_nothing():
    logits = torch.tensor([[0.0, 0.0, -torch.inf], [9.0, 0.0, 0.0]])
    other, labels = torch.tensor([[3.0, 1.0, 0.0], [0.0, 1.0, 0.0]]).log(), torch.tensor([0, -100])
    wanted, own = (Prediction(torch.ones(()), 1).with_logits(x, labels) for x in (logits, other))
    divergence, agreement = fidelity.divergence_and_agreement(own, wanted)
    assert (divergence, agreement, len(own)) == (pytest.approx(np.log(4 / 3) / 2), 1, 3)
    with pytest.raises(ValueError, match=r"\(1,\) for \(2, 3\)"):
        own.with_logits(logits, labels[:1])


def test_the_mean_recovery_and_the_windows_that_ended_worse(capsys):
    def figures(*left):
        random = np.random.default_rng(0)
        losses = {"float": [np.ones(20)] * 2, "direct_cast": [np.full(20, 2.0), np.full(20, 5.0)]}
        losses["qat"] = [1 + x + random.normal(0, 0.01, 20) for x in left]
        losses["qat"][0][3] += 1
        done = {
            stage: Evaluation([Score([*x], [1] * 20, {}, window_losses=[*x]) for x in sets])
            for stage, sets in losses.items()
        }
        return figures_of(done, ["[red]a", "b\x1b[2J"], True) | {"config": {"steps": 1}}

    result = figures(0.45, 0.4)
    first, second = (x["fidelity"]["qat"] for x in result["sets"].values())
    assert result["mean_recovery"]["value"] == pytest.approx((0.5 + 0.9) / 2, abs=0.005)
    assert np.diff(result["mean_recovery"]["interval"]) == pytest.approx(
        np.diff(result["recovery_interval"]) / 2, rel=0.15
    )
    assert (first["worst_window"]["window"], first["worse_windows"]["count"]) == (3, 1)
    assert second["worse_windows"]["interval"] == pytest.approx([0, 0.1611], abs=1e-4)
    print_result(result)
    printed = capsys.readouterr().out
    assert re.search(r"\[red\]a +b\\x1b\[2J +mean\W+recovery +50% .* 90% .* 70% ", printed)
    assert "mean_recovery" not in figures(0.45, -9)


def test_a_classifier_has_the_kl_and_the_agreement_but_no_windows(tmp_path):
    for split, shades in (("train", (0, 255)), ("a", (9, 200)), ("b", (90, 120))):
        for label, shade in enumerate(shades):
            (folder := tmp_path / split / str(label)).mkdir(parents=True)
            Image.new("L", (8, 8), shade).save(folder / "0.png")
    data = {"train": str(tmp_path / "train"), "eval": [str(tmp_path / name) for name in "ab"]}
    settings = {"recipe": "image", "image_size": 8, "batch_size": 2, "out": str(tmp_path / "run")}
    result, _ = stages.run(resolve(data, settings, {"pretrain_steps": 2, "steps": 1}), train=True)
    first, second = (result["sets"][name]["fidelity"]["qat"] for name in "ab")
    assert first.keys() == {"against", "added_loss", "kl", "agreement"}
    assert 0 < first["kl"]["value"] != second["kl"]["value"]
