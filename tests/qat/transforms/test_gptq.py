"""GPTQ: it lowers the error, and the layer's own cast keeps its codes."""

import copy
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat.transforms import gptq, inputs, solver
from qat.transforms.batches import Batches
from qat.transforms.moments import channels_last, patches
from support.models import SIZES, VOCABULARY, family, llama, mlp

WEIGHTS = {
    "tiles": Cast("e2m1", (16, 32)),
    "tensor of e8m0": Cast("e2m1", "tensor", "e8m0"),
    "fixed amax": Cast("int4", "tensor", amax=0.1),
    "stored amax": Cast.preset("nvfp4", amax="running"),
    "int4 rows": Cast("int4", "row"),
    "nvfp4 mse": Cast.preset("nvfp4", scale_rounding="mse"),
    **{rule: Cast.preset("mxfp4", scale_rounding=rule) for rule in ("floor", "ceil", "mse")},
}
SPECS = {
    **{name: Spec.preset(name) for name in ("mxfp4", "mxfp4_rotated", "nvfp4", "int4_weights")},
    **{name: Spec.preset(name) for name in ("fp8", "fp8_row", "fp8_block", "mxfp8", "mxint8")},
    **{name: Spec(weight=cast) for name, cast in WEIGHTS.items()},
    "rotated rceil": Spec.preset("mxfp4_rotated", scale_rounding="rceil"),
    "rotated floor": Spec.preset("mxfp4_rotated", scale_rounding="floor"),
    "rotated nvfp4": Spec.preset("nvfp4", hadamard=16),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def chosen(monkeypatch):
    """The values that GPTQ chose for each matrix, by its layer, product and expert."""
    found, rounded = {}, solver.rounded

    def recording(weight, *arguments):
        result = rounded(weight, *arguments)
        found[weight.layer, weight.part.product, weight.part.expert] = result.values
        return result

    monkeypatch.setattr(solver, "rounded", recording)
    return found


def assert_kept(model, chosen, rtol=0.0):
    weights = list(qat.quantized_weights(model))
    assert len(weights) == len(chosen)
    for x in weights:
        values = chosen[x.layer, x.part.product, x.part.expert]
        assert_close(x.pack().unpack(), values, rtol=rtol, atol=0)


def correlated(*shape):
    """Two samples of inputs whose last dimension has few strong directions."""
    mixing = torch.randn(8, shape[-1])
    return [torch.randn(*shape[:-1], 8) @ mixing + 0.1 * torch.randn(shape) for _ in range(2)]


@torch.no_grad()
def errors(model, spec, batch, held_out, output=lambda model, x: model(x)):
    """The error on `held_out` of the direct cast, and after GPTQ on `batch`."""
    exact = output(model.eval(), held_out)
    qat.calibrate(qat.prepare(model, spec), [batch])
    before = (output(model, held_out) - exact).norm()
    assert not gptq(model, [batch], damping=0.1).left
    return before, (output(model, held_out) - exact).norm()


@pytest.mark.parametrize("name", SPECS)
def test_the_error_falls_on_new_inputs_and_the_cast_keeps_the_codes(name, chosen):
    width = 64 if SPECS[name].weight.hadamard else 40
    model = nn.Sequential(nn.Linear(160, width), nn.ReLU(inplace=True), nn.Linear(width, 24))
    before, after = errors(model, SPECS[name], *correlated(1024, 160))
    assert after < 0.9 * before
    # Rotating back and forth moves an fp32 scale by its last bit, and no code.
    assert_kept(model, chosen, 1e-6 if name == "rotated nvfp4" else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp4_rotated", "nvfp4", "fp8", "int4_weights"])
def test_siblings_keep_their_codes_in_any_dtype(name, dtype, chosen):
    model = qat.prepare(llama(num_hidden_layers=1).to(dtype), name)
    gptq(model, [torch.randint(VOCABULARY, (4, 32))])
    assert_kept(model, chosen)


@pytest.mark.parametrize("name", SPECS)
def test_for_training_the_same_codes_come_from_weights_that_lie_between_them(name, chosen):
    model, (x, _) = qat.prepare(nn.Linear(64, 32), SPECS[name]), correlated(256, 64)
    gptq(on_grid := copy.deepcopy(model), [x])
    (expected,) = chosen.values()
    chosen.clear()
    gptq(model, [x], for_training=True)
    assert torch.equal(*chosen.values(), expected)
    assert_kept(model, chosen, 1e-6 if name == "rotated nvfp4" else 0)
    assert (model.weight != on_grid.weight).float().mean() > 0.5


def test_it_equals_rounding_one_weight_at_a_time_by_least_squares():
    layer = qat.prepare(nn.Linear(160, 6, bias=False), Spec(weight=Cast("int4", "row")))
    x = nn.functional.normalize(torch.randn(2048, 160) @ torch.randn(160, 160), dim=1)
    order = x.square().sum(0).argsort(descending=True)
    weight, hessian = layer.weight.detach()[:, order].double(), (x.T @ x)[order][:, order].double()
    hessian += 0.5 * hessian.diagonal().mean() * torch.eye(160)
    peak, held = weight.abs().max(1)
    expected = weight.clone()
    for j in range(160):
        error = (weight - expected)[:, :j]
        best = weight[:, j] + torch.linalg.solve(hessian[j:, j:], hessian[j:, :j] @ error.T)[0]
        best = torch.where(held == j, weight[:, j], best)
        expected[:, j] = (best * 7 / peak).round().clamp(-7, 7) * peak / 7
    gptq(layer, x.chunk(3))
    assert_close(layer.weight[:, order], expected.float())


CONVOLUTIONS = {
    "plain": lambda: nn.Conv2d(64, 8, 3, padding=1),
    "grouped": lambda: nn.Conv2d(64, 8, (3, 2), 2, (2, 1), (2, 1), 2, padding_mode="reflect"),
    "1d": lambda: nn.Conv1d(64, 8, 4, padding="same"),
    "3d": lambda: nn.Conv3d(64, 8, 2),
}


@pytest.mark.parametrize("spec", ["mxfp4_rotated", "nvfp4", "fp8_row"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, spec, chosen):
    layer = CONVOLUTIONS[name]()
    sides = {1: (64,), 2: (12, 12), 3: (5, 5, 5)}[len(layer.kernel_size)]
    batch, held_out = (x.movedim(-1, 1) for x in correlated(16, *sides, 64))
    rows = layer.weight.movedim(1, -1).flatten(1).unflatten(0, (layer.groups, -1))
    product = torch.einsum("tgi,goi->tgo", patches(layer, channels_last(layer, batch)), rows)
    expected = layer(batch).movedim(1, -1).flatten(0, -2)
    assert_close(product.flatten(1) + layer.bias, expected, atol=1e-4, rtol=1e-4)
    before, after = errors(layer, spec, batch, held_out)
    assert after < 0.9 * before
    assert_kept(layer, chosen)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "mixtral", "gpt_oss", "vit", "resnet"])
def test_any_family(name, chosen):
    model, batch = family(name)
    if "input_ids" in batch:
        batch = dict.fromkeys(batch, torch.randint(VOCABULARY, (8, 32)))
    else:
        batch = {"pixel_values": torch.randn(128, 3, 16, 16)}
    before, after = errors(model, "mxfp4", batch, batch, lambda model, x: model(**x).logits)
    assert after < before
    assert_kept(model, chosen)


def test_layers_are_solved_as_they_run_in_a_float_and_a_cast_pass_of_each_batch():
    class Backwards(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](self[2](x)) + x)

    model, calls = qat.prepare(Backwards(*(nn.Linear(32, 32) for _ in range(3))), "mxfp4"), []
    model[2].register_forward_hook(lambda layer, *_: calls.append(layer.enabled))
    threads = threading.active_count()
    assert gptq(model, torch.randn(2, 64, 32).unbind()).solved == ["2", "1", "0"]
    assert calls == [False, False, True, True]
    assert model.training
    assert threading.active_count() == threads


