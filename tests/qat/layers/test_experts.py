"""Experts that are cast and multiplied at once give what they give one by one."""

import copy
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat._utils import compat
from qat.layers.huggingface.experts import ExpertsLayer
from qat.ops import grouped_product
from support import assert_same_bits, assert_same_values, operator_counts
from support.models import SIZES, family, results

BOTH = {"input": "mxfp4", "weight": "mxfp4"}
FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]
PRESETS = ["mxfp4", "mxfp8", "fp8", "fp8_row", "nvfp4", "fp8_block"]
PRETRAINING = [
    *("fp8_pretrain", "mxfp8_pretrain"),
    Spec.preset("nvfp4_pretrain", rounding="nearest_even"),
]
UNUSUAL = [
    Spec.preset("nvfp4", amax="running", hadamard=32, gradient="clipped"),
    Spec.preset("fp8", amax=0.5, gradient="clipped"),
    Spec.preset("nvfp4", block=(4, 16)),
    Spec.preset("mxfp4", scale_rounding="mse"),
    Spec(*[Cast.preset("fp8", amax="running")] * 3),
    Spec("mxfp8", "mxfp8", "mxfp8", input_for_grad_weight="float", compute_dtype="bf16"),
    Spec(*[Cast("e4m3fn", (3, 8))] * 3),
    Spec(weight="nvfp4"),
    Spec(input="nvfp4"),
]


def one_by_one():
    return mock.patch.object(ExpertsLayer, "_is_grouped", return_value=False)


def experts_of(name, spec, dtype=torch.float32):
    experts = family(name)[0].model.layers[1].mlp.experts
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return qat.prepare(experts.to(dtype), spec)


def routed(experts, tokens=37):
    """Inputs of many sizes, which leave expert 2 idle and send some tokens to none."""
    count, dtype = len(experts.down_proj), experts.down_proj.dtype
    chosen = torch.randint(count + 1, (tokens, 2))
    chosen[chosen == 2] = 0
    x = torch.randn(tokens, 32) * torch.rand(tokens, 1) * 4
    return x.to(dtype), chosen, torch.rand(tokens, 2).to(dtype)


@contextmanager
def casts_of(experts):
    """Each cast that an observer sees, by its quantizer's number."""
    seen = defaultdict(list)

    def note(number, *tensors):
        seen[number] += [x.clone() for x in tensors]

    with ExitStack() as stack:
        for number, quantizer in enumerate(experts.quantizers):
            stack.enter_context(quantizer.observed(partial(note, number)))
        yield seen


@pytest.mark.parametrize("spec", [*PRESETS, *PRETRAINING, *UNUSUAL], ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("mixtral", torch.bfloat16), ("gpt_oss", torch.float)])
def test_each_operand_and_stored_amax_keeps_its_bits(name, dtype, spec):
    grouped = experts_of(name, spec, dtype)
    single = copy.deepcopy(grouped)
    for mode in ("eval", "train", "train", "eval"):
        inputs = routed(grouped)
        with casts_of(getattr(grouped, mode)()) as casts:
            output, *grads = results(grouped, *inputs)
        with casts_of(getattr(single, mode)()) as expected_casts, one_by_one():
            expected, *expected_grads = results(single, *inputs)
        assert casts.keys() == expected_casts.keys()
        for number in casts:
            for actual, wanted in zip(casts[number], expected_casts[number], strict=True):
                assert_same_values(actual, wanted)
        assert_same_bits(output, expected)
        assert_close(grouped.state_dict(), single.state_dict(), rtol=0, atol=0)
        assert_close(grads, expected_grads, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("spec", ["fp8", "nvfp4", "fp8_pretrain"])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf, 0.0])
