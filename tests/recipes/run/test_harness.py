"""Tasks of lm-evaluation-harness, in runs and in studies. Their data is local."""

import json
import re
import shutil
import statistics
import sys
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer

import qat
from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.language.harness import Harness
from support import ROOT

CITIES = ["Oslo", "Lima", "Rome", "Bern"]
COUNTRIES = ["Norway", "Peru", "Italy", "Schweiz"]
# The manual's task, and one of the same data whose figure moves with every logit.
CAPITALS = re.search(r"# capitals.yaml\n(.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.S)[
    1
]
LIKELY = """
include: capitals.yaml
task: likely
process_results: !function scoring.of_answer
metric_list: [{metric: logp, aggregation: mean, higher_is_better: true}]
"""
SCORING = "def of_answer(doc, results):\n    return {'logp': results[doc['answer']][0]}\n"
GROUP = "group: all\ntask: [capitals]\naggregate_metric_list: [{metric: acc}]"
TASK = {"harness_tasks": "tasks/likely.yaml", "eval_batches": 1}


def write_data(countries):
    rows = [{"country": x, "cities": CITIES, "answer": n} for n, x in enumerate(countries)]
    Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture(autouse=True)
def _tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("tasks").mkdir()
    for name, text in (
        ("capitals.yaml", CAPITALS),
        ("likely.yaml", LIKELY),
        ("scoring.py", SCORING),
    ):
        Path("tasks", name).write_text(text)
    write_data(COUNTRIES)


@pytest.fixture
def model(inputs):
    return AutoModelForCausalLM.from_pretrained(inputs / "model")


@torch.no_grad()
def log_likelihoods(model, prompt="The capital of {} is", gap=" "):
    """Of each city, for each country."""

    def of(context, answer):
        tokens = torch.tensor([[byte + 3 for byte in (context + answer).encode()]])
        each = model(tokens[:, :-1]).logits.float().log_softmax(-1).gather(2, tokens[:, 1:, None])
        return float(each[0, -len(answer) :].sum())

    return torch.tensor([[of(prompt.format(x), gap + y) for y in CITIES] for x in COUNTRIES])


def logp(result):
    return {stage: x["likely/logp"]["value"] for stage, x in result["harness"]["scores"].items()}


def expected_logp(model, **options):
    return pytest.approx(float(log_likelihoods(model, **options).diagonal().mean()), abs=1e-5)


def harness_of(**settings):
    tasks = {"harness_tasks": ["tasks/likely.yaml"]}
    return Harness(resolve({"model": "tiny"} | tasks | settings), ByT5Tokenizer(extra_ids=0))


def test_a_folders_figures_are_those_worked_out_directly(command, model, capsys):
    Path("tasks/all.yaml").write_text(GROUP)
    result = command("eval", harness_tasks="tasks", harness_limit=3, eval_batches=1)
    printed = capsys.readouterr().out
    for stage in ("float", "direct_cast"):
        table = log_likelihoods(model if stage == "float" else qat.prepare(model, "mxfp4"))[:3]
        right = (table.argmax(1) == torch.arange(3)).float().tolist()
        for name, values in {"likely/logp": table.diagonal().tolist(), "all/acc": right}.items():
            mean, error = statistics.mean(values), statistics.stdev(values) / 3**0.5
            expected = {"value": mean, "stderr": error, "examples": 3, "shots": 0}
            found = result["harness"]["scores"][stage][name]
            assert found == pytest.approx(expected, abs=1e-5)
            assert f"{found['value']:.4f} ± {found['stderr']:.4f}" in printed
    declared = harness_of(harness_tasks=["tasks"]).higher_is_better
    assert declared == dict.fromkeys(result["harness"]["scores"]["float"], True)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 2, "control": True, "spec": "nvfp4"},
        {"steps": 2, "recipe": "lora", "eval_dtype": "bf16"},
        {"recipe": "gptq", "steps": None, "learning_rate": None, "spec": "nvfp4"},
    ],
    ids=["control", "lora", "gptq"],
)
def test_a_finished_run_takes_tasks_without_training(command, tmp_path, monkeypatch, settings):
    settings = settings | {"calibration_batches": 1}
    at_once = command("train", **settings, **TASK, out=tmp_path / "at-once")
    assert len(set(logp(at_once).values())) == len(at_once["loss"])
    first = command("train", **settings, eval_batches=1)
    assert (first["loss"], "harness" in first) == (at_once["loss"], False)
    monkeypatch.setattr(TaskModule, "training_step", lambda *_: 1 / 0)
    monkeypatch.setattr(qat.transforms, "gptq", lambda *_: 1 / 0)
    monkeypatch.delattr(Runner, "score")
    later = command("train", **settings, **TASK)
    assert (later["harness"], later["fidelity"]) == (at_once["harness"], first["fidelity"])
    monkeypatch.delattr(Harness, "score")
    assert command("train", **settings, **TASK) == later


