"""A layer's quantizers: what they are, and how much work a pass takes."""

import gc
import weakref

import pytest
import torch
from torch import nn

import qat
from qat import Spec, layers
from qat_kernels import cpu
from qat_kernels.cpu import launch
from support import operator_counts
from support.models import llama, mlp, results, tokens


def test_a_layer_builds_one_quantizer_for_each_tensor_when_its_spec_is_set():
    layer = layers.QuantBilinear(8, 8, 8, spec=Spec("mxfp8", "mxfp4", output="fp8"))
    quantizers = list(layer.quantizers)
    assert [(q.role, str(q.cast)) for q in quantizers] == [
        ("input", "mxfp8"),
        ("input", "mxfp8"),
        ("weight", "mxfp4"),
        ("output", "fp8"),
    ]
    layer(torch.ones(2, 8), torch.ones(2, 8))
    assert list(layer.quantizers) == quantizers
    layer.spec = "fp8"
    assert list(layer.amax_buffers) == ["input_amax", "input_2_amax"]


def test_an_observer_sees_its_own_tensor_and_only_within_the_block():
    layer, x, seen = (
        layers.QuantLinear(4, 1, spec=qat.Cast("e2m1")),
        torch.tensor([7, 1.2, 0, 3]),
        [],
    )
    for_input, _ = layer.quantizers
    with for_input.observed(lambda *tensors: seen.append([t.flatten().tolist() for t in tensors])):
        layer(x)
    layer(x)
    assert seen == [[x.tolist(), [6, 1, 0, 3], [True, False, False, False]]]


@pytest.fixture
def measurements(monkeypatch):
    """Each pass over a tensor for its amax, by an operator of its own or inside a cast."""
    calls = []
    for module, name in ((launch, "_measured"), (cpu, "rotated_amax")):
        measure = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=measure: calls.append(1) or f(*args))
    return calls


@pytest.mark.parametrize(
    ("spec", "tensors"),
    [
        ("mxfp4", 0),
        ("fp8", 2),
        ("nvfp4", 2),
        (Spec.preset("fp8", amax="delayed", gradient="clipped"), 2),
        (Spec.preset("fp8", amax=3.0), 2),
        ("fp8_pretrain", 3),
        ("nvfp4_pretrain", 5),  # the rotated input and gradient are tensors of their own
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_no_tensor_is_measured_twice_in_a_pass(measurements, spec, tensors, training):
    results(layers.QuantLinear(32, 32, spec=spec).train(training), torch.randn(16, 32))
    assert len(measurements) == tensors


def test_nor_in_a_block_whose_projections_share_inputs_and_scales(measurements):
    results(qat.prepare(llama(num_hidden_layers=1), "nvfp4"), **tokens())
    assert len(measurements) == 7 + 4
    measurements.clear()
    x = torch.randn(5, 2, 32)
    layers.QuantMultiheadAttention(32, 4, spec="fp8")(x, x, x)[0].sum().backward()
    assert len(measurements) == 4 + 2


@pytest.mark.parametrize("source", ["running", "delayed"])
def test_a_stored_amax_takes_one_operator(source):
    layer = layers.QuantLinear(32, 32, spec=Spec(qat.Cast.preset("fp8", amax=source)))
    counts = operator_counts(lambda: layer(torch.randn(4, 32)))
    assert counts == {"amax": 1, "update_amax": 1, "fake_quant": 1}


@pytest.mark.parametrize(("rule", "length"), [("running", 1), ("calibrate", 1), ("delayed", 1024)])
def test_the_stored_amax_operators_declare_what_they_change(rule, length):
    current, stored = torch.tensor(3.0), torch.ones(2, length)
    logged = torch.tensor(5), torch.zeros(256, 2, dtype=torch.int64)
    arguments = current, stored, 1, length, rule, *(logged if length > 1 else (None, None))
    torch.library.opcheck(torch.ops.qat.update_amax.default, (*arguments, False, "cpu"))
    torch.library.opcheck(torch.ops.qat.read_amax.default, (current, stored, 1, length, "cpu"))


def test_a_buffer_of_another_dtype_still_works_and_one_too_small_is_refused():
    layer = layers.QuantLinear(8, 8, spec=Spec.preset("fp8", amax="delayed"))
    layer.input_amax = torch.zeros(1024).bfloat16()
    layer(torch.full((8,), 3.0))
    assert layer.input_amax[:2].tolist() == [3, 0]
    layer.input_amax = torch.zeros(8)
    with pytest.raises(ValueError, match="a stored amax of shape"):
        layer(torch.ones(8))


def test_a_functional_call_stores_its_amax_in_the_buffers_that_it_is_given():
    layer, given = layers.QuantLinear(8, 8, spec="fp8"), torch.zeros(())
    torch.func.functional_call(layer, {"input_amax": given}, torch.full((8,), 3.0))
    assert (given, layer.input_amax) == (3, 0)


@pytest.mark.parametrize(
    ("build", "spec"), [(mlp, "fp8"), (lambda: llama().model.layers[0].mlp, "mxfp4")]
)
def test_a_deleted_model_is_freed_without_the_cycle_collector(build, spec):
    model = qat.prepare(build(), spec)
    model(torch.ones(32)).sum().backward()
    weight = weakref.ref(next(model.parameters()))
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("scale", ["fp32", "e8m0", "e4m3fn"])
@pytest.mark.parametrize("amax", ["current", 12.0])
def test_looked_up_rows_take_the_whole_tables_scale(scale, amax):
    cast, table = qat.Cast("e2m1", "tensor", scale, amax=amax), torch.randn(20, 16)
    table[-1] *= 3
    layer = qat.prepare(nn.Embedding.from_pretrained(table), Spec(weight=cast))
    assert torch.equal(layer(torch.arange(5)), qat.fake_quant(table, cast)[:5])
