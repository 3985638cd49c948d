"""Layers that take one input cast it once, with the results that they have apart."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import qat
from qat import Cast, Spec
from qat._utils import compat
from support import assert_same_bits, operator_counts
from support.models import llama, results, tokens

SPECS = [
    *("mxfp4", "fp8", "nvfp4", "fp8_block", "fp8_pretrain", "mxfp8_pretrain", "nvfp4_pretrain"),
    Spec.preset("fp8_pretrain", amax="delayed"),
    Spec.preset("nvfp4", hadamard=16, gradient="clipped"),
    Spec.preset("mxfp4", rounding="stochastic"),
]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(40, 24) for _ in range(3))

    def forward(self, x, run=lambda layer, x: layer(x)):
        return run(self.a, x) * run(self.b, x) + run(self.c, x)


class Apart(Branches):
    """Each layer gets a tensor of its own."""

    def forward(self, x):
        return super().forward(x, lambda layer, x: layer(x.view_as(x)))


def pair(spec, rules=None):
    shared, apart = Branches(), Apart()
    apart.load_state_dict(shared.state_dict())
    return qat.prepare(shared, spec, rules), qat.prepare(apart, spec, rules)


def assert_same_results(shared, apart, run=lambda model: model):
    for scale in (3, 1):
        x, found = torch.randn(2, 9, 40) * scale, []
        for model, runner in ((shared, run(shared)), (apart, apart)):
            torch.manual_seed(scale)
            found.append([*results(runner, x), *model.buffers()])
        for actual, expected in zip(*found, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_results_and_stored_amaxes_are_those_of_layers_apart(spec):
    shared, apart = pair(spec)
    assert_same_results(shared, apart)
    assert_same_results(shared.eval(), apart.eval())
    with torch.autocast("cpu"):
        assert_same_results(shared.train(), apart.train())


@pytest.mark.parametrize("spec", ["mxfp4", "fp8", "nvfp4", "mxfp8_pretrain", "nvfp4_pretrain"])
def test_the_input_is_cast_once_in_each_direction(spec):
    x = torch.randn(2, 16, 40)
    once, thrice = (operator_counts(partial(results, model, x)) for model in pair(spec))
    assert thrice["fake_quant"] - once["fake_quant"] == 4
    assert thrice["amax"] - once["amax"] == {"fp8": 2, "nvfp4": 2, "nvfp4_pretrain": 4}.get(spec, 0)


@pytest.mark.parametrize("spec", ["mxfp4", "fp8", "nvfp4"])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_llama_block_casts_four_inputs(spec, adapted):
    import peft

    model, batch = llama(num_hidden_layers=1), tokens()
    model = qat.prepare(peft.get_peft_model(model, peft.LoraConfig()) if adapted else model, spec)
    assert operator_counts(lambda: model(**batch))["fake_quant"] == 4 + 7
    with qat.cached_weights(model.eval()), torch.no_grad():
        model(**batch)
        assert operator_counts(lambda: model(**batch)) == {"fake_quant": 4}


def test_self_attention_casts_its_input_once():
    layer, x = qat.prepare(nn.MultiheadAttention(32, 4), Spec(input="mxfp4")), torch.randn(5, 32)
    assert operator_counts(lambda: layer(x, x, x)[0].sum().backward())["fake_quant"] == 2 + 2


@pytest.mark.parametrize("other", ["mxfp8", Spec.preset("fp8", amax=1.0), "fp8"], ids=str)
def test_another_cast_or_stored_amax_is_not_shared(other):
    shared, apart = pair("fp8", {"b": other})
    for model in (shared, apart):
        for buffer, amax in zip(model.eval().buffers(), (1, 0.7, 1), strict=False):
            buffer.fill_(amax)
    assert_same_results(shared, apart)
    x = torch.randn(2, 9, 40)
    with qat.cached_weights(shared), torch.no_grad():
        assert_same_bits(shared(x), apart(x))


def replacing_data_for(chosen, layer, x):
    if layer is chosen:
        x.data = x * 3
    return layer(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("where", ["parent", "data", "hook"])
def test_an_input_that_changes_in_between_is_cast_again(where, mode):
    model, x = qat.prepare(Branches(), "mxfp4"), torch.randn(4, 40)
    with mode():
        expected = model.a(x) * model.b(x * 3) + model.c(x * 3)
        if where == "hook":
            model.a.register_forward_hook(lambda _, inputs, y: (inputs[0].data.mul_(3), y)[1])
            actual = model(x.clone())
        elif where == "data":
            actual = model(x.clone(), partial(replacing_data_for, model.b))
        else:
            actual = model(x.clone(), lambda layer, x: layer(x.mul_(3) if layer is model.b else x))
    assert_same_bits(actual, expected)


def test_nothing_is_shared_between_passes():
    model, x = qat.prepare(Branches(), "mxfp4"), torch.randn(4, 40)
    with pytest.raises(ZeroDivisionError):
        model(x, lambda layer, x: (layer(x), 1 / 0))
    x.data *= 3
    assert_same_bits(model.b(x), model.b(x.clone()))
    before = model(x)
    x.data *= 3
    assert not torch.equal(model(x), before)


class Wrapped(nn.Module):
    def __init__(self, model, how, **options):
        super().__init__()
        self.model, self.how, self.run = model, how, partial(checkpoint, **options)

    def forward(self, x):
        return self.run(self.model, x) if self.how == "whole" else self.model(x, self.run)


@pytest.mark.parametrize("spec", ["mxfp4", "fp8", "nvfp4_pretrain"])
@pytest.mark.parametrize("how", ["whole", "each layer"])
@pytest.mark.parametrize("selective", [False, True])
def test_under_activation_checkpointing(spec, how, selective):
    saved = [torch.ops.aten.addmm.default, torch.ops.qat.fake_quant.default]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, saved)}
    wrap = partial(Wrapped, how=how, use_reentrant=False, **(options if selective else {}))
    assert_same_results(*pair(spec), wrap)


@pytest.mark.parametrize("spec", ["mxfp4", "fp8"])
def test_under_the_compiler(spec):
    assert_same_results(*pair(spec), partial(torch.compile, backend="aot_eager", fullgraph=True))


class Casts(compat.TorchDispatchMode):
    """Follows the casts that run."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.qat.fake_quant.default:
            self.made.append(weakref.ref(result.untyped_storage()))
        return result

    def alive(self):
        return sum(cast() is not None for cast in self.made)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4_pretrain"])
