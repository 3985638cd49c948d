"""The table of what runtimes do with each scheme, against the runtimes themselves."""

import os
from importlib.metadata import distributions

import pytest

import qat
from qat import Cast
from qat.exporting import compressed_tensors, runtimes
from qat.exporting.compressed_tensors import plan, schemes
from runtimes.cells import Setup, Subject, options_of
from runtimes.comparison import Trained
from runtimes.served import LoadError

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


@pytest.fixture(scope="module", params=LAYERS)
def kind(request, tmp_path_factory, vllm):
    name, pattern = LAYERS[request.param]
    return request.param, Subject(name, tmp_path_factory.mktemp(name), vllm), pattern


@pytest.fixture
def unchecked(monkeypatch):
    """Lets the exporter write what it would refuse."""
    monkeypatch.setattr(plan, "_check_behaviours", lambda *_: None)
    monkeypatch.setattr(compressed_tensors, "check_loads", lambda *_: None)


def test_every_scheme_is_tried():
    assert (WEIGHTS.keys(), INPUTS.keys()) == (schemes.WEIGHTS.keys(), schemes.INPUTS.keys())


def test_the_table_is_of_this_vllm(vllm):
    (wheel,) = distributions(name="vllm", path=[os.environ["QAT_VLLM"]])
    assert f"vLLM {wheel.version}".startswith(runtimes.VERSIONS["vllm"])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("input", INPUTS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_runtimes_do_what_the_table_says(kind, weight, input):
    layer, subject, pattern = kind
    spec = qat.Spec(input=INPUTS[input], weight=WEIGHTS[weight])
    assert schemes.scheme_of(spec, 256) == (weight, input)
    model = subject.train(Setup(None, {pattern: spec}))
    trained, folder = Trained(model, subject.batch), qat.export(model, subject.folder / "export")

    def outcome(runtime, **options):
        try:
            faults = subject.faults(runtime, folder, trained, **options)
        except LoadError:
            return "fails"
        # The table's words, and not its outcomes, say where only the rule for scales differs.
        faults = [x for x in faults if not (x.what == "logits" and input.startswith("mxfp4"))]
        if all(fault.is_float_input for fault in faults):
            return "float_inputs" if faults else "served"
        return "changed"

    rows = {name: runtimes.behaviour(name, layer, weight, input) for name in runtimes.BEHAVIOURS}
    row = rows["vllm"]
    options = options_of(f"{row.variable} {row.flag}")
    found = {"vllm": outcome("vllm", **options), "transformers": outcome("transformers")}
    assert found == {name: row.outcome for name, row in rows.items()}
    if row.variable or row.flag:
        assert outcome("vllm", **options_of("")) == "changed"
