"""Swapping layers in a model that already exists."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat import Spec, fake_quant, layers
from support.models import family, llama, mlp, tokens


def specs(model):
    return {name: m.spec for name, m in model.named_modules() if isinstance(m, layers.QuantLayer)}


def test_parameters_ties_hooks_and_optimizers_survive():
    model, calls = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)), []
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model[1].register_forward_hook(lambda *_: calls.append(1))
    optimizer, parameters, keys = (
        torch.optim.SGD(model.parameters(), 1),
        list(model.parameters()),
        list(model.state_dict()),
    )
    before = model[1].weight.clone()
    assert qat.prepare(model, "mxfp4") is model
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), calls, model[1].bias.grad) == (keys, [1], None)
    assert not torch.equal(model[1].weight, before)


def test_the_first_rule_wins_and_a_container_covers_what_it_holds():
    model = nn.ModuleDict({"a": mlp(), "b": mlp(), "c": mlp()})
    model["alias"] = model["c"][2]
    qat.prepare(model, "mxfp4", {"a.0": None, "a": "fp8_row", "alias": "mxfp6", "*.2": "mxfp8"})
    expected = {"a.2": "fp8_row", "b.0": "mxfp4", "b.2": "mxfp8", "c.0": "mxfp4", "c.2": "mxfp6"}
    assert specs(model) == {name: Spec.preset(preset) for name, preset in expected.items()}
    qat.prepare(model, None, {"a.0": "mxfp8"})
    assert specs(model) == {"a.0": Spec.preset("mxfp8")}


@pytest.mark.parametrize(
    ("spec", "rules", "message"),
    [
        ("mxfp8", {"0.O": None}, "'0.O' in rules matches no module; the closest names are .*'0.0'"),
        ("mxfp8", {"0.1": "fp8"}, "no layer that can be converted"),
        ("mxfp8", {"0": "fp9"}, "rule '0'.*got 'fp9'"),
        ("mxfp8", {"*": None}, "no layer to convert"),
        ("nvfp4", None, "cannot convert 1: a sparse table"),
    ],
)
def test_an_error_leaves_the_model_unchanged(spec, rules, message):
    model = qat.prepare(
        nn.Sequential(mlp(), nn.Embedding(4, 4, sparse=True)), "mxfp4", {"0.2": None}
    )
    before = repr(model), qat.summary(model)
    with pytest.raises(ValueError, match=message):
        qat.prepare(model, spec, rules)
    assert (repr(model), qat.summary(model)) == before


def test_disabled_and_restore():
    model, x = mlp(), torch.randn(3, 32)
    expected, state = model(x), set(vars(model[0]))
    quantized = qat.prepare(model, "fp8")(x)
    with pytest.raises(KeyError), qat.disabled(model):  # noqa: PT012
        with qat.disabled(model):
            pass
        assert torch.equal(model(x), expected)
        raise KeyError
    assert torch.equal(model(x), quantized)
    assert not torch.equal(quantized, expected)
    assert type(qat.restore(model)[0]) is nn.Linear
    assert set(vars(model[0])) == state
    assert torch.equal(model(x), expected)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_the_summary_gives_the_reason_for_every_weight_in_float():
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Linear(4, 4), Doubled(4, 4), nn.LSTM(4, 4), nn.LayerNorm(4)
    )
    summary = qat.summary(qat.prepare(model, "mxfp4", {"1": None}))
    assert [row.reason for row in summary.rows] == [
        None,
        "rule '1'",
        "a subclass of Linear; see qat.register",
        "unsupported layer type; see qat.register",
        "holds no matrix",
    ]
    assert re.search(r"0 +QuantLinear +20 +input=mxfp4, weight=mxfp4", summary)
    assert summary.endswith("1 of 5 layers are quantized; 16 of 228 parameters are cast")


def test_a_users_own_layer():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            return (x @ self.matrix.T).sigmoid()

    class QuantGated(layers.QuantLayer, Gated):
        def forward(self, x):
            return self.linear(x, self.matrix).sigmoid() if self.quantizing else super().forward(x)

    class Initialised(nn.Linear):
        pass

    qat.register(Gated, QuantGated)
    qat.register(Initialised, layers.QuantLinear)
    model, x = qat.prepare(nn.Sequential(Gated(), Initialised(8, 8)), "fp8"), torch.randn(3, 8)
    assert_close(
        model[0](x), (fake_quant(x, "fp8") @ fake_quant(model[0].matrix, "fp8").T).sigmoid()
    )
    assert model[0].input_amax == x.abs().max()
    assert qat.verify(model, x).ok
    assert [type(layer) for layer in qat.restore(model)] == [Gated, Initialised]
    with pytest.raises(TypeError, match="must define forward"):
        qat.register(Gated, layers.QuantLayer)


def test_a_parametrized_weight_is_cast_and_keeps_its_keys():
    layer, x = (
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 8, bias=False)),
        torch.randn(3, 32),
    )
    keys = list(layer.state_dict())
    assert_close(
        qat.prepare(layer, Spec(weight="mxfp4"))(x), x @ fake_quant(layer.weight, "mxfp4").T
    )
    assert list(layer.state_dict()) == keys
    assert qat.verify(layer, x).ok
    assert type(nn.utils.parametrize.remove_parametrizations(layer, "weight")) is layers.QuantLinear


def test_accelerates_forward_does_not_hide_the_swap():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    layer, x = nn.Linear(32, 8), torch.randn(3, 32)
    plain, quantized = layer(x), qat.prepare(copy.deepcopy(layer), "mxfp4")(x)
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True))
    assert torch.equal(qat.prepare(layer, "mxfp4")(x), quantized)
    assert torch.equal(qat.restore(layer)(x), plain)


def test_what_would_run_in_float_unseen_is_refused():
    patched = nn.Linear(4, 4)
    patched.forward = lambda x: x
    with pytest.raises(ValueError, match="forward set on the instance"):
        qat.prepare(patched, "mxfp4")
    with pytest.raises(ValueError, match="lazy"):
        qat.prepare(nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(4)), "mxfp4")


def encoder():
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True), 2
    ).eval()


@pytest.mark.parametrize(
    "rules", [{"*": "mxfp4"}, {"*.linear1": "mxfp4"}, {"*.out_proj": "mxfp4"}], ids=str
)
def test_torchs_inference_fast_paths_do_not_skip_the_casts(rules):
    model, x = qat.prepare(encoder(), None, rules), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        actual = model(x, src_key_padding_mask=padding)
    assert_close(actual, model(x, src_key_padding_mask=padding))
    assert qat.verify(model, x, src_key_padding_mask=padding).ok
    assert qat.restore(model).use_nested_tensor
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("part", ["linear1", "self_attn"])
def test_nor_do_they_when_only_a_part_was_prepared(part):
    model, x = encoder(), torch.randn(2, 5, 32)
    qat.prepare(model.layers[0].get_submodule(part), "mxfp4")
    with torch.no_grad():
        actual = model(x)
        with pytest.raises(TypeError, match="enable_nested_tensor"):
            model(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))
    assert_close(actual, model(x), atol=1e-4, rtol=1e-4)


def test_a_users_subclass_of_a_quantized_layer_keeps_its_class():
    class Rectified(layers.QuantLinear):
        def forward(self, x):
            return super().forward(x).relu()

    layer, x = qat.prepare(Rectified(32, 8, spec="mxfp8"), "mxfp4"), torch.randn(4, 32)
    assert (layer.spec, layer(x).min()) == (Spec.preset("mxfp4"), 0)
    assert torch.equal(
        qat.restore(layer)(x), nn.functional.linear(x, layer.weight, layer.bias).relu()
    )


def test_a_stored_amax_with_offloaded_or_missing_weights():
    from accelerate import cpu_offload

    model, x = mlp(), torch.randn(3, 32)
    expected = qat.prepare(copy.deepcopy(model), "fp8")(x)
    assert torch.equal(qat.prepare(cpu_offload(model, torch.device("cpu")), "fp8")(x), expected)
    layer = layers.QuantLinear(32, 8, bias=False, device="meta", spec="fp8")
    layer.weight = nn.Parameter(torch.randn(8, 32))
    with pytest.raises(RuntimeError, match="still on the meta device"):
        layer(x)
    with pytest.raises(RuntimeError, match="siblings that are offloaded"):
        cpu_offload(qat.prepare(llama(), "fp8"), torch.device("cpu"))(**tokens())


@pytest.mark.parametrize("function", [qat.summary, qat.restore, qat.verify])
def test_a_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="got str"):
        function("model")


def test_verify_sees_composite_operators_in_inference_mode():
    class Unknown(nn.ConvTranspose1d):
        pass

    model = qat.prepare(nn.Sequential(nn.Linear(4, 4), Unknown(4, 4, 1)), "mxfp4")
    with torch.inference_mode():
        assert [p.weight for p in qat.verify(model, torch.randn(4, 4)).float_products] == [
            "1.weight"
        ]


def test_verify_sees_a_weight_read_directly_and_changes_nothing():
    class Sneaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.read, self.both, self.left = (nn.Linear(8, 8) for _ in range(4))
            self.raw = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            x = (
                self.left(self.both(self.used(x)))
                @ self.read.weight.T
                @ (2 * self.both.weight)
                @ self.raw
            )
            return x @ x.T

    model = qat.prepare(Sneaky(), "fp8", {"left": None})
    report = qat.verify(model, torch.randn(3, 8))
    assert not report
    assert report.idle_layers == ("read",)
    found = {product.weight: product.expected for product in report.float_products}
    assert found == {
        "left.weight": True,
        "read.weight": False,
        "both.weight": False,
        "raw": False,
        None: True,
    }
    assert "mm ran in float on both.weight" in str(report)
    assert model.training
    assert model.used.input_amax == 0


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "dlrm"])
def test_deepcopy_and_pickle(name):
    model, batch = family(name)
    qat.prepare(model, "nvfp4", attention="mxfp8" if name == "gpt2" else None)(**batch)
    expected = model.eval()(**batch)["loss"]
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        parameter.data.mul_(3)
    assert [twin(**batch)["loss"] for twin in twins] == [expected, expected]


def test_hugging_face_defaults():
    model = qat.prepare(llama(tie_word_embeddings=True), "mxfp4")
    assert len(specs(model)) == 14
    reasons = {row.name: row.reason for row in qat.summary(model).rows}
    assert reasons["lm_head"].startswith("output head")
    assert reasons["model.embed_tokens"].startswith("embedding")
    qat.prepare(nn.Sequential(model), "mxfp4", {"*.lm_head": "mxfp8"})
    assert type(model.lm_head) is layers.QuantLinear
    assert type(model.model.embed_tokens) is nn.Embedding
    assert qat.verify(model, **tokens()).ok


@pytest.mark.parametrize("preset", ["fp8", "nvfp4"])
def test_siblings_that_runtimes_fuse_share_one_weight_scale(preset):
    block, x = qat.prepare(llama(), Spec(weight=preset)).model.layers[0], torch.eye(32)
    block.self_attn.k_proj.weight.data *= 7
    attention = block.self_attn
    for group in (
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [block.mlp.gate_proj, block.mlp.up_proj],
        [attention.o_proj],
    ):
        fused = fake_quant(torch.cat([layer.weight for layer in group]), preset)
        assert torch.equal(torch.cat([layer(x).T for layer in group]), fused)