def test_no_cast_outlives_its_block_in_either_direction(spec):
    model, x = qat.prepare(Branches(), spec), torch.randn(16, 40, requires_grad=True) * 1
    gc.disable()
    try:
        with Casts() as casts:
            alive = []
            x.register_hook(lambda _: alive.append(casts.alive()))
            loss = model(x).sum()
            alive.append(casts.alive())
            loss.backward(retain_graph=True)
            torch.autograd.grad(loss, model.b.weight)  # which reaches one of the three
            alive.append(casts.alive())
    finally:
        gc.enable()
    assert (bool(casts.made), alive) == (True, [0, 0, 0])


def test_observers_and_verify_see_each_layers_cast():
    model, x, seen = qat.prepare(Branches(), Spec(input="mxfp4")), torch.randn(4, 40), []
    (quantizer,) = model.b.quantizers
    with quantizer.observed(lambda _, cast, __: seen.append(cast)):
        model(x).sum().backward()
    assert len(seen) == 1
    assert qat.verify(model, x).ok


def test_a_copy_shares_among_its_own_layers():
    model, x = qat.prepare(Branches(), Spec(input="mxfp4")), torch.randn(4, 40)
    twin = copy.deepcopy(model)
    qat.restore(model)
    assert operator_counts(lambda: twin(x)) == {"fake_quant": 1}


def test_second_derivatives():
    found = []
    x = torch.randn(4, 40, requires_grad=True)
    for model in pair(Spec(Cast.preset("mxfp8"), "mxfp8")):
        grads = torch.autograd.grad(model(x).sum(), model.parameters(), create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), x)[0])
    torch.testing.assert_close(*found)
