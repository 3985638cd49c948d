"""Each layer equals the one that it replaces with no casts, and its definition with them."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import qat
from qat import Cast, Spec, fake_quant, layers
from qat_kernels.functional import rotate
from support.models import Defined, results

CLIPPED = Cast("e2m1", 4, "e8m0", gradient="clipped")
SPECS = [
    Spec(CLIPPED, CLIPPED),
    Spec("fp8_row", "nvfp4", output="mxfp8"),
    Spec(weight=Cast("int4", (2, 3))),
]
# These run the quantized code on uncast operands, which a spec with nothing set does not.
LOSSLESS = [Spec(compute_dtype="fp32"), Spec(grad_output="float")]


def q(x, cast, dim=-1):
    return x if cast is None else fake_quant(x, cast, dim)


def linear(spec, layer, x):
    return q(
        functional.linear(q(x, spec.input), q(layer.weight, spec.weight), layer.bias), spec.output
    )


def bilinear(spec, layer, x1, x2):
    operands = q(x1, spec.input), q(x2, spec.input), q(layer.weight, spec.weight)
    return q(functional.bilinear(*operands, layer.bias), spec.output)


def convolution(spec, layer, x):
    batched = x if x.dim() == layer.weight.dim() else x[None]
    batched = q(batched.unflatten(1, (layer.groups, -1)), spec.input, 2).flatten(1, 2)
    y = q(layer._conv_forward(batched, q(layer.weight, spec.weight, 1), layer.bias), spec.output, 1)
    return y if x.dim() == y.dim() else y[0]


def transposed(spec, layer, x, output_size=None):
    """As the gradient of a convolution, one group at a time."""
    batched, groups = x if x.dim() == layer.weight.dim() else x[None], layer.groups
    shape = layer(x, output_size).shape[2 - layer.weight.dim() :]
    weights = q(torch.stack(layer.weight.chunk(groups)), spec.weight, 1)
    gradient = getattr(nn.grad, f"conv{len(shape)}d_input")
    parts = [
        gradient(
            (len(part), weight.shape[1], *shape),
            *(weight, q(part, spec.input, 1)),
            *(layer.stride, layer.padding, layer.dilation),
        )
        for part, weight in zip(batched.chunk(groups, 1), weights, strict=True)
    ]
    y = q(torch.cat(parts, 1) + layer.bias.view(-1, *[1] * len(shape)), spec.output, 1)
    return y if x.dim() == y.dim() else y[0]


def lookup(spec, layer, *inputs):
    return q(
        torch.func.functional_call(layer, {"weight": q(layer.weight, spec.weight)}, inputs),
        spec.output,
    )


def indices(*shape):
    return torch.randint(9, shape)


CASES = {
    "linear": (partial(nn.Linear, 20, 7), lambda: [torch.randn(2, 5, 20)], linear),
    "linear of a vector": (
        partial(nn.Linear, 20, 7, bias=False),
        lambda: [torch.randn(20)],
        linear,
    ),
    "bilinear": (
        partial(nn.Bilinear, 10, 6, 5),
        lambda: [torch.randn(2, 3, 10), torch.randn(2, 3, 6)],
        bilinear,
    ),
    "conv1d": (
        partial(nn.Conv1d, 6, 4, 4, padding="same", dilation=1),
        lambda: [torch.randn(2, 6, 9)],
        convolution,
    ),
    "conv2d": (
        partial(nn.Conv2d, 12, 6, 3, (2, 1), (1, 2), groups=2),
        lambda: [torch.randn(2, 12, 7, 6)],
        convolution,
    ),
    "conv2d unbatched": (
        partial(nn.Conv2d, 5, 6, 3, padding=1, padding_mode="reflect"),
        lambda: [torch.randn(5, 7, 6)],
        convolution,
    ),
    "conv3d": (
        partial(nn.Conv3d, 6, 2, 2, dilation=2, bias=False),
        lambda: [torch.randn(1, 6, 4, 5, 4)],
        convolution,
    ),
    "transposed 1d, unbatched, to a size": (
        partial(nn.ConvTranspose1d, 6, 4, 3, 3, dilation=2),
        lambda: [torch.randn(6, 5), [19]],
        transposed,
    ),
    "transposed 2d": (
        partial(nn.ConvTranspose2d, 12, 10, 3, (2, 1), (1, 0), (1, 0), groups=2),
        lambda: [torch.randn(2, 12, 4, 3)],
        transposed,
    ),
    "transposed 3d": (
        partial(nn.ConvTranspose3d, 5, 2, 2, 2),
        lambda: [torch.randn(1, 5, 2, 3, 2)],
        transposed,
    ),
    "embedding": (
        partial(nn.Embedding, 9, 20, padding_idx=2, scale_grad_by_freq=True),
        lambda: [indices(4, 6).int()],
        lookup,
    ),
    "bag of means": (
        partial(nn.EmbeddingBag, 9, 20, padding_idx=-1),
        lambda: [indices(8, 4)],
        lookup,
    ),
    "bag of maxima": (
        partial(nn.EmbeddingBag, 9, 20, mode="max", include_last_offset=True),
        lambda: [indices(9), torch.tensor([0, 3, 3, 9])],
        lookup,
    ),
    "weighted bag": (
        partial(nn.EmbeddingBag, 9, 20, mode="sum", padding_idx=0),
        lambda: [indices(19), torch.tensor([0, 4, 4]), torch.randn(19)],
        lookup,
    ),
}


@pytest.mark.parametrize("spec", [Spec(), *LOSSLESS], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_with_no_cast_a_layer_equals_the_original(case, spec):
    build, draw, _ = CASES[case]
    original, inputs = build(), draw()
    direct = getattr(layers, f"Quant{build.func.__name__}")(
        *build.args, **build.keywords, spec=spec
    )
    direct.load_state_dict(original.state_dict())
    assert isinstance(direct, build.func)
    exact = {"rtol": 0, "atol": 0} if spec.is_float else {}
    assert_close(results(direct, *inputs), results(original, *inputs), **exact)


@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_with_casts_a_layer_equals_its_definition(case, spec):
    build, draw, definition = CASES[case]
    original, inputs = build(), draw()
    actual = results(qat.prepare(copy.deepcopy(original), spec), *inputs)
    assert_close(actual, results(Defined(original, partial(definition, spec)), *inputs))
    assert not torch.equal(actual[0], original(*inputs))


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "fp8_pretrain"])
@pytest.mark.parametrize("case", ["linear", "bilinear", "conv2d", "embedding", "bag of means"])
def test_an_empty_batch(case, spec):
    build, draw, _ = CASES[case]
    original, inputs = build(), [x[:0] for x in draw()]
    assert_close(
        results(qat.prepare(copy.deepcopy(original), spec), *inputs), results(original, *inputs)
    )


@pytest.mark.parametrize("case", CASES)
def test_the_output_can_be_changed_in_place_and_summed(case):
    build, draw, _ = CASES[case]
    layer, inputs = qat.prepare(build(), "mxfp8_pretrain"), draw()
    (summed,) = torch.autograd.grad(layer(*inputs).sum(), layer.weight)  # a gradient with stride 0
    y = layer(*inputs).add_(1)
    assert_close(torch.autograd.grad(y, layer.weight, torch.ones_like(y))[0], summed)


@pytest.mark.parametrize("width", [32, 20])
@pytest.mark.parametrize("gradient", ["identity", "clipped"])
def test_a_rotation_applies_to_both_operands(width, gradient):
    cast = Cast("e2m1", 32, "e8m0", gradient=gradient)

    def definition(layer, x):
        x, weight = (
            fake_quant(rotate(functional.pad(t, (0, -width % 16)), 16), cast)
            for t in (x, layer.weight)
        )
        return functional.linear(x, weight, layer.bias)

    original, x = nn.Linear(width, 7), torch.randn(5, width)
    rotated = qat.prepare(copy.deepcopy(original), cast.replace(hadamard=16))
    assert_close(results(rotated, x), results(Defined(original, definition), x))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_rotation_cancels_in_a_grouped_convolution(kind):
    original, x = kind(12, 6, 3, groups=2), torch.randn(2, 12, 5, 5)
    fine = Cast(qat.Format(8, 21, specials="ieee"), hadamard=4)
    rotated = qat.prepare(
        copy.deepcopy(original),
        Spec(fine, fine, fine, input_for_grad_weight="float", grad_output_for_grad_weight="float"),
    )
    assert_close(results(rotated, x), results(original, x), atol=1e-4, rtol=1e-4)
    assert_close(results(qat.prepare(rotated, fine), x), results(original, x), atol=1e-4, rtol=1e-4)


def test_the_backward_pass_uses_the_forward_passs_random_draws():
    cast = Cast.preset("mxfp4", rounding="stochastic")
    original, x = nn.Linear(32, 7), torch.randn(5, 32)
    runs = []
    for model in (
        qat.prepare(copy.deepcopy(original), cast),
        Defined(original, partial(linear, Spec(cast, cast))),
    ):
        torch.manual_seed(1)
        runs.append(results(model, x))
    assert_close(*runs)


def test_hugging_faces_conv1d_is_cut_along_its_inputs():
    from transformers.pytorch_utils import Conv1D

    original, x = Conv1D(7, 40), torch.randn(2, 3, 40)
    definition = Defined(
        original, lambda layer, x: q(x, "mxfp4") @ q(layer.weight, "mxfp4", 0) + layer.bias
    )
    assert_close(results(qat.prepare(copy.deepcopy(original), "mxfp4"), x), results(definition, x))


def test_an_fp64_table_takes_its_scale_from_rows_that_are_not_looked_up():
    layer, ids = qat.prepare(nn.Embedding(8, 16).double(), Spec(weight="fp8")), torch.arange(4)
    layer.weight.data[7] *= 10
    assert torch.equal(layer(ids), fake_quant(layer.weight, "fp8")[ids])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_tables_and_max_norm(kind):
    original, ids = kind(1000, 32, max_norm=2.0, sparse=True), torch.randint(1000, (4, 3))
    layer = qat.prepare(copy.deepcopy(original), Spec(weight="mxfp4"))
    y = layer(ids)
    y.sum().backward()
    original(ids).sum().backward()
    assert torch.equal(layer.weight, original.weight)
    assert layer.weight.grad.is_sparse
    assert_close(layer.weight.grad.to_dense(), original.weight.grad.to_dense())
    rows = fake_quant(layer.weight, "mxfp4")[ids]
    assert_close(y, rows if kind is nn.Embedding else rows.mean(1))


@pytest.mark.parametrize(
    "cast", [Cast.preset("fp8"), Cast.preset("nvfp4"), Cast("e4m3fn", (4, 4))], ids=str
)
def test_a_sparse_table_refuses_a_scale_that_needs_the_whole_table(cast):
    with pytest.raises(ValueError, match="sparse table"):
        layers.QuantEmbedding(10, 16, sparse=True, spec=Spec(weight=cast))


@pytest.mark.parametrize(
    "cast",
    [Cast.preset("mxfp4"), Cast.preset("fp8", amax=3.0), Cast.preset("nvfp4", amax=3.0)],
    ids=str,
)
def test_a_lookup_reads_only_its_rows(cast):
    layer, ids = (
        layers.QuantEmbedding(100, 32, sparse=True, spec=Spec(weight=cast)),
        torch.tensor([3, 5]),
    )
    expected = fake_quant(layer.weight[ids], cast)
    layer.weight.data[6:] = torch.nan
    assert torch.equal(layer(ids), expected)


@pytest.mark.parametrize("index", [-1, 10])
def test_an_index_out_of_range_never_reaches_the_kernel(index):
    with pytest.raises(IndexError, match="10 rows"):
        layers.QuantEmbedding(10, 16, spec="mxfp4")(torch.tensor([0, index]))


def test_wrong_shapes_and_dtypes_are_named():
    with pytest.raises(ValueError, match="expected 20 input features"):
        layers.QuantLinear(20, 3, spec=Cast("e2m1", hadamard=16))(torch.ones(2, 19))
    with pytest.raises(TypeError, match="one dtype"):
        layers.QuantLinear(20, 3, spec="mxfp4")(torch.ones(2, 20).half())
    with pytest.raises(ValueError, match="three operands"):
        layers.QuantBilinear(4, 4, 4, spec="nvfp4_pretrain")


def test_bilinear_makes_nothing_of_size_batch_by_in1_by_in2():
    layer, x = layers.QuantBilinear(64, 64, 16, spec="mxfp4"), torch.randn(512, 64)
    with torch.profiler.profile(profile_memory=True) as profiler:
        results(layer, x, x)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) <= 4 * x.nbytes


ATTENTION_OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 12, "vdim": 20, "add_bias_kv": True, "add_zero_attn": True},
]


@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids=str)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("batched", [True, False])
def test_multihead_attention(options, need_weights, batched):
    original = nn.MultiheadAttention(16, 4, **options)
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.3)
    widths, lengths = (16, original.kdim, original.vdim), (5, 7, 7)
    inputs = [torch.randn(3, n, width) for n, width in zip(lengths, widths, strict=True)]
    inputs = [
        x[0] if not batched else x if original.batch_first else x.transpose(0, 1) for x in inputs
    ]
    padding = torch.arange(7) >= torch.tensor([[6], [7], [4]])
    keywords = {
        "key_padding_mask": padding if batched else padding[0],
        "attn_mask": torch.ones(5, 7).triu(2).bool().expand(12 if batched else 4, 5, 7),
        "need_weights": need_weights,
    }
    uncast = layers.QuantMultiheadAttention(16, 4, **options, spec=LOSSLESS[0])
    uncast.load_state_dict(original.state_dict())
    assert_close(results(uncast, *inputs, **keywords), results(original, *inputs, **keywords))
    assert_close(uncast(*inputs, **keywords)[1], original(*inputs, **keywords)[1])

    def definition(layer, *inputs, **keywords):
        cast = {name: q(p, "fp8") for name, p in layer.named_parameters() if "proj_weight" in name}
        plain = {"out_proj.weight": torch.eye(16)} | (
            {"out_proj.bias": torch.zeros(16)} if options.get("bias", True) else {}
        )
        attended, _ = torch.func.functional_call(
            layer, cast | plain, tuple(q(x, "mxfp8") for x in inputs), keywords
        )
        return linear(Spec("mxfp8", "fp8"), layer.out_proj, attended)

    layer = qat.prepare(copy.deepcopy(original), Spec("mxfp8", "fp8"))
    assert_close(
        results(layer, *inputs, **keywords),
        results(Defined(original, definition), *inputs, **keywords),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_clipped_table_with_max_norm_can_be_used_twice_before_the_backward_pass():
    layer = layers.QuantEmbedding(
        8, 32, max_norm=1.0, spec=Spec.preset("mxfp8", gradient="clipped")
    )
    (layer(torch.tensor([1])).sum() + layer(torch.tensor([2])).sum()).backward()
    assert layer.weight.grad.sum(1).tolist() == [0, 32, 32, 0, 0, 0, 0, 0]


def test_multihead_attention_follows_the_mask_that_is_causal_describes():
    original, x = nn.MultiheadAttention(16, 4), torch.randn(5, 2, 16)
    layer = qat.prepare(copy.deepcopy(original), LOSSLESS[0])
    causal = {
        "attn_mask": torch.ones(5, 5).triu(1).bool(),
        "is_causal": True,
        "need_weights": False,
    }
    assert_close(results(layer, x, x, x, **causal), results(original, x, x, x, **causal))
    with pytest.raises(ValueError, match="needs an attn_mask"):
        layer(x, x, x, is_causal=True)