def test_an_export_scores_as_its_run_and_needs_no_task(command, tmp_path):
    trained = logp(command("train", steps=2, **TASK))
    Path("tasks").rename("hidden")
    main(["export", "--run", "run", "--out", "export"])
    Path("hidden").rename("tasks")
    served = command("eval", model="export", out=tmp_path / "served", **TASK)
    assert logp(served)["direct_cast"] == pytest.approx(trained["qat"], abs=1e-5)


def test_scores_outlast_other_prompts_but_not_other_data(command):
    first = command("eval", **TASK)
    assert command("eval", eval_batches=1, eval_prompts="a")["harness"] == first["harness"]
    write_data(COUNTRIES[::-1])
    assert logp(command("eval", **TASK))["float"] != logp(first)["float"]


def test_the_digest_has_each_setting_and_the_tasks_code():
    options = {}, {"harness_limit": 2}, {"harness_shots": 1}, {"harness_batch_size": 2}
    digests = [harness_of(**x).digest for x in options]
    assert harness_of(harness_shots=1).digest == digests[2]
    Path("tasks/scoring.py").write_text(SCORING + "OTHER = 1\n")
    assert len({*digests, harness_of().digest}) == 5


def test_every_model_gets_the_same_shots(model):
    harness = harness_of(harness_shots=1)
    scores = harness.score(model)
    assert scores["scores"]["likely/logp"]["shots"] == 1
    assert harness.score(model) == scores


def test_a_bootstrap_starts_no_processes(model, monkeypatch, capsys):
    Path("tasks/likely.yaml").write_text(LIKELY.replace("mean", "perplexity"))
    monkeypatch.setattr("multiprocessing.Pool", None)
    assert harness_of().score(model)["scores"]["likely/logp"]["stderr"] > 0
    assert capsys.readouterr().out == ""


def test_the_model_keeps_its_own_head_and_its_autocast(model):
    model.config.tie_word_embeddings = True
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    with torch.autocast("cpu", torch.bfloat16):
        expected = expected_logp(model)
        assert harness_of().score(model)["scores"]["likely/logp"]["value"] == expected


def test_the_weights_may_lie_elsewhere_than_the_model_computes(model, monkeypatch):
    monkeypatch.setattr(type(model), "device", torch.device("meta"))
    scores = harness_of().score(model, torch.device("cpu"))["scores"]
    assert scores["likely/logp"]["value"] == expected_logp(model)


def test_a_chat_template_is_used_when_asked_for(flags, command, inputs, model, capsys):
    folder = shutil.copytree(inputs / "model", "chat")
    template = "<{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    ByT5Tokenizer(extra_ids=0, chat_template=template).save_pretrained(folder)
    assert logp(command("eval", model=folder, **TASK))["float"] == expected_logp(model)
    assert "--harness-chat uses the model's chat template" in capsys.readouterr().err
    main(["eval", "--harness-chat", *flags(model=folder, **TASK)])
    result = json.loads(Path("run/result.json").read_text())
    assert logp(result)["float"] == expected_logp(model, prompt="<The capital of {} is>", gap="")


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        ("", {"harness_tasks": "helaswag"}, "'helaswag' is not a task.*did you mean hellaswag"),
        ("", {"harness_tasks": "none.yaml"}, "cannot load none.yaml: FileNotFoundError"),
        ("", {"harness_tasks": "tasks/bad.yaml"}, "defines no task"),
        ("", {"harness_tasks": None, "harness_limit": 2}, "no effect without harness_tasks"),
        ("", {"harness_limit": 0}, "harness_limit must be"),
        ("", {"harness_chat": True}, "needs a chat template"),
        ("", {"trainer.devices": 2, "trainer.accelerator": "cpu"}, "needs one device"),
        ("task: [", {}, "cannot load tasks: ParserError.*bad.yaml"),
        ("group: bad\ntask: capitals", {}, "group bad is empty"),
        ("{}doc_to_text:", {}, "cannot load tasks: TypeError: in doc_to_text"),
        ("task: bad\ninclude: none.yaml", {}, "bad.yaml has a bad include"),
        ("{}dataset_kwargs: {{data_files: none.jsonl}}", {}, "cannot load tasks: .*none.jsonl"),
        ("{}unsafe_code: true", {}, "bad runs code that the model writes"),
        ("{}description: '{{{{ absent }}}}'", {}, "bad cannot make its prompts"),
    ],
)
def test_what_cannot_be_scored_is_refused_first(command, text, settings, cause):
    Path("tasks/bad.yaml").write_text(text.format("task: bad\ninclude: capitals.yaml\n"))
    with pytest.raises(SystemExit, match=cause):
        command("train", **{"harness_tasks": "tasks"} | settings)
    assert not Path("run").exists()


