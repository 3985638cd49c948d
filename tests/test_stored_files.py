"""Files of each format version still open. The samples are never written again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from transformers import AutoModelForCausalLM

import qat
from qat import Cast, Spec
from qat_recipes.ablation import ablate
from qat_recipes.cli import main
from qat_recipes.run import identity
from qat_recipes.run.checkpoints import newest_checkpoint
from qat_recipes.run.config import resolve
from qat_recipes.run.identity import identity_of
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.fingerprints import digest, file_stamps
from support.jobs import stored_state
from support.models import llama

SAMPLES = Path(__file__).parent / "samples"
DATA = {"model": "tiny", "eval": "text.txt", "seq_len": 16}


class Small(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the samples, in which nothing can be measured again."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog " * 2)
    monkeypatch.delattr(Runner, "score")


def test_a_hugging_face_checkpoint():
    model = qat.prepare(AutoModelForCausalLM.from_pretrained(SAMPLES / "pretrained-v1"))
    specs = {name.split(".")[-1]: x.spec for name, x in qat.quantized_layers(model).items()}
    assert specs == {"o_proj": Spec.preset("mxfp8"), "up_proj": Spec.preset("nvfp4")}
    assert model.model.layers[0].mlp.up_proj.input_amax == 2.5


def test_a_spec_file():
    weight, output = Cast(qat.Format(3, 0), (16, 16)), qat.wire.MX4(16)
    expected = Spec(Cast.preset("nvfp4", amax="running"), weight, "float", output, torch.bfloat16)
    assert Spec.load(SAMPLES / "spec-v1.yaml") == expected


def test_a_checkpoint_of_version_2():
    class Taught(Small):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Linear(4, 1)

    module = qat.lightning.load_from_checkpoint(Taught, SAMPLES / "checkpoint-v2.ckpt")
    assert list(qat.quantized_layers(module)) == ["net"]
    assert (module.net.spec, module.net.input_amax) == (Spec.preset("fp8"), 3)


def test_a_checkpoint():
    layer = qat.lightning.load_from_checkpoint(Small, SAMPLES / "checkpoint-v1.ckpt").net
    assert (layer.spec, layer.quantizing, layer.input_amax) == (Spec.preset("fp8"), True, 3)


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("run", ["run-v1", "run-v2"])
def test_a_run(run):
    result = json.loads(Path(run, "result.json").read_text())
    Path(run, "result.json").unlink()
    main(["eval", "--out", run, *(f"--{name}={value}" for name, value in DATA.items())])
    assert json.loads(Path(run, "result.json").read_text())["loss"] == result["loss"]


@pytest.mark.usefixtures("stored")
def test_prompts_and_tasks_do_not_replace_the_scores_of_the_first_release():
    before = Path("run-v1/result.json").read_text()
    flags = [f"--{name}={value}" for name, value in DATA.items()]
    with pytest.raises(SystemExit, match="an earlier release scored"):
        main(["eval", "--out", "run-v1", *flags, "--eval-prompts", "the"])
    Path("words.jsonl").write_text('{"text": "the"}')
    Path("words.yaml").write_text(
        "{task: words, dataset_path: json, test_split: train, doc_to_text: '', doc_to_target: text,"
        " dataset_kwargs: {data_files: words.jsonl, cache_dir: cache}}"
    )
    with pytest.raises(SystemExit, match=r"an earlier release scored .* --harness-tasks"):
        main(["eval", "--out", "run-v1", *flags, "--harness-tasks", "words.yaml"])
    assert Path("run-v1/result.json").read_text() == before


@pytest.mark.usefixtures("stored")
def test_a_run_exports_though_its_data_is_now_read_differently_but_not_once_that_is_edited():
    stored = json.loads(Path("run-v1/run.json").read_text())
    stored["identity"]["eval data"] = "other tokens"
    Path("run-v1/run.json").write_text(json.dumps(stored))
    os.utime("run-v1/result.json", (2, 2))
    os.utime("text.txt", (1, 1))
    main(export := ["export", "--run", "run-v1", "--out", "out"])
    os.utime("text.txt", (3, 3))
    with pytest.raises(SystemExit, match="eval data changed"):
        main(export)


def test_a_sharded_checkpoint():
    state = stored_state(newest_checkpoint(SAMPLES / "sharded-v1"))
    assert state["model.lm_head.weight"].shape == (259, 32)


def test_a_run_and_a_study_that_knew_their_model_by_its_stamps(tmp_path, monkeypatch):
    from transformers import ByT5Tokenizer

    monkeypatch.chdir(tmp_path)
    for part in (llama(vocab_size=259), ByT5Tokenizer(extra_ids=0)):
        part.save_pretrained("model")
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog " * 2)
    data = DATA | {"model": "model"}

    def run_both():
        main(["eval", *(f"--{name}={value}" for name, value in data.items())])
        return [row.value for row in ablate({"run": data, "grid": {"spec": ["mxfp4"]}}, "study")]

    with monkeypatch.context() as version_1:
        version_1.setattr(identity, "model_digest", file_stamps)
        values = run_both()
    monkeypatch.delattr(Runner, "score")
    Path("model/README.md").write_text("My model")
    assert run_both() == values
    os.utime("model/model.safetensors", (1, 1))
    assert run_both() == values


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_study(version):
    rows = ablate({"run": DATA, "grid": {"spec": ["mxfp4"]}}, f"study-{version}")
    assert [row.status for row in rows] == ["ok", "ok"]
    assert {row.value for row in rows} == set(
        json.loads(Path(f"run-{version}/result.json").read_text())["loss"].values()
    )


@pytest.mark.parametrize(
    ("recipe", "own", "stored"),
    [
        ("finetune", {"seq_len": 8, "pretrain_steps": 2}, "9f4af57124d1"),
        ("distill", {"teacher": "t", "seq_len": 8, "train": "text"}, "0982292570bd"),
        ("lora", {"lora_rank": 2, "rules": {"lm_head": "fp8"}}, "9283809f7604"),
        ("pretrain", {}, "810698145de9"),
        ("image", {"image_size": 9}, "67c67fee79e3"),
        (
            "recommender",
            {"label": "a", "dense": ["b"], "features": ["c"], "table_rows": 5},
            "3c77398e7c03",
        ),
    ],
)
def test_each_recipes_runs_and_cells_keep_the_digests_that_they_were_stored_under(
    recipe, own, stored
):
    common = {"seed": 1, "steps": 7, "warmup": 0.5, "eval_batches": 3, "start_step": 1}
    common |= {"weight_decay": 0.2, "batch_size": 3, "calibration_batches": 2}
    common |= {"schedule": "cosine", "pretrain_learning_rate": 0.5}
    settings = resolve({"recipe": recipe}, common, own)
    assert digest([identity_of(settings, {}, train) for train in (True, False)])[:12] == stored
