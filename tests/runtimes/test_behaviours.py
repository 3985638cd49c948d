"""The table of what runtimes do with each scheme, against the runtimes themselves."""

import os
from functools import partial
from importlib.metadata import distributions

import pytest
import torch

import qat
from qat import Cast
from qat.exporting import compressed_tensors, runtimes
from qat.exporting.compressed_tensors import config, plan, schemes
from runtimes.cells import RUNTIMES, Setup, Subject, options_of
from runtimes.comparison import Trained
from runtimes.served import LoadError
from support import architectures

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer to export")

WEIGHTS = {
    "fp8_tensor": Cast("e4m3fn", "tensor"),
    "fp8_row": Cast("e4m3fn", "row"),
    "fp8_block": Cast("e4m3fn", (128, 128)),
    "fp8_block_e8m0": Cast("e4m3fn", (128, 128), "e8m0", scale_rounding="rceil"),
    **{name: Cast.preset(name) for name in ("mxfp8", "mxfp4", "nvfp4")},
    **{name: qat.Spec.preset(f"{name}_weights").weight for name in ("int4", "int8")},
}
INPUTS = {
    "float": None,
    "fp8_tensor": Cast("e4m3fn", "tensor"),
    "fp8_static": Cast("e4m3fn", "tensor", amax="running"),
    "fp8_row": Cast("e4m3fn", "row"),
    "fp8_128": Cast("e4m3fn", 128),
    "fp8_128_e8m0": Cast("e4m3fn", 128, "e8m0", scale_rounding="rceil"),
    "mxfp8": Cast.preset("mxfp8"),
    "mxfp4_even": Cast.preset("mxfp4", scale_rounding="even"),
    "mxfp4_rceil": Cast.preset("mxfp4", scale_rounding="rceil"),
    "nvfp4": Cast.preset("nvfp4", amax="running"),
}
# For each kind of layer, an architecture and the layers that are cast.
LAYERS = {"linear": ("qwen3", "*.0.mlp"), "experts": ("qwen3_moe", "*.experts")}

# What the exporter refuses for vLLM in some families alone, and so the matrix never loads.
REFUSED = [
    ("llama4_text", Setup("fp8_block", {}), "fails"),
    ("llama_tied", Setup("fp8_block", {}), "fails"),
    ("falcon", Setup("fp8_block", {}), "fails"),
    ("nemotron_h", Setup("fp8_block", {}), "fails"),
    ("deepseek_v3", Setup(None, {"*.kv_b_proj": "fp8"}), "changed"),
    ("deepseek_v3", Setup(None, {"*.kv_b_proj": "nvfp4"}), "changed"),
    ("bert", Setup("fp8_row", {"bert.pooler.dense": "fp8_row"}), "fails"),
    ("bert", Setup("fp8_row", {"*.0.output.dense": None}), "fails"),
    ("whisper", Setup("fp8_row", {"*.conv?": None, "*.fc2": None}), "fails"),
    ("llama4", Setup(None, {"multi_modal_projector.linear_1": "fp8_row"}), "fails"),
    ("modernbert", Setup("fp8_row", {"head.dense": None, "*.0.mlp": "int4_weights"}), "changed"),
    ("bloom", Setup("nvfp4_weights", {}), "fails"),
    ("cohere", Setup(None, {"lm_head": "fp8_row"}), "changed"),
    ("lfm2", Setup(None, {"lm_head": "fp8_row"}), "changed"),
    ("lfm2", Setup("fp8_row", {}, "fp8"), "fails"),
]


@pytest.fixture(scope="module", params=LAYERS)
def kind(request, tmp_path_factory, vllm):
    name, pattern = LAYERS[request.param]
    return request.param, Subject(name, tmp_path_factory.mktemp(name), vllm), pattern


def stop_refusing(monkeypatch):
    monkeypatch.setattr(plan, "check_verdicts", lambda *_: None)
    monkeypatch.setattr(config, "VLLM_OWN_NAMES", ())
    monkeypatch.setattr(compressed_tensors, "check_loads", lambda *_: None)