def test_the_float_weight_makes_up_for_the_cast_of_its_inputs():
    layer = nn.Linear(64, 16)
    before, after = errors(layer, Spec("mxfp4", "mxfp8"), *correlated(2048, 64))
    assert after < 0.95 * before


def test_a_layer_makes_up_for_part_of_what_an_earlier_one_lost():
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False))
    nn.init.constant_(model[0].weight, 0).data.fill_diagonal_(1.25)  # which e2m1 rounds to 1
    expected = model[1].weight.detach() * (1 + 0.3 * 0.25)
    qat.prepare(model, Spec(weight=Cast("int8", "row")), {"0": Spec(weight=Cast("e2m1"))})
    with pytest.warns(UserWarning, match="0, as its cast has no scale"):
        gptq(model, [torch.randn(8192, 32)], damping=0)
    assert_close(model[1].weight, expected, atol=2e-3, rtol=0)


def test_no_drift_is_measured_between_other_tokens():
    class Sampling(nn.Sequential):
        def forward(self, x):
            return self[0](x[torch.randperm(len(x))])

    model = Sampling(nn.Linear(32, 32))
    expected = model[0].weight.detach().clone()
    gptq(qat.prepare(model, Spec(weight=Cast("int8", "row"))), [torch.randn(512, 32)])
    assert_close(model[0].weight, expected, atol=2e-3, rtol=0)


