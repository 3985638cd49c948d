"""Tasks from outside the package, through every command."""

import csv
import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import qat
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.tasks.registry import task_for
from support import ROOT
from support.models import SIZES

CLASSIFIER = ["--recipe", "sentiment:Sentiment", "--model", "bert", "--max-length", "12"]
CLASSIFIER += ["--train", "train.jsonl", "--eval", "test.jsonl"]

# No tokenizer, no metric, data that is drawn at random as it is read, and an optimizer of its own.
REGRESSION = """
from dataclasses import dataclass
from pathlib import Path
import torch
from qat_recipes.tasks import Prediction, Settings, Task

@dataclass(frozen=True)
class Own(Settings):
    training_only = (*Settings.training_only, "momentum")
    momentum: float = 0.5
    notes: Path | None = None

class Noise:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.randn(32)

class Regression(Task):
    settings_class = Own
    defaults = {"train": "noise", "eval": "noise", "steps": 6, "learning_rate": 0.05}
    def load_data(self, source, for_training):
        return Noise()
    def build_model(self):
        return torch.nn.Linear(32, 1)
    def predict(self, model, x):
        return Prediction((model(x)[:, 0] - x[:, 0]).square().sum(), len(x))
    def build_optimizer(self, groups, fused):
        return torch.optim.SGD(groups, self.settings.learning_rate, self.settings.momentum)
"""
RESHAPING = """
    def before_qat(self, model, device, batches):
        model.extra = torch.nn.ReLU()
    def build_model"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, with their tasks, a small BERT, and reviews that one word gives away."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(ROOT / "examples/sentiment.py", tmp_path)
    Path("regression.py").write_text(REGRESSION)

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", "a", "the", "film", "was"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=len(words), **SIZES)
    for part in (tokenizer, transformers.BertForSequenceClassification(config)):
        part.save_pretrained("bert")
    draws = random.Random(0)
    for name in ("train", "test"):
        texts = [[words[5 + i % 2], *draws.choices(words[7:], k=1 + i % 5)] for i in range(48)]
        rows = [{"text": " ".join(text), "label": i % 2} for i, text in enumerate(texts)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    yield
    for name in ("sentiment", "regression"):
        sys.modules.pop(name, None)


def result_of(*arguments, out):
    main([*arguments, "--out", out])
    return json.loads(Path(out, "result.json").read_text())


def interrupt_at(batch, monkeypatch):
    """Have the next run stop at that batch. The list that is returned fills with those taken."""
    step, taken = TaskModule.training_step, []

    def interrupt_once(self, inputs, batch_idx):
        taken.append(batch_idx)
        if len(taken) == batch + 1:
            raise OSError("the machine went away")
        return step(self, inputs, batch_idx)

    monkeypatch.setattr(TaskModule, "training_step", interrupt_once)
    return taken


def test_a_text_classifier_trains_resumes_and_exports(monkeypatch):
    command = ["train", *CLASSIFIER, "--spec", "nvfp4", "--steps", "60", "--learning-rate", "3e-3"]
    unbroken = result_of(*command, out="unbroken")
    assert (unbroken["metric"], unbroken["config"]["max_length"]) == ("accuracy", 12)
    assert unbroken["accuracy"]["direct_cast"] < 0.7 < 0.95 < unbroken["accuracy"]["qat"]

    taken = interrupt_at(40, monkeypatch)
    with pytest.raises(SystemExit, match="went away"):
        result_of(*command, out="run")
    assert result_of(*command, out="run")["loss"] == unbroken["loss"]
    assert taken[41:] == list(range(36, 60))

    main(["export", "--run", "run", "--out", "packed", "--format", "packed", *CLASSIFIER[:2]])
    main(["export", "--run", "run", "--out", "served", *CLASSIFIER[:2]])
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    rows = [json.loads(line) for line in Path("test.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained("served")
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([row["label"] for row in rows])
    exact = qat.load(load("bert"), "packed")(**inputs, labels=labels).loss.item()
    assert exact == pytest.approx(unbroken["loss"]["qat"], rel=1e-4)
    assert torch.equal(load("served")(**inputs).logits.argmax(1), labels)


def test_eval_search_and_ablate_agree_on_it():
    loss = result_of("eval", *CLASSIFIER, out="eval")["loss"]
    searched = result_of("search", *CLASSIFIER, "--bits", "4.25", "--trials", "0", out="search")
    assert (searched["float"], searched["budgets"][0]["loss"]) == (
        loss["float"],
        loss["direct_cast"],
    )

    Path("study.yaml").write_text("run: {max_length: 12}\ngrid: {spec: [mxfp4, fp8]}")
    main(["ablate", "study.yaml", *CLASSIFIER[:4], *CLASSIFIER[6:], "--out", "study"])
    with open("study/results.csv", newline="") as file:
        rows = {row["variant"]: row for row in csv.DictReader(file)}
    assert float(rows["spec=mxfp4"]["loss"]) == loss["direct_cast"]
    assert 0 < float(rows["spec=fp8"]["accuracy"]) < 1


def test_random_data_repeats_after_a_resume_and_a_table_needs_no_metric(monkeypatch, capsys):
    command = ["train", "--recipe", "regression:Regression", "--checkpoint-every", "2"]
    unbroken = result_of(*command, "--notes", "any/path", out="unbroken")
    assert (unbroken["metric"], unbroken["config"]["notes"]) == ("loss", "any/path")
    assert "loss" in capsys.readouterr().out
    interrupt_at(3, monkeypatch)
    with pytest.raises(SystemExit, match="went away"):
        result_of(*command, out="run")
    assert result_of(*command, out="run")["loss"] == unbroken["loss"]


def test_its_own_training_setting_is_an_axis_of_a_study():
    Path("study.yaml").write_text(
        "run: {recipe: 'regression:Regression'}\ntrain: true\ngrid: {momentum: [0, 0.9]}"
    )
    main(["ablate", "study.yaml", "--out", "study"])
    with open("study/results.csv", newline="") as file:
        losses = {row["variant"]: float(row["loss"]) for row in csv.DictReader(file)}
    trained = result_of(
        "train", "--recipe", "regression:Regression", "--momentum", "0.9", out="run"
    )
    assert losses["momentum=0.9"] == trained["loss"]["qat"] != losses["momentum=0"]


def test_a_result_is_not_reused_once_the_tasks_code_or_data_has_changed():
    command = ["eval", "--recipe", "regression:Regression", "--eval", "test.jsonl"]
    first = result_of(*command, out="run")
    Path("regression.py").write_text(REGRESSION + "\n# a remark\n")
    assert result_of(*command, out="run") == first
    Path("regression.py").write_text(REGRESSION.replace(".square()", ".abs()"))
    Path("test.jsonl").write_text("other")
    with pytest.raises(SystemExit, match="differs in eval data, task code"):
        result_of(*command, out="run")


def test_edited_code_exports_a_trained_run_only_if_it_gives_the_same_model():
    result_of("train", "--recipe", "regression:Regression", out="run")
    export = ["export", "--run", "run", "--format", "packed", "--out", "out"]
    export += ["--recipe", "regression:Regression"]
    Path("regression.py").write_text(REGRESSION + "UNUSED = 1\n")
    main(export)
    Path("regression.py").write_text(REGRESSION.replace("model(x)[", "model(x).relu()["))
    del sys.modules["regression"]
    with pytest.raises(SystemExit, match=r"code has changed since run was trained.*is now"):
        main(export)


def test_an_export_imports_a_task_only_if_the_user_names_it():
    result_of("train", "--recipe", "regression:Regression", out="run")
    Path("run/planted.py").write_text("open('marker', 'w').close()")
    stored = Path("run/run.json")
    stored.write_text(stored.read_text().replace("regression:Regression", "run.planted:Task"))
    for named, message in (
        ([], "if you trust it"),
        (["--recipe=regression:Regression"], "not regr"),
    ):
        with pytest.raises(SystemExit, match=rf"run\.json names .*{message}"):
            main(["export", "--run", "run", "--out", "out", *named])
    assert not Path("marker").exists()


def test_a_changed_model_folder_exports_only_if_it_gives_the_same_loss():
    result_of("train", *CLASSIFIER, "--steps", "30", "--learning-rate", "3e-3", out="run")
    config = json.loads(Path("bert/config.json").read_text())
    Path("bert/config.json").write_text(json.dumps(config))
    main(export := ["export", "--run", "run", "--out", "out", *CLASSIFIER[:2]])
    Path("bert/config.json").write_text(json.dumps(config | {"layer_norm_eps": 10.0}))
    with pytest.raises(SystemExit, match="bert has changed since run"):
        main(export)


def test_onnx_is_traced_on_the_call_that_predict_makes():
    import onnxruntime

    settings = ["--spec", "fp8", "--runtime", "onnxruntime", "--steps", "1"]
    result_of("train", *CLASSIFIER, *settings, out="run")
    main(["export", "--run", "run", "--recipe", "sentiment:Sentiment", "--out", "out"])
    inputs = transformers.AutoTokenizer.from_pretrained("out")(["good film"], return_tensors="np")
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, dict(inputs))
    assert logits.shape == (1, 2)


def test_a_random_split_gives_training_and_held_out_data_that_do_not_overlap():
    split = "torch.utils.data.random_split(range(100), [80, 20])[not for_training]"
    Path("regression.py").write_text(REGRESSION.replace("Noise()", split))
    task = task_for(resolve({"recipe": "regression:Regression"}))
    assert sorted([*task.training_data, *task.held_out_data]) == list(range(100))


def test_help_shows_its_flags(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "--recipe", "sentiment:Sentiment", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "The tokens to keep of each text. (type: int, default: 64)" in shown
    assert "--seq-len" not in shown


@pytest.mark.parametrize(
    ("recipe", "edit", "message"),
    [
        ("regresion:Regression", None, "cannot import the recipe .*No module named 'regresion'"),
        ("regression:Other", None, "has no attribute 'Other'"),
        ("regression.py", None, "recipe must be one of .*package.module:Class"),
        ("regression:Noise", None, "must subclass qat_recipes.tasks.Task"),
        ("regression:Regression", ("def predict", "def other"), "must define predict"),
        ("regression:Regression", ("@dataclass(frozen=True)", ""), "decorated with @dataclass"),
        ("regression:Regression", ('"steps"', '"stpes"'), "got 'stpes'"),
        ("regression:Regression", ("Noise()", "iter([])"), "a data set with a length"),
        ("regression:Regression", ("Noise()", "[]"), "noise has no examples"),
        ("regression:Regression", ("return Prediction", "return "), "must return a .*Prediction"),
        ("regression:Regression", (".sum()", ""), "loss must be one sum"),
        ("regression:Regression", ("notes:", "bits:"), "a setting called bits"),
        ("regression:Regression", ("Noise()", "__import__('absent')"), "absent, which is not"),
        ("regression:Regression", ("    def build_model", RESHAPING), "change weights only"),
    ],
)
def test_a_mistake_in_a_task_is_named(recipe, edit, message):
    Path("regression.py").write_text(REGRESSION.replace(*edit) if edit else REGRESSION)
    with pytest.raises(SystemExit, match=f"^qat: error: .*{message}"):
        main(["train", "--recipe", recipe])
