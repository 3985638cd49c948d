"""`search` on a user's own model and batches."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import qat
from qat.distillation import Distiller
from qat.exporting import check_exportable, spec_for_runtime
from qat.mixed_precision import assignment, search, sensitivity, uniform_rules
from support import architectures
from support.models import llama, mlp, tokens


def divergence(model, rules, batch, loss=None):
    cast = qat.calibrate(qat.prepare(copy.deepcopy(model).eval(), rules=rules), [batch])
    with torch.no_grad():
        return float(Distiller(model, loss)(cast, batch))


def test_the_choice_is_near_the_best_that_fits():
    draws = random.Random(0)
    groups = []
    for number in range(7):
        size, harm = draws.choice([1, 2, 3]), draws.lognormvariate(0, 2)
        options = [
            assignment.Option(str(bits), bits * size, harm * 4.0 ** (4 - bits))
            for bits in (4, 8, 16)
        ]
        groups.append(assignment.Group((str(number),), size, options))
    for budget in (4, 5.5, 7, 16):
        choice = assignment.best_choice(groups, budget)
        fitting = [
            c
            for c in itertools.product(*(g.options for g in groups))
            if assignment.average_bits(groups, c) <= budget
        ]
        assert assignment.average_bits(groups, choice) <= budget
        assert sum(o.loss for o in choice) <= 1.3 * min(sum(o.loss for o in c) for c in fitting)


def test_the_bits_go_to_the_layer_that_needs_them():
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(256, 32)
    model[1].weight.data[5] *= 100
    model[2].weight.data[:, 5] /= 100
    found = search(model, [x], bits=5.25, formats=["mxfp4", "mxfp8"], loss="mse")
    assert found.rules == {"0": "mxfp4", "1": "mxfp4", "2": "mxfp8", "3": "mxfp4"}
    assert found.bits == 5.25
    assert found.loss == pytest.approx(divergence(model, found.rules, x, "mse"))
    assert found.loss < found.singles["mxfp4"].loss / 2
    assert sorted(found.at_random(0).values()) == sorted(found.rules.values())


def test_a_single_format_is_returned_where_the_estimate_misleads():
    model, x = mlp(64), torch.randn(256, 64)
    targets = model(x).detach()  # so every gradient, and every estimate, is zero

    def task_loss(output, _):
        return functional.mse_loss(output, targets), len(output)

    found = search(model, [x], bits=4.5, task_loss=task_loss)
    assert found.rules == {"0": "nvfp4", "2": "nvfp4"}
    assert (found.bits, found.loss) == (4.5, found.singles["nvfp4"].loss)


@pytest.mark.parametrize(("gains", "is_mixed"), [([1, 1, 0.1], True), ([2, -1.5, 0.1], False)])
def test_a_mixture_must_win_by_more_than_the_noise(gains, is_mixed):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    batches = list(enumerate(torch.randn(3, 8, 32)))

    def task_loss(output, batch):
        if torch.is_grad_enabled():
            return output.square().mean(), 8
        return torch.tensor(-1.0 * gains[batch[0]] * (model[0].spec != model[1].spec)), 8

    options = {"bits": 6.25, "formats": ["mxfp4", "mxfp8"], "task_loss": task_loss}
    found = search(model, batches, lambda batch: model(batch[1]), **options)
    assert found.bits == (6.25 if is_mixed else 4.25)


def test_the_result_holds_what_calibration_stores():
    model, batches = mlp(), list(torch.randn(2, 8, 32))
    found = search(model, batches, bits=4.5, formats=["nvfp4"], loss="mse")
    expected = qat.calibrate(qat.prepare(copy.deepcopy(model), rules=found.rules), batches)
    qat.prepare(model, rules=found.rules).load_state_dict(found.amax, strict=False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "bits"), [("nvfp4", 4.5), ("fp8", 8), ("mxfp8", 8.25)])
def test_a_format_fits_the_budget_that_it_is_known_by(name, bits):
    found = search(nn.Linear(64, 8), [torch.randn(4, 64)], bits=bits, formats=[name], loss="kl")
    assert (found.rules, found.bits) == ({"": name}, bits)


def test_budgets_share_their_passes():
    model, calls = llama(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    options = {"task_loss": lambda output, _: (output.loss, 22), "formats": ["mxfp4", "mxfp8"]}
    results = search(model, [tokens()], bits=[4.25, 6, 6], **options)
    assert [list(x.singles) for x in results] == [["mxfp4"]] * 3
    assert [x.loss for x in results] == sorted((x.loss for x in results), reverse=True)
    assert len(calls) == 2 + 2  # an estimate for each format, and two assignments


@pytest.mark.parametrize(
    "name", ["gpt2", "qwen3_moe", "llama4_text", "qwen3_next", "llava", "bert", "t5"]
)
def test_the_rules_prepare_and_export_and_measure_as_reported(name):
    model, batch = architectures.build(name), architectures.batch(name)
    found = search(model, [batch], bits=6, formats=["nvfp4", "mxfp8"])
    assert 4.5 <= found.bits <= 6
    assert found.loss <= found.singles["nvfp4"].loss
    assert found.loss == pytest.approx(divergence(model, found.rules, batch), rel=1e-3)
    qat.prepare(model, rules=found.rules)
    assert qat.quantized_layers(model)
    for siblings in qat.model.fused_groups(model):
        assert len({getattr(layer, "spec", None) for layer in siblings}) == 1
    if name == "qwen3_moe":
        assert found.rules["model.layers.0.mlp.experts"]
        check_exportable(model, runtime="vllm")


def test_given_rules_stand_and_do_not_count():
    rules = {"*.mlp": "fp8", "*.o_proj": None}
    found = search(llama(), [tokens()], bits=4.25, rules=rules, runtime="vllm")
    served = spec_for_runtime("mxfp4", "vllm")
    assert list(found.rules.values()) == [qat.Spec.preset("fp8"), None, *[served] * 6]
    assert found.bits == 4.25


def test_a_layer_is_offered_what_it_can_be_exported_in():
    model, batches = llama(intermediate_size=48), [tokens()]
    assert uniform_rules(model, "mxfp4")["model.layers.0.mlp.down_proj"] is None
    found = search(model, batches, bits=4.4, formats=["mxfp4", "nvfp4"])
    assert (found.rules["model.layers.0.mlp.down_proj"], found.singles) == ("nvfp4", {})
    with pytest.raises(ValueError, match="unless export_format='packed'; mxfp6"):
        search(model, batches, bits=7, formats=["mxfp6"])
    assert search(model, batches, bits=7, formats=["mxfp6"], export_format="packed").singles


def test_the_output_projection_of_attention_counts():
    model = nn.TransformerEncoderLayer(32, 2, 64)
    options = {"formats": ["mxfp4"], "loss": "mse", "bits": 16}
    model.linear2.weight.data.zero_()  # so that only attention gains from float
    found = search(model, [torch.randn(8, 2, 32)], **options)
    assert found.rules == {"self_attn": None, "linear1": "mxfp4", "linear2": "mxfp4"}
    assert found.bits == (16 + 4.25) / 2


def state_of(model):
    tables = [
        {name: copy.copy(x) if isinstance(x, dict | set) else id(x) for name, x in vars(m).items()}
        for m in model.modules()
    ]
    for table in tables:  # `==` on tensors is no test of identity
        for name in ("_parameters", "_buffers"):
            table[name] = {key: id(x) for key, x in table[name].items()}
    return (
        [type(module) for module in model.modules()],
        tables,
        {name: x.tolist() for name, x in model.state_dict().items()},
        [(x.requires_grad, x.grad) for x in model.parameters()],
        copy.deepcopy(vars(model.config)),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("fails_at", [None, 1, 2, 4])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_model_is_left_as_it_was(is_prepared, fails_at):
    model, batch, calls = llama(), tokens(), itertools.count(1)
    if is_prepared:
        qat.calibrate(qat.prepare(model, "nvfp4", attention="fp8", kv_cache="fp8"), [tokens()])
    else:
        model.config.qat = qat.model.saved.Record({}, {}, frozenset()).to_dict()
    output = model.eval()(**batch).logits
    model.train().model.norm.eval().requires_grad_(False)
    before = state_of(model)

    def fail(*_):
        if next(calls) == fails_at:
            raise KeyboardInterrupt

    with model.model.layers[1].mlp.down_proj.register_forward_pre_hook(fail):
        if fails_at is None:
            sensitivity(model, [batch], spec="fp8")
            search(model, [batch], bits=5)
        else:
            with pytest.raises(KeyboardInterrupt):
                search(model, [batch], bits=5, formats=["nvfp4"])
    assert state_of(model) == before
    assert torch.equal(model.eval()(**batch).logits, output)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 4}, ValueError, "at least 4.25 "),
        ({"bits": float("nan")}, ValueError, "bits must be a finite number"),
        ({"bits": "5"}, ValueError, "bits must be a finite number"),
        ({"bits": []}, ValueError, "may be empty"),
        ({"formats": "mxfp4"}, TypeError, "a list of presets"),
        ({"formats": ["mxfp5"]}, ValueError, "mxfp5"),
        ({"formats": [None]}, ValueError, "must cast the weight"),
        ({"runtime": "tgi"}, ValueError, "runtime"),
    ],
)
def test_bad_arguments_are_found_before_any_pass(options, error, message):
    with pytest.raises(error, match=message):
        search(nn.Linear(32, 8), [None], pytest.fail, **{"bits": 5, "loss": "kl"} | options)