def test_a_causal_models_first_tokens_are_a_sixteenth_as_many_again():
    ids, mask = torch.arange(3 * 66).view(3, 66), torch.arange(66) >= torch.tensor([[0], [4], [66]])
    batches = [{"input_ids": ids, "attention_mask": mask}, ids[:1, 2:]]
    causal, masked = (
        inputs.openings(model, Batches(model, batches, None))
        for model in (llama(), family("bert")[0])
    )
    assert (causal.batch["input_ids"].tolist(), causal.repeats) == ([[0], [70], [2]], 4)
    assert masked is None


@pytest.mark.parametrize("name", ["llama", "mixtral", "mamba2"])
def test_first_tokens_run_once_and_count_as_if_they_were_repeated(name):
    model, shapes = qat.prepare(family(name)[0], "mxfp4"), set()
    expected, ids = copy.deepcopy(model), torch.randint(VOCABULARY, (8, 32))
    gptq(expected, [ids, ids[:, :1].repeat(2, 1)], expected)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.add(x[0].shape))
    gptq(model, [ids])
    assert shapes == {(8, 32), (8, 1)}
    assert_close(model.state_dict(), expected.state_dict())


def test_a_model_that_takes_no_text_without_an_image():
    config = transformers.BlipConfig(
        text_config=SIZES | {"vocab_size": VOCABULARY, "bos_token_id": 1},
        vision_config=SIZES | {"image_size": 16, "patch_size": 4},
    )
    model = qat.prepare(
        transformers.BlipForConditionalGeneration(config), rules={"*.query": "mxfp4"}
    )
    batch = {"input_ids": torch.randint(VOCABULARY, (2, 32))}
    assert len(gptq(model, [batch | {"pixel_values": torch.randn(2, 3, 16, 16)}]).solved) == 4


def test_huge_tokens_count_no_more_for_being_larger():
    first = qat.prepare(nn.Linear(64, 16), "mxfp4")
    second, (x, _) = copy.deepcopy(first), correlated(512, 64)
    huge = torch.randn(4, 64)
    gptq(first, [x, huge * 2**6])
    gptq(second, [x, huge * 2**16])
    assert torch.equal(first.weight, second.weight)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_padding_does_not_count(name):
    first = qat.prepare(family(name)[0], "mxfp4")
    second, ids = copy.deepcopy(first), torch.randint(VOCABULARY, (2, 4, 32))
    masks = torch.arange(32) < torch.randint(8, 32, (2, 4, 1))
    for model, filler in ((first, 0), (second, 1)):
        pairs = zip(ids.where(masks, filler), masks, strict=True)
        gptq(model, [{"input_ids": x, "attention_mask": mask} for x, mask in pairs])
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_experts_that_only_some_batches_reach():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
            self.last = nn.Linear(32, 32)

        def forward(self, x, expert):
            return self.last(self.experts[expert](x))

    model = qat.prepare(Routed(), "mxfp4")
    with pytest.warns(UserWarning, match="GPTQ left"):
        report = gptq(model, [(torch.randn(64, 32), expert) for expert in (2, 0)])
    assert report == (["experts.0", "experts.2", "last"], {"experts.1": "no batch reached it"})


