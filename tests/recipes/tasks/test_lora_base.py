"""LoRA's frozen base: how it is held, and what a run keeps of it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, ByT5Tokenizer

import qat
from qat.ops.compact import contents_of
from qat.ops.contents import Codes, Floats
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.run.runner import Runner
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.lora import Lora
from qat_recipes.tasks.registry import task_for
from support.models import llama

QUICK = {"recipe": "lora", "steps": 2, "eval_batches": 1, "calibration_batches": 1}


def save_model(folder, seed=0):
    torch.manual_seed(seed)
    tokenizer = ByT5Tokenizer(extra_ids=0)
    llama(vocab_size=len(tokenizer), tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def export(tmp_path):
    def run():
        out = tmp_path / "out"
        main(["export", "--run", str(tmp_path / "run"), "--out", str(out), "--format", "packed"])
        return load_file(out / "packed.safetensors")

    return run


def saved_keys(run):
    (path,) = (run / "checkpoints").iterdir()
    return {key for key in torch.load(path, weights_only=True)["state_dict"] if "<" not in key}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("base", [None, "nvfp4"])
def test_the_base_stays_small_and_the_export_is_what_was_scored(
    base, model, command, export, tmp_path, monkeypatch
):
    scored, score = [], Runner.score
    monkeypatch.setattr(Runner, "score", lambda *a: scored.append(a[1].model) or score(*a))
    rules = '{"model.layers.1.mlp": {"input": "mxfp8"}}'
    result = command("train", model=model, lora_base=base, spec="nvfp4", rules=rules, **QUICK)
    for each in scored:
        for name, x in each.named_parameters():
            is_packed = base and "proj" in name and "layers.1.mlp" not in name
            wanted = Codes if is_packed else Floats
            assert x.dim() == 1 or "lora_" in name or isinstance(contents_of(x), wanted), name
    assert all("lora_" in key or "amax" in key for key in saved_keys(tmp_path / "run"))

    export()
    served = qat.load(llama(vocab_size=259, tie_word_embeddings=True), tmp_path / "out").eval()
    ids = torch.arange(20)[None]
    assert_same(served(ids).logits, scored[-1].eval()(ids).logits)
    assert result["loss"]["qat"] != result["loss"]["direct_cast"]


def test_a_run_exports_from_its_own_copy_of_the_base(model, command, export, tmp_path):
    command("train", model=model, lora_base="mxfp8", **QUICK)
    wanted = export()
    shutil.copyfile(
        save_model(tmp_path / "other", 1) / "model.safetensors", model / "model.safetensors"
    )
    assert_same(export(), wanted)
    shutil.rmtree(model)
    assert_same(export(), wanted)
    shutil.copytree(tmp_path / "other", tmp_path / "run/trained-with/base", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="missing or damaged"):
        export()


def test_a_run_keeps_its_base_when_the_hub_has_another(command, export, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--name"

    def publish(seed):
        save_model(repository / "snapshots" / (revision := str(seed) * 40), seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(revision)

    publish(0)
    settings = QUICK | {"model": "org/name", "schedule": "constant", "warmup": 0}
    straight = command("train", out=tmp_path / "straight", **settings | {"steps": 3})
    command("train", **settings)
    assert (tmp_path / "run/trained-with/base/model.safetensors").stat().st_nlink == 3
    wanted = export()
    publish(1)
    assert_same(export(), wanted)
    assert command("train", **settings | {"steps": 3})["loss"] == straight["loss"]


def test_a_checkpoint_that_holds_the_base_resumes_and_exports(
    model, command, export, tmp_path, monkeypatch
):
    settings = QUICK | {"model": model, "schedule": "constant", "warmup": 0}
    straight = command("train", out=tmp_path / "straight", **settings | {"steps": 3})
    with monkeypatch.context() as earlier:
        earlier.setattr(Lora, "rebuilt_keys", lambda *_: set())
        command("train", **settings)
    assert command("train", **settings | {"steps": 3})["loss"] == straight["loss"]
    assert any("base_layer" in key for key in saved_keys(tmp_path / "run"))
    wanted = export()
    for path in (model, tmp_path / "run/trained-with/base"):
        shutil.rmtree(path)
    (tmp_path / "run/trained-with/base.json").unlink()
    assert_same(export(), wanted)


@pytest.mark.parametrize("format", ["compressed-tensors", "packed"])
def test_a_quantized_checkpoint_is_its_own_packed_base(format, model, tmp_path):
    cast = qat.prepare(AutoModelForCausalLM.from_pretrained(model).float(), "mxfp4_weights")
    folder = qat.export(cast, tmp_path / "cast", format)
    base = task_for(resolve({"recipe": "lora", "model": str(folder), "lora_base": "mxfp4"}))
    base, ids = base.load_model(), torch.arange(20)[None]
    assert isinstance(contents_of(base.model.layers[0].mlp.up_proj.weight), Codes)
    assert_same(base(ids).logits, cast(ids).logits)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_16_bits_change_no_result(precision, model, command, tmp_path, monkeypatch):
    settings = QUICK | {"model": model, "trainer.precision": precision}
    small = command("train", **settings)
    monkeypatch.setattr(loading, "load_frozen", lambda name, *_: loading.load_weights(name))
    plain = command("train", out=tmp_path / "plain", **settings)
    for key in ("loss", "fidelity", "generations"):
        assert small[key] == plain[key]


def test_the_teacher_is_held_in_16_bits(model):
    teacher = task_for(resolve({"recipe": "distill", "model": str(model)})).load_teacher("cpu")
    assert all(contents_of(x) for x in teacher.parameters() if x.dim() > 1)
    plain, ids = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), torch.arange(20)
    assert_same(teacher(ids[None]).logits, plain(ids[None]).logits)


def test_a_packed_base_checkpoints_activations_unless_told():
    given = [{}, {"lora_base": "int4"}, {"lora_base": "int4", "activation_checkpointing": False}]
    found = [resolve({"recipe": "lora"}, x).activation_checkpointing for x in given]
    assert found == [False, True, False]


def test_bad_bases(flags, tmp_path):
    with pytest.raises(ValueError, match="lora_base must be one of nvfp4, mxfp4"):
        resolve({"recipe": "lora", "lora_base": "nf4"})
    with pytest.raises(SystemExit, match="packed base cannot be sharded"):
        main(["train", *flags(lora_base="int4", **QUICK, **{"trainer.strategy": "fsdp2"})])
    assert not (tmp_path / "run").exists()
