"""With `attention=`, a token's logits depend on no later token, no padding and no cache."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qat
from qat import Cast, Spec, fake_quant
from qat.spec import SPEC_PRESETS, as_spec
from qat_recipes.tasks.language.inputs import cache_argument
from support.models import SIZES, VOCABULARY, family, llama, results, tokens

LENGTH = 44
SPECS = {
    **SPEC_PRESETS,
    "rotated": Cast.preset("mxfp4", hadamard=16),
    "rotated nvfp4": Spec.preset("nvfp4", hadamard=4, gradient="clipped"),
    "delayed": Spec.preset("fp8", amax="delayed"),
    "tiles": Cast("e2m1", (4, 4)),
    "tensor mse": Cast("e2m1", "tensor", "e8m0", "mse", amax="running"),
    "tensor in two levels": Cast("e2m1", "tensor", "e4m3fn", amax=4.0),
    "output": Spec(output="mxfp4"),
    "output nvfp4": Spec(output=Cast.preset("nvfp4", amax="running")),
    "output codec": Spec(output=qat.wire.MX4(8)),
}
ON_EACH_FAMILY = ["mxfp4", "nvfp4", "rotated", "output"]
CASES = [
    pytest.param(name, spec, calibrated, id=f"{name}-{spec}-{calibrated=}")
    for name in ("gemma2", "llama", "gpt2", "gpt_oss")
    for spec in (SPECS if name == "gemma2" else ON_EACH_FAMILY)
    for calibrated in (False, True)
    if not calibrated or any(cast.stores_amax for cast in as_spec(SPECS[spec]).casts.values())
]


def prepared(name, spec, calibrated=False):
    sizes = SIZES | {"vocab_size": VOCABULARY, "initializer_range": 0.2}
    windowed = sizes | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 21}
    if name == "gemma2":
        model = hf.Gemma2ForCausalLM(hf.Gemma2Config(**windowed, attn_logit_softcapping=5.0))
    elif name == "gpt_oss":
        experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
        model = hf.GptOssForCausalLM(hf.GptOssConfig(**windowed, **experts))
    else:
        model = llama(initializer_range=0.2) if name == "llama" else family(name)[0]
    qat.prepare(model, None, attention=SPECS[spec]).eval()
    return qat.calibrate(model, [tokens(LENGTH)]) if calibrated else model


@pytest.mark.parametrize(("name", "spec", "calibrated"), CASES)
@torch.no_grad()
def test_earlier_logits_do_not_depend_on_later_tokens(name, spec, calibrated):
    model, ids = prepared(name, spec, calibrated), tokens(LENGTH)["input_ids"]
    logits = model(ids).logits
    for start in (3, 37):
        changed = torch.cat([ids[:, :start], tokens(LENGTH - start)["input_ids"]], 1)
        assert torch.equal(model(changed).logits[:, :start], logits[:, :start])
    with qat.disabled(model):
        assert not torch.allclose(model(ids).logits, logits, atol=1e-5)


@pytest.mark.parametrize(("name", "spec", "calibrated"), CASES)
@torch.no_grad()
def test_decoding_with_a_cache_equals_the_whole_pass(name, spec, calibrated):
    # In fp64, the order of a sum does not move a value across a rounding boundary.
    model, ids = prepared(name, spec, calibrated), tokens(LENGTH)["input_ids"]
    if not isinstance(as_spec(SPECS[spec]).output, qat.wire.Codec):
        model.double().set_experts_implementation("eager")
    cache = hf.DynamicCache(config=model.config)
    pieces = ids.split([19, 1, 1, 1, 9, 1, 1, 10, 1], 1)
    decoded = [model(piece, use_cache=True, **{cache_argument(): cache}).logits for piece in pieces]
    assert_close(torch.cat(decoded, 1), model(ids).logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("spec", ON_EACH_FAMILY)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_left_padded_rows_equals_each_row_alone(spec, cache):
    model, ids = prepared("gemma2", spec), tokens(30)["input_ids"]
    mask = (torch.arange(30) >= torch.tensor([[0], [13]])).long()
    generated = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=6,
        eos_token_id=None,
        do_sample=False,
        cache_implementation=cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    alone = model(generated.sequences[1:, 13:-1]).logits[0, -6:]
    assert_close(torch.stack(generated.logits)[:, 1], alone, atol=1e-5, rtol=1e-5)


def by_rows(x, cast):
    """Each row cast as a tensor of its own."""
    return torch.stack([fake_quant(row, cast) for row in x.flatten(0, -2)]).view(x.shape)


@pytest.mark.parametrize(
    "spec",
    [
        Spec.preset("nvfp4"),
        Spec.preset("fp8"),
        Spec.preset("fp8", scale="e8m0", amax="current", gradient="clipped"),
        Spec.preset("mxfp4", scale_rounding="floor", gradient="clipped"),
    ],
    ids=str,
)
def test_values_and_gradients_equal_the_definition_in_a_sliding_window(spec):
    def eager(owner, q, k, v, mask):
        return ((q @ k.mT + mask).softmax(-1) @ v,)

    def definition(q, k, v):
        q, k, v = by_rows(q, spec.input), by_rows(k, spec.weight), by_rows(v, spec.weight)
        rows = []
        for i in range(LENGTH):
            seen = slice(max(0, i - 36), i + 1)
            weights = (q[..., i : i + 1, :] @ k[..., seen, :].mT).softmax(-1)
            rows.append(by_rows(weights, spec.input) @ v[..., seen, :])
        return torch.cat(rows, -2)

    model = qat.prepare(llama(), None, attention=spec).eval()
    products = model.model.layers[0].self_attn.qat_attention
    mask = torch.where(torch.ones(1, 1, LENGTH, LENGTH).tril().triu(-36) > 0, 0, -torch.inf)
    operands = [torch.randn(1, 2, LENGTH, 40).mul(0.4).requires_grad_() for _ in range(3)]
    actual, expected = products(eager, model, *operands, mask)[0], definition(*operands)
    grad = torch.randn_like(actual)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, operands, grad) for y in (actual, expected)))


def test_a_rotation_cancels_in_values_and_gradients():
    model, batch = llama(initializer_range=0.2), tokens(LENGTH)
    fine = Cast(qat.Format(7, 21), hadamard=16)
    rotated = qat.prepare(copy.deepcopy(model), None, attention=fine)
    assert_close(results(rotated, **batch), results(model, **batch), atol=1e-5, rtol=1e-4)


def test_a_calibrated_amax_is_the_one_that_evaluation_casts_with():
    model, seen = prepared("llama", "fp8", calibrated=True), []
    products = model.model.layers[0].self_attn.qat_attention
    assert list(products.state_dict()) == ["scores_input_amax", "context_input_amax"]
    with next(iter(products.quantizers)).observed(lambda x, cast, _: seen.extend([x, cast])):
        model(**tokens())
    assert torch.equal(seen[1], fake_quant(seen[0], "fp8", amax=products.scores_input_amax))


@pytest.mark.parametrize("spec", ["rotated nvfp4", "mxfp8_pretrain", "output"])
def test_it_compiles(spec):
    torch.compiler.reset()
    model = llama(num_hidden_layers=1, use_cache=False)
    qat.prepare(model, None, attention=SPECS[spec]).eval()
    compiled, batch = torch.compile(model, fullgraph=True, backend="aot_eager"), tokens(LENGTH)
    assert_close(results(compiled, **batch), results(model, **batch))