def test_a_tower_that_is_defined_last_keeps_no_batch_from_the_layers_after_it(monkeypatch):
    class Sighted(nn.Sequential):
        def forward(self, x, has_image):
            return self[0](self[1](x) if has_image else x)

    model = qat.prepare(Sighted(nn.Linear(32, 32), nn.Linear(32, 32)), "mxfp4")
    seen, solve = [], solver.Solver.solve
    monkeypatch.setattr(solver.Solver, "solve", lambda *x: seen.append(len(x[2])) or solve(*x))
    report = gptq(model, [(torch.randn(64, 32), has_image) for has_image in (True, False, True)])
    assert (report.solved, seen) == (["1", "0"], [2, 3])


def test_what_is_left_is_reported_and_unchanged():
    rules = {"lm_head": "mxfp4", "model.embed_tokens": "mxfp4"}
    model = qat.prepare(llama(tie_word_embeddings=True), "mxfp4", rules)
    table = model.lm_head.weight.clone()
    with pytest.warns(UserWarning, match="GPTQ left 2"):
        report = gptq(model, [torch.randint(VOCABULARY, (2, 16))])
    assert "tied" in report.left["lm_head"]
    assert "not a linear layer" in report.left["model.embed_tokens"]
    assert torch.equal(model.lm_head.weight, table)


def test_a_rotation_that_pads_is_left():
    model = qat.prepare(mlp(), "mxfp4_rotated")
    with pytest.warns(UserWarning, match="2, as its rotation pads"):
        assert gptq(model, [torch.randn(64, 32)]).solved == ["0"]


def test_the_callers_autocast_holds_in_each_pass():
    model, dtypes = qat.prepare(mlp(), "mxfp4"), set()
    model[1].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        gptq(model, [torch.randn(64, 32)])
    assert dtypes == {torch.bfloat16}


def test_bad_input_is_named_and_leaves_no_thread():
    model, x, threads = qat.prepare(mlp(), "mxfp4"), torch.randn(8, 32), threading.active_count()
    for arguments, error, message in (
        ((mlp(), [x]), ValueError, "call qat.prepare"),
        ((model, x), TypeError, "iterable of batches"),
        ((model, []), ValueError, "empty"),
        ((model, [x, x * torch.nan]), ValueError, "cannot solve 0: its inputs hold NaN"),
        ((model, [x], lambda _: None), ValueError, "no batch reached it"),
        ((model, [x, x], lambda x: model[1](model[0](x)).view(7)), RuntimeError, "invalid"),
    ):
        with pytest.raises(error, match=message):
            gptq(*arguments)
    assert threading.active_count() == threads


def test_a_float_head_gets_one_position_and_a_cast_one_all():
    ids = torch.randint(VOCABULARY, (2, 12))
    for rules, expected in (({}, 1), ({"lm_head": "nvfp4"}, 12)):
        model, lengths = qat.prepare(llama(), "nvfp4", rules), set()
        model.lm_head.register_forward_pre_hook(lambda _, x, to=lengths: to.add(x[0].shape[1]))
        gptq(model, [ids])
        assert max(lengths) == expected


def test_siblings_share_their_drift_and_no_input_outlasts_its_layer(monkeypatch):
    model, measured, seen, alive = qat.prepare(llama(), "mxfp4"), [], [], []
    have_same_tokens, solve = inputs._have_same_tokens, solver.Solver.solve

    def measuring(*arguments):
        measured.append(None)
        return have_same_tokens(*arguments)

    def solving(self, layer, calls):
        seen.extend(weakref.ref(call.wanted) for call in calls)
        return solve(self, layer, calls)

    def count(*_):
        alive.append(len({id(x()) for x in seen if x() is not None}))

    monkeypatch.setattr(inputs, "_have_same_tokens", measuring)
    monkeypatch.setattr(solver.Solver, "solve", solving)
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(count)
    gptq(model, [torch.randint(VOCABULARY, (2, 12))], model)
    assert len(measured) == 2 * 4
    assert max(alive) == 1
