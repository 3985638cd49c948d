"""`mxfp4_rotated` in the runtimes themselves."""

from copy import deepcopy

import pytest
import torch

import qat
from qat.exporting.runtimes import VLLM_ROTATES
from runtimes.cells import Setup, Subject
from runtimes.comparison import Trained, distance
from runtimes.served import LoadError
from runtimes.test_behaviours import stop_refusing
from support import architectures
from support.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer to export")

DENSE = (
    *("llama", "llama_tied", "mistral", "qwen3", "gemma2", "gemma3_text", "gemma3", "olmo2"),
    *("granite", "cohere", "llava"),
)
WITH_EXPERTS = ("qwen3_moe", "mixtral", "olmoe", "glm4_moe", "granite_moe", "llama4_text", "llama4")


def rotated(rules):
    return Setup("mxfp4_rotated", rules).for_runtime("vllm")


def test_the_families_that_are_allowed_are_those_that_are_tried():
    configs = [
        architectures.model_class(name).config_class(**deepcopy(ARCHITECTURES[name].config))
        for name in (*DENSE, *WITH_EXPERTS)
    ]
    assert {config.model_type for config in configs} == set(VLLM_ROTATES)


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        *((name, {}) for name in DENSE),
        *((name, {"*.experts": None}) for name in WITH_EXPERTS),
        ("qwen3", {"*.0.mlp": "mxfp4", "*.1.self_attn": None}),
        ("qwen3_moe", {"*.experts": "mxfp4"}),
    ],
)
def test_vllm_serves_it(name, rules, tmp_path, vllm):
    subject = Subject(name, tmp_path, vllm)
    model = subject.train(rotated(rules))
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    assert subject.faults("vllm", folder, Trained(model, subject.batch)) == []
    # In bf16, rounding errors grow into whole steps of the inputs' casts. In fp32 they do not.
    folder = qat.export(model.float(), tmp_path / "export", runtime="vllm")
    served = subject.serve("vllm", folder, dtype="float32")
    with torch.no_grad():
        assert distance(served.logits, model(**subject.batch).logits[0]) < 1e-3


@pytest.mark.parametrize(
    ("name", "rules", "reason"),
    [
        ("qwen2", {}, "has a bias"),
        ("qwen3_moe", {}, "neither experts nor heads"),
        ("llama", {"lm_head": "mxfp4_rotated"}, "neither experts nor heads"),
        ("phi3", {}, "in this family"),
    ],
)
def test_what_is_refused_would_fail_in_vllm(name, rules, reason, tmp_path, vllm, monkeypatch):
    subject = Subject(name, tmp_path, vllm)
    assert reason in subject.refusal(rotated(rules), "vllm")
    stop_refusing(monkeypatch)
    folder = qat.export(subject.train(rotated(rules)), tmp_path / "export", runtime="vllm")
    with pytest.raises(LoadError):
        subject.serve("vllm", folder)


def test_transformers_would_load_another_model_and_so_is_refused(tmp_path):
    subject, setup = Subject("llama", tmp_path, None), rotated({})
    for runtime in (None, "transformers"):
        assert "ignores the rotation; pass runtime='vllm'" in subject.refusal(setup, runtime)
    assert "one spec" in subject.refusal(rotated({"*.k_proj": "mxfp4"}), "vllm")
    model = subject.train(setup)
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    readme = (folder / "README.md").read_text()
    assert "refuses tensor parallelism" in readme
    assert "Do not use it" in readme
    loaded = architectures.model_class("llama").from_pretrained(folder)
    with torch.no_grad():
        own, other = (x(**subject.batch).logits[0].float() for x in (model, loaded))
    assert distance(other, own) > 1


@pytest.mark.parametrize("rule", ["even", "floor"])
def test_our_own_loader_gives_the_trained_model_back(rule, tmp_path):
    subject = Subject("llama", tmp_path, None)
    setup = Setup(qat.Spec.preset("mxfp4_rotated", scale_rounding=rule), {"*.0.mlp": "mxfp8"})
    model = subject.train(setup.for_runtime("vllm")).float()
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    loaded = qat.prepare(qat.exporting.dequantize(folder, frozen=True))
    with torch.no_grad():
        assert torch.equal(loaded(**subject.batch).logits, model(**subject.batch).logits)
