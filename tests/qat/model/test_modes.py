"""`qat.disabled` and calibration end with their block, and checkpointing cannot cross one."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import qat
from qat.model import switched
from support.models import mlp

CROSSED = r"other side of qat\.disabled"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(4, 32, requires_grad=True)


def linear(spec="mxfp4"):
    return qat.prepare(nn.Linear(32, 8), spec)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_is_not_in_the_block_that_it_was_made_in(copied, x):
    layer = linear()
    quantized = layer(x)
    with qat.disabled(layer):
        twin = copied(layer)
        assert torch.equal(twin(x), quantized)
        assert not torch.equal(layer(x), quantized)
    assert torch.equal(twin(x), quantized)
    with qat.disabled(twin):
        assert torch.equal(layer(x), quantized)


def test_nor_is_a_copy_of_a_parametrized_layer(x):
    layer = qat.prepare(nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), "mxfp4")
    with qat.disabled(layer):
        twin = copy.deepcopy(layer)
    assert torch.equal(twin(x), layer(x))


@pytest.mark.parametrize("copied", COPIES[1:])
def test_a_copy_made_during_calibration_stops_calibrating(copied):
    layer, twins = linear("fp8"), []
    qat.calibrate(layer, [torch.ones(2, 32)], lambda x: (layer(x), twins.append(copied(layer))))
    twins[0].eval()(torch.full((2, 32), 5.0))
    assert twins[0].input_amax == 1


@pytest.mark.parametrize("copied", COPIES)
def test_what_is_assigned_outlasts_a_block_and_is_copied(copied):
    layer = linear()
    with switched(layer, enabled=True):
        layer.enabled = False
        assert layer.quantizing
        twin = copied(layer)
    assert (layer.quantizing, twin.quantizing) == (False, False)


@pytest.mark.parametrize(
    ("block", "inside"),
    [(qat.disabled, (False, False)), (lambda m: switched(m, True, True), (True, True))],
)
def test_two_threads_may_close_their_blocks_in_the_order_that_they_opened(block, inside):
    layer = linear()
    first, second = block(layer), block(layer)
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert (layer.enabled, layer.calibrating) == inside
        other.submit(second.__exit__, None, None, None).result()
    assert (layer.enabled, layer.calibrating) == (True, False)


def test_the_guard_follows_a_block_that_outlives_an_earlier_one(x):
    layer = linear()
    second = qat.disabled(layer)
    with qat.disabled(layer):
        second.__enter__()
    inside, outside = (checkpoint(layer, x, use_reentrant=True).sum() for _ in range(2))
    inside.backward()
    second.__exit__(None, None, None)
    with pytest.raises(RuntimeError, match=CROSSED):
        outside.backward()


def test_a_block_may_be_opened_in_a_compiled_function(x):
    layer = linear()

    def error(x):
        with qat.disabled(layer):
            target = layer(x)
        return layer(x) - target

    compiled = torch.compile(error, fullgraph=True, backend="aot_eager")
    assert_close([compiled(x), compiled(x)], [error(x)] * 2)
    assert layer.quantizing


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_is_never_repeated_on_the_other_side(backend, reentrant, x):
    layer = linear()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    quantized = checkpoint(compiled, x, use_reentrant=reentrant).sum()
    with qat.disabled(layer):
        with pytest.raises(RuntimeError, match=CROSSED):
            quantized.backward()
        in_float = checkpoint(compiled, x, use_reentrant=reentrant).sum()
    with pytest.raises(RuntimeError, match=CROSSED):
        in_float.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_layers_are_repeated_on_their_own_side_and_compiled_once_for_it(reentrant, x):
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    for layer in (linear(), linear()):
        compiled = torch.compile(layer, fullgraph=True, backend=counter)
        for block in (qat.disabled, nullcontext) * 2:
            with block(layer):
                x.grad = None
                checkpoint(compiled, x, use_reentrant=reentrant).square().sum().backward()
                assert_close(x.grad, torch.autograd.grad(layer(x).square().sum(), x)[0])
            counts.append(counter.frame_count)
    assert counts[1] == counts[-1]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_checkpoint_within_a_graph_repeats_what_was_compiled(backend, x):
    model = qat.prepare(mlp(), "mxfp4")
    run = partial(checkpoint, model, use_reentrant=False)
    compiled = torch.compile(lambda x: run(x).square().sum(), fullgraph=True, backend=backend)
    for forward, backward in ((qat.disabled, nullcontext), (nullcontext, qat.disabled)):
        with forward(model):
            loss, expected = compiled(x), torch.autograd.grad(model(x).square().sum(), x)
        with backward(model):
            assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("no_grad", [torch.no_grad, torch.inference_mode])
def test_only_a_block_with_gradients_adds_to_a_graph(no_grad, x):
    layer, counter = linear(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    with qat.disabled(layer), no_grad():
        compiled(x)
    compiled(x)
    assert not any("check_recompute" in graph.code for graph in counter.graphs)
    with qat.disabled(layer):
        compiled(x)
    assert "check_recompute" in counter.graphs[-1].code
    assert "check_recompute" not in str(torch.export.export(layer, (x,)).graph)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_on_its_own_thread_raises_only_across_the_block(compiled, reentrant, x):
    layer = linear()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with ThreadPoolExecutor(1) as device_thread:
        for block in (qat.disabled, nullcontext):
            with block(layer):
                x.grad, loss = None, checkpoint(run, x, use_reentrant=reentrant).square().sum()
                device_thread.submit(loss.backward).result()
                assert_close(x.grad, torch.autograd.grad(layer(x).square().sum(), x)[0])
        with qat.disabled(layer):
            loss = checkpoint(run, x, use_reentrant=reentrant).sum()
        with pytest.raises(RuntimeError, match=CROSSED):
            device_thread.submit(loss.backward).result()
