"""Autocast, the compiler, checkpointing, and what is saved for the backward pass."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import qat
from qat import Spec, fake_quant, layers
from support.models import family, llama, mlp, results, tokens

STOCHASTIC = Spec.preset("mxfp8_pretrain", rounding="stochastic")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_operands_are_cast_first_and_converted_after(dtype):
    layer, x = layers.QuantLinear(64, 8, spec="fp8_row"), torch.randn(5, 64, requires_grad=True)
    with torch.autocast("cpu", dtype):
        actual = layer(x)
        expected = nn.functional.linear(
            fake_quant(x, "fp8_row"), fake_quant(layer.weight, "fp8_row"), layer.bias
        )
    assert_close(actual, expected, rtol=0, atol=0)
    assert_close(
        *(torch.autograd.grad(y.sum(), [x, *layer.parameters()]) for y in (actual, expected)),
        rtol=0,
        atol=0,
    )


def test_grad_scaler_sees_an_overflow_through_a_gradient_cast():
    model, x = qat.prepare(mlp(), Spec.preset("fp8_pretrain", amax="delayed")), torch.randn(4, 32)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20),
    )
    moved = []
    for _ in range(2):
        before = model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(x).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model[0].weight, before))
    assert moved == [False, True]
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_stochastic_rounding(reentrant):
    model, x, grads = (
        qat.prepare(nn.Sequential(mlp(), nn.Dropout()), STOCHASTIC),
        torch.randn(4, 32, requires_grad=True),
        [],
    )
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(x).square().sum().backward()
        grads.append([p.grad for p in model.parameters()])
    assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_never_repeated_on_the_other_side_of_disabled(reentrant):
    model, x = qat.prepare(mlp(), "mxfp4"), torch.randn(4, 32, requires_grad=True)
    with qat.disabled(model):
        in_float = checkpoint(model, x, use_reentrant=reentrant).square().sum()
    with pytest.raises(RuntimeError, match=r"other side of qat\.disabled"):
        in_float.backward()
    quantized = checkpoint(model, x, use_reentrant=reentrant).square().sum()
    with qat.disabled(model), pytest.raises(RuntimeError, match=r"other side of qat\.disabled"):
        quantized.backward()


def _backward_inside(model, x, run):
    with qat.disabled(model):
        run(model, x).square().sum().backward()


def _float_target_before_backward(model, x, run):
    y = run(model, x)
    with qat.disabled(model), torch.no_grad():
        target = run(model, x)
    (y - target).square().sum().backward()


def _block_inside_the_checkpoint(model, x, run):
    def both(x):
        quantized = model(x)
        with qat.disabled(model):
            return quantized * model(x)

    run(both, x).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "step", [_backward_inside, _float_target_before_backward, _block_inside_the_checkpoint]
)
def test_disabled_and_checkpointing_work_together(step, reentrant):
    model, x, grads = qat.prepare(mlp(), "mxfp4"), torch.randn(4, 32, requires_grad=True), []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        model.zero_grad()
        step(model, x, run)
        grads.append([p.grad for p in model.parameters()])
    assert_close(*grads, rtol=0, atol=0)


def test_nested_checkpoints_may_run_backward_on_another_thread_as_on_a_gpu():
    model, x = qat.prepare(mlp(), "mxfp4"), torch.randn(4, 32, requires_grad=True)
    with qat.disabled(model), ThreadPoolExecutor(1) as device_thread:
        expected = torch.autograd.grad(model(x).square().sum(), x)[0]
        inner = partial(checkpoint, model, use_reentrant=True)
        device_thread.submit(
            checkpoint(inner, x, use_reentrant=True).square().sum().backward
        ).result()
    assert_close(x.grad, expected)


def test_one_backward_pass_cannot_hide_a_float_checkpoint_behind_a_quantized_one():
    model, x = qat.prepare(mlp(), "mxfp4"), torch.randn(4, 32, requires_grad=True)
    with qat.disabled(model):
        in_float = checkpoint(model, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"other side of qat\.disabled"):
        (in_float * checkpoint(model, x, use_reentrant=True)).sum().backward()


@pytest.mark.parametrize(
    ("name", "spec", "attention"),
    [
        ("llama", Spec.preset("nvfp4", gradient="clipped"), "mxfp8"),
        ("mixtral", Spec.preset("fp8"), None),
        ("resnet", Spec.preset("mxfp8_pretrain"), None),
        ("dlrm", Spec.preset("fp8_pretrain", amax="delayed"), None),
    ],
    ids=["llama", "mixtral", "resnet", "dlrm"],
)
def test_whole_models_compile_once(name, spec, attention):
    eager, batch = family(name)
    model, counter = (
        copy.deepcopy(qat.prepare(eager, spec, attention=attention)),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(3):
        assert_close(results(compiled, **batch), results(eager, **batch))
    assert_close(model.state_dict(), eager.state_dict())
    assert counter.frame_count == 1


def test_attention_and_contraction_modules_compile():
    x = torch.randn(2, 5, 32)
    contraction = layers.QuantContraction("...k,kn->...n", (32, 8), alpha=2, spec="mxfp4")
    for layer, inputs in (
        (layers.QuantMultiheadAttention(32, 4, spec="nvfp4"), (x, x, x)),
        (contraction, (x,)),
    ):
        assert_close(
            results(torch.compile(layer, fullgraph=True, backend="aot_eager"), *inputs),
            results(layer, *inputs),
        )


@pytest.mark.parametrize("spec", ["fp8", "nvfp4_pretrain"])
def test_one_graph_serves_every_layer_and_batch_size(spec):
    counter = CompileCounterWithBackend("aot_eager")
    for rows in (64, 21, 80):
        block, x = qat.prepare(mlp(), spec), torch.randn(rows, 32)
        runs = []
        for model in (torch.compile(block, fullgraph=True, dynamic=True, backend=counter), block):
            torch.manual_seed(rows)
            runs.append(results(model, x))
        assert_close(*runs)
    assert counter.frame_count == 1


def test_inductor_with_checkpointing_and_a_stored_amax():
    eager = qat.prepare(mlp(), Spec.preset("fp8", amax="delayed"))
    model = copy.deepcopy(eager)
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)
    for size in (1, 3, 2):
        x = torch.randn(4, 32) * size
        compiled(x).square().sum().backward()
        eager(x).square().sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(
        [p.grad for p in model.parameters()],
        [p.grad for p in eager.parameters()],
        rtol=1e-4,
        atol=1e-4,
    )


def test_inductor_draws_fresh_bits_and_reuses_them_in_the_backward_pass():
    layer = layers.QuantLinear(32, 32, bias=False, spec=Spec(weight=STOCHASTIC.weight))
    compiled, x = torch.compile(layer, fullgraph=True), torch.eye(32, requires_grad=True)
    y = compiled(x)
    assert torch.equal(torch.autograd.grad(y, x, torch.eye(32))[0], y.T)
    assert not torch.equal(compiled(x), y)


def saved_bytes(model, batch):
    storages = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = model(**batch)
    assert output.loss.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize(
    "spec", ["mxfp4", "nvfp4_pretrain", Spec.preset("mxfp4", gradient="clipped")], ids=str
)
def test_no_copy_of_a_cast_is_saved_for_the_backward_pass(spec):
    model, batch = llama(), tokens(64)
    in_float = saved_bytes(model, batch)
    assert saved_bytes(qat.prepare(model, spec), batch) <= 1.01 * in_float


def test_nor_is_one_saved_under_the_compiler():
    model, batch = llama(num_hidden_layers=1), tokens(8)
    in_float = saved_bytes(torch.compile(model, backend="aot_eager"), batch)
    assert (
        saved_bytes(torch.compile(qat.prepare(model, "mxfp4"), backend="aot_eager"), batch)
        <= 1.01 * in_float
    )


def test_a_vectorized_jacobian_casts_each_gradient():
    layer, x = layers.QuantLinear(32, 4, spec="mxfp8_pretrain"), torch.randn(2, 32)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(layer, x, vectorize=True), jacobian(layer, x))


def test_the_guard_also_sees_a_checkpoint_of_forward_itself():
    layer, x = layers.QuantLinear(32, 8, spec="mxfp4"), torch.randn(4, 32, requires_grad=True)
    with qat.disabled(layer):
        y = checkpoint(layer.forward, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"other side of qat\.disabled"):
        y.sum().backward()


def test_second_derivatives():
    layer, x = layers.QuantLinear(32, 8, spec="mxfp4"), torch.randn(4, 32, requires_grad=True)
    definition = nn.functional.linear(
        fake_quant(x, "mxfp4"), fake_quant(layer.weight, "mxfp4"), layer.bias
    )
    penalties = [
        torch.autograd.grad(y.tanh().sum(), x, create_graph=True)[0].square().sum()
        for y in (layer(x), definition)
    ]
    assert_close(*(torch.autograd.grad(penalty, layer.weight) for penalty in penalties))