def test_a_groups_file_brings_its_own_tasks_alone():
    Path("tasks/all.yaml").write_text(GROUP)
    Path("tasks/logging.yaml").write_text("group: of another tool")
    figures = harness_of(harness_tasks="tasks/all.yaml").higher_is_better
    assert set(figures) == {"all/acc", "capitals/acc", "capitals/acc_norm"}


@pytest.mark.parametrize("sources", ["tasks", "tasks/capitals.yaml, tasks/likely.YML"])
def test_files_have_any_yaml_suffix_and_may_have_commas_between(sources):
    Path("tasks/likely.yaml").rename("tasks/likely.YML")
    figures = harness_of(harness_tasks=sources).higher_is_better
    assert set(figures) == {"likely/logp", "capitals/acc", "capitals/acc_norm"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("other.yml", GROUP, "only in a .yaml file; rename .*other.yml"),
        ("other.yml", CAPITALS, "other.yml has .* the name of another task"),
        ("other.yaml", "group: other\ntask: [capitols]", "lists capitols, which is neither"),
    ],
    ids=["suffix", "name", "member"],
)
def test_no_file_of_a_folder_is_passed_over(name, text, cause):
    Path("tasks", name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        harness_of(harness_tasks="tasks")


def test_groups_share_a_task_only_under_the_same_settings(model):
    Path("tasks/all.yaml").write_text(GROUP)
    Path("tasks/more.yaml").write_text(more := GROUP.replace("all", "more"))
    assert {"all/acc", "more/acc"} < set(harness_of(harness_tasks="tasks").higher_is_better)
    Path("tasks/more.yaml").write_text(more + "\nnum_fewshot: 1")
    with pytest.raises(ValueError, match="more and another group give capitals different"):
        harness_of(harness_tasks="tasks")
    Path("tasks/more.yaml").write_text(more.replace("capitals", "all") + "\nnum_fewshot: 1")
    assert harness_of(harness_tasks="tasks").score(model)["scores"]["capitals/acc"]["shots"] == 1


def test_a_task_that_gives_no_figure_is_an_error(model):
    Path("tasks/none.yaml").write_text(
        "task: none\ninclude: capitals.yaml\nmetric_list: [{metric: perplexity}]"
    )
    with pytest.raises(ValueError, match="task none gave no figure"):
        harness_of(harness_tasks="tasks").score(model)


def test_a_task_is_named_once():
    with pytest.raises(ValueError, match="names likely twice"):
        harness_of(harness_tasks=["tasks", "tasks/likely.yaml"])


def test_the_extra_is_named_where_it_is_missing(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(SystemExit, match=r"pip install '\.\[harness\]'"):
        command("train", **TASK)
    assert not Path("run").exists()


def test_a_study_ranks_by_a_tasks_figure(inputs, model, monkeypatch, capsys):
    run = {
        "model": str(inputs / "model"),
        "eval": [str(inputs / "eval.txt"), str(inputs / "train.txt")],
    }
    run |= {"seq_len": 32, "eval_batches": 1}
    study = {"run": run, "grid": {"spec": ["mxfp4", "mxfp8"]}}
    monkeypatch.setattr("qat_recipes.ablation.runner.write_report", lambda *_: None)
    ablate(study, "study")
    run["harness_tasks"] = "tasks/likely.yaml"  # its cells lack that, and run again
    rows = ablate(study | {"rank_by": "likely/logp"}, "study")
    assert [row.value for row in rows] == sorted((row.value for row in rows), reverse=True)
    for row in rows:
        spec = row.variant.spec
        assert row.value == expected_logp(qat.prepare(model, spec) if spec else qat.restore(model))

    monkeypatch.delattr(Harness, "score")
    Path("study.json").write_text(json.dumps(study))
    main(["ablate", "study.json", "--out", "study", "--rank-by", "likely/logp"])
    assert f"{rows[0].metrics['likely/logp stderr']:.4f}" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"rank_by must be .*likely/logp"):
        ablate(study | {"rank_by": "likely/acc"}, "study")
    with pytest.raises(ValueError, match="rank_on has no effect"):
        ablate(study | {"rank_by": "likely/logp", "rank_on": "eval.txt"}, "study")