def test_an_odd_value_stays_with_its_expert(spec, odd):
    grouped = experts_of("mixtral", spec)
    x, chosen, weights = torch.randn(6, 32), torch.tensor([[0, 0, 1, 1, 3, 4]]).T, torch.ones(6, 1)
    qat.calibrate(grouped, [(x, chosen, weights)])
    single = copy.deepcopy(grouped)
    x[[0, 4, 5]] = odd
    for mode in ("eval", "train"):
        actual = results(getattr(grouped, mode)(), x, chosen, weights)
        with one_by_one():
            expected = results(getattr(single, mode)(), x, chosen, weights)
        assert actual[0][2:4].isfinite().all()
        assert_close(actual, expected, equal_nan=True)
        assert_close(grouped.state_dict(), single.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.parametrize("spec", ["fp8", "nvfp4_pretrain"])
def test_few_tokens(spec, tokens):
    experts = experts_of("gpt_oss", spec)
    inputs = routed(experts, tokens)
    with one_by_one():
        expected = experts(*inputs)
    output, *grads = results(experts, *inputs)
    assert_same_bits(output, expected)
    assert all(grad.isfinite().all() for grad in grads)


def test_stochastic_gradients_are_unbiased():
    noisy = Spec("mxfp8", "mxfp8", Cast.preset("nvfp4", rounding="stochastic"))
    experts = experts_of("mixtral", noisy)
    inputs = routed(experts)
    draws = torch.stack([results(experts, *inputs)[-1] for _ in range(64)])
    experts.spec = noisy.replace(grad_output="float")
    errors = draws - results(experts, *inputs)[-1]
    assert errors.mean(0).norm() < errors[0].norm() / 3


class Operators(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("spec", [*PRESETS, *PRETRAINING, "nvfp4_pretrain"], ids=str)
def test_operators_do_not_grow_with_the_experts_and_none_reads_a_value(spec):
    counts = []
    for name in ("mixtral", "qwen3_moe"):
        experts = experts_of(name, spec)
        inputs = [x.to("meta") for x in routed(experts)]
        experts.to("meta")
        with Operators() as operators:
            results(experts, *inputs)
        counts.append(operators.counts)
    assert counts[0] == counts[1]
    assert counts[0][torch.ops.qat.grouped_matmul.default] == 6


@pytest.mark.parametrize(
    "spec",
    [
        Spec.preset("fp8", amax="delayed"),
        Spec("fp8_row", "fp8_row", "fp8_row"),
        Spec("mxfp8", "mxfp8", output="fp8"),
        Spec(input=Cast("e2m1", "tensor", "e8m0", "mse")),
    ],
    ids=str,
)
def test_a_cast_that_needs_all_of_an_experts_tokens_runs_one_by_one(spec):
    experts = experts_of("mixtral", spec)
    assert "grouped_matmul" not in operator_counts(lambda: results(experts, *routed(experts)))


def test_a_few_tokens_on_the_cpu_cast_only_the_experts_that_they_need():
    experts = experts_of("qwen3_moe", Spec(weight="mxfp4"))
    inputs = torch.randn(1, 32), torch.tensor([[0, 5]]), torch.ones(1, 2)
    expected = experts(*inputs)
    with torch.no_grad():
        assert operator_counts(lambda: experts(*inputs)) == {"fake_quant": 4}
        assert_same_bits(experts(*inputs), expected)


@pytest.mark.parametrize("width", [8, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_grouped_product_takes_any_dtype_and_width(dtype, width):
    shapes = (6, width), (3, width, width), (3, width)
    x, stack, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in shapes)
    ends, rows = torch.tensor([2, 2, 6], dtype=torch.int32), torch.tensor([0, 0, 2, 2, 2, 2])
    expected = (x[:, None] @ stack[rows])[:, 0]
    assert torch.equal(grouped_product.grouped_matmul(x, stack, ends), expected)
    assert torch.equal(grouped_product.grouped_matmul(x, stack, ends, bias), expected + bias[rows])
    sums = torch.stack([x[rows == i].T @ x[rows == i] for i in range(3)])
    assert torch.equal(grouped_product.grouped_matmul(x.T, x, ends), sums)
    if width == 8 and dtype != torch.float64:  # as a GPU adds the bias
        assert torch.equal(grouped_product._at_once(x, stack, ends, bias), expected + bias[rows])


def with_adapters(model):
    import peft

    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=names, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("spec", ["nvfp4", "mxfp8_pretrain"])
@pytest.mark.parametrize("how", ["plain", "adapters", "checkpointing", "reentrant", "autocast"])
@pytest.mark.parametrize("name", FAMILIES)
def test_whole_models(name, how, spec):
    model, batch = family(name)
    model = qat.prepare(with_adapters(model) if how == "adapters" else model, spec)
    single, batch = copy.deepcopy(model), batch | {"use_cache": False}
    if how in ("checkpointing", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    for each in (model, single):
        with one_by_one() if each is single else ExitStack():
            for _ in range(2):
                with torch.autocast("cpu", enabled=how == "autocast"):
                    loss = each(**batch).loss
                loss.backward()
    assert_close(model.state_dict(), single.state_dict(), rtol=0, atol=0)
    grads = ([p.grad for p in each.parameters() if p.requires_grad] for each in (model, single))
    assert_close(*grads, **({"rtol": 0.02, "atol": 1e-4} if how == "autocast" else {}))
    assert qat.verify(model, **batch).ok


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_adapted_experts_are_cast_once_and_followed(name):
    model, batch = family(name)
    model = qat.prepare(with_adapters(model), rules={"*.experts": Spec(weight="nvfp4")}).eval()
    with qat.cached_weights(model), torch.no_grad():
        before = model(**batch).logits
        assert set(operator_counts(lambda: model(**batch))) == {"grouped_matmul"}
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data *= 2
        after = model(**batch).logits
    assert_same_bits(after, model(**batch).logits)
    assert not torch.equal(after, before)


@pytest.mark.parametrize("spec", ["fp8", PRETRAINING[-1]], ids=str)
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_one_graph_serves_every_routing_and_length(name, spec):
    from torch._dynamo.testing import CompileCounterWithBackend

    eager, counter = experts_of(name, spec), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(copy.deepcopy(eager), backend=counter, fullgraph=True, dynamic=True)
    for tokens in (37, 37, 50):
        inputs = routed(eager, tokens)
        assert_close(results(compiled, *inputs), results(eager, *inputs))
    assert_close(list(compiled.buffers()), list(eager.buffers()), rtol=0, atol=0)
    assert counter.frame_count == 1


@pytest.mark.parametrize("role", ["input", "weight", "shared memory"])
@torch.no_grad()
def test_cached_weights_casts_no_idle_expert_where_it_can_keep_none(role):
    random = {role: Cast.preset("mxfp4", rounding="stochastic")} if role in BOTH else {}
    sizes = SIZES | {"vocab_size": 9, "moe_intermediate_size": 32, "num_key_value_heads": 2}
    config = hf.Qwen3MoeConfig(**sizes, num_experts=16, num_experts_per_tok=2)
    model = qat.prepare(hf.Qwen3MoeForCausalLM(config), Spec(**BOTH | random)).eval()
    model = model if random else model.share_memory()

    def logits():
        torch.manual_seed(1)
        return model(torch.tensor([[5]])).logits

    outside = logits()
    with qat.cached_weights(model):
        assert_same_bits(logits(), outside)
        assert "grouped_matmul" not in operator_counts(logits)
