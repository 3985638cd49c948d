"""`amax="running"` and `amax="delayed"`, and `qat.calibrate`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import qat
from qat import Cast, Spec, fake_quant, layers
from support.models import mlp

X = torch.linspace(-1, 1, 32).view(4, 8)


def probe(source, **options):
    """A layer whose output is its cast input."""
    layer = layers.QuantLinear(
        8, 8, bias=False, spec=Spec(Cast.preset("fp8", amax=source, **options))
    )
    nn.init.eye_(layer.weight)
    return layer


def at(amax, x):
    return fake_quant(x, Cast.preset("fp8", amax=amax))


def test_running_trains_on_the_current_amax_and_evaluates_on_the_stored_one():
    layer = probe("running")
    assert torch.equal(layer.eval()(X * 5), at(5, X * 5))
    layer.train()
    assert torch.equal(layer(X * 3), at(3, X * 3))
    assert torch.equal(layer(X), at(1, X))
    stored = layer.state_dict()["input_amax"].item()
    assert stored == pytest.approx(3 * 0.99)
    assert torch.equal(layer.eval()(X * 5), at(stored, X * 5))
    assert layer.input_amax.item() == stored


def test_delayed_uses_the_largest_of_the_last_1024():
    layer = probe("delayed")
    assert torch.equal(layer(X * 3), at(3, X * 3))
    assert torch.equal(layer(X * 5), at(3, X * 5))
    for _ in range(1023):
        layer(X)
    assert torch.equal(layer(X), at(5, X))
    assert torch.equal(layer(X), at(1, X))


def test_only_a_stale_amax_clips_and_overflows():
    for source, finite in (("running", True), ("delayed", False)):
        layer, x = (
            probe(source, overflow="nonfinite", gradient="clipped", rounding="up"),
            (X * 3).requires_grad_(),
        )
        layer(X)
        y = layer(x)
        y.sum().backward()
        assert y.isfinite().all() == finite
        assert torch.equal(x.grad == 1, (x.abs() <= 1) | finite)


@pytest.mark.parametrize("source", ["running", "delayed"])
def test_a_non_finite_or_empty_batch_leaves_the_record_alone(source):
    layer = probe(source)
    layer(X)
    before = layer.input_amax.clone()
    assert layer(X / 0).isnan().all()
    assert layer(X * torch.nan).isnan().all()
    layer(X[:0])
    assert torch.equal(layer.input_amax, before)


@pytest.mark.parametrize("source", ["running", "delayed"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("passes", [1, 3])
def test_checkpointing_changes_neither_the_gradients_nor_the_record(source, reentrant, passes):
    shared = nn.Linear(32, 32)
    plain = qat.prepare(
        nn.Sequential(mlp(), shared, shared), Spec.preset("fp8_pretrain", amax=source)
    )
    plain(torch.randn(4, 32))
    checkpointed = copy.deepcopy(plain)
    for step in range(2):
        inputs = [
            (torch.randn(4, 32) * (1 + i + step * passes)).requires_grad_() for i in range(passes)
        ]
        sum(plain(x).square().sum() for x in inputs).backward()
        sum(
            checkpoint(checkpointed, x, use_reentrant=reentrant).square().sum() for x in inputs
        ).backward()
    assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in plain.parameters()])


def test_delayed_raises_where_a_repeated_pass_cannot_be_exact():
    y = checkpoint(probe("delayed"), X, use_reentrant=False, preserve_rng_state=False)
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        y.sum().backward()


def test_the_record_stays_fp32_and_exact_when_the_model_is_cast():
    layer = probe("running")
    layer(X * 1.2345)
    before = layer.input_amax.clone()
    for change in (layer.bfloat16, layer.half, layer.double):
        assert_close(change().input_amax, before, rtol=0, atol=0)


def test_checkpoints_in_both_directions():
    floats, model = mlp().state_dict(), qat.prepare(mlp(), "fp8")
    assert qat.prepare(mlp(), "mxfp4").state_dict().keys() == floats.keys()
    model(torch.randn(4, 32))
    twin = qat.prepare(mlp(), "fp8")
    twin.load_state_dict(model.state_dict())
    assert twin[0].input_amax == model[0].input_amax > 0
    twin.load_state_dict({"0.bias": floats["0.bias"]}, strict=False)
    assert twin[0].input_amax > 0
    twin.load_state_dict(floats, strict=True)
    assert twin[0].input_amax == 0
    assert qat.prepare(model, "nvfp4")[0].input_amax > 0
    assert qat.restore(model).state_dict().keys() == floats.keys()


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_prepared_on_the_meta_device(assign):
    with torch.device("meta"):
        model = qat.prepare(mlp(), Spec.preset("fp8", amax="delayed"))
        assert model(torch.ones(3, 32)).shape == (3, 32)
    original, x = mlp(), torch.randn(3, 32)
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        original.state_dict(), assign=assign
    )
    assert torch.equal(model(x), qat.prepare(original, "fp8")(x))


@pytest.mark.parametrize("source", ["running", "delayed"])
def test_calibrate_records_the_largest_magnitude_and_trains_nothing(source):
    model = nn.Sequential(nn.Dropout(0.5), probe(source), nn.BatchNorm1d(8))
    model(X * 100)
    statistics = model[2].running_mean.clone()
    qat.calibrate(model, iter([X * 7, (X,), {"input": X * 2}]))
    assert model[1].input_amax.max() == 7
    assert model.training
    assert torch.equal(model[2].running_mean, statistics)
    for batches in ([], [X, torch.ones(2, 3)]):
        with pytest.raises(ValueError, match=r"empty|features"):
            qat.calibrate(model, batches)
        assert model[1].input_amax.max() == 7