def outcome_of(subject, runtime, folder, trained, **options):
    """In the table's terms, which leave to words a rule for scales, that only logits would show."""
    try:
        faults = subject.faults(runtime, folder, trained, **options)
    except LoadError:
        return "fails"
    faults = [fault for fault in faults if fault.what != "logits"]
    if all(fault.is_float_input for fault in faults):
        return "float_inputs" if faults else "served"
    return "changed"


def test_every_scheme_is_tried():
    assert (WEIGHTS.keys(), INPUTS.keys()) == (schemes.WEIGHTS.keys(), schemes.INPUTS.keys())


def test_the_table_is_of_this_vllm(vllm):
    (wheel,) = distributions(name="vllm", path=[os.environ["QAT_VLLM"]])
    assert f"vLLM {wheel.version}".startswith(runtimes.VERSIONS["vllm"])


@pytest.mark.parametrize("input", INPUTS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_runtimes_do_what_the_table_says(kind, weight, input, monkeypatch):
    stop_refusing(monkeypatch)
    layer, subject, pattern = kind
    spec = qat.Spec(input=INPUTS[input], weight=WEIGHTS[weight])
    assert schemes.scheme_of(spec, 256) == (weight, input)
    model = subject.train(Setup(None, {pattern: spec}))
    trained, folder = Trained(model, subject.batch), qat.export(model, subject.folder / "export")
    outcome = partial(outcome_of, subject, folder=folder, trained=trained)
    rows = {name: runtimes.behaviour(name, layer, weight, input) for name in runtimes.BEHAVIOURS}
    row = rows["vllm"]
    options = options_of(f"{row.variable} {row.flag}")
    found = {"vllm": outcome("vllm", **options), "transformers": outcome("transformers")}
    assert found == {name: row.outcome for name, row in rows.items()}
    if row.variable or row.flag:
        assert outcome("vllm", **options_of("")) == "changed"


@pytest.mark.parametrize(("name", "setup", "outcome"), REFUSED)
def test_what_a_family_is_refused_would_go_wrong(name, setup, outcome, tmp_path, vllm, monkeypatch):
    subject = Subject(name, tmp_path, vllm)
    assert "vLLM" in subject.refusal(setup, "vllm")
    stop_refusing(monkeypatch)
    model = subject.train(setup)
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    assert outcome_of(subject, "vllm", folder, Trained(model, subject.batch)) == outcome


@pytest.mark.parametrize("name", ["llama_tied", "gemma3_text", "cohere", "gemma2", "lfm2"])
def test_a_float_head_that_was_trained_apart_from_its_embedding(name, tmp_path, vllm, monkeypatch):
    stop_refusing(monkeypatch)
    subject = Subject(name, tmp_path, vllm)
    model = subject.train(Setup("fp8_row", {}))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(1))
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    try:
        held = [layer.weight.float() for layer in subject.serve("vllm", folder).layers.values()]
    except LoadError:
        held = []
    pair = model.lm_head.weight.float(), model.get_input_embeddings().weight.float()
    holds_both = all(any(torch.equal(x, each) for x in held) for each in pair)
    assert holds_both == (model.config.model_type not in runtimes.VLLM_TIED_HEADS)


def test_mxfp4_weights_whose_scales_are_too_far_apart_for_nvfp4(tmp_path, vllm):
    model = architectures.build("llama")
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[0, :32] *= 2**-20
    subject, setup = Subject("llama", tmp_path, vllm, model), Setup("mxfp4_weights", {})
    model = subject.train(setup)
    trained, folder = Trained(model, subject.batch), qat.export(model, tmp_path / "export")
    assert [subject.faults(runtime, folder, trained) for runtime in RUNTIMES] == [[], []]
    methods = {layer.method for layer in subject.serve("vllm", folder).layers.values()}
    assert methods >= {"CompressedTensorsWNA16", "CompressedTensorsW4A4Fp4"}


def test_vllm_finds_the_layers_that_it_spells_otherwise(tmp_path, vllm):
    subject = Subject("granite_hybrid", tmp_path, vllm)
    model = subject.train(Setup("fp8_row", {}))
    folder = qat.export(model, tmp_path / "export", runtime="vllm")
    assert not subject.faults("vllm", folder, Trained(model, subject.batch))
