"""`sensitivity`, against what casting each layer alone measures."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import qat
from qat.distillation import Distiller
from qat.mixed_precision import sensitivity
from support.models import llama, mlp


def measured(model, names, loss_of):
    with torch.no_grad():
        casts = {name: qat.prepare(copy.deepcopy(model), None, {name: "mxfp4"}) for name in names}
        return {name: float(loss_of(cast)) for name, cast in casts.items()}


def pointwise():
    return nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(inplace=True), nn.Conv2d(32, 8, 1))


@pytest.mark.parametrize("loss", ["kl", "binary_kl", "mse"])
@pytest.mark.parametrize(
    ("build", "shape"), [(mlp, (2048, 32)), (mlp, (64, 32, 32)), (pointwise, (32, 32, 8, 8))]
)
def test_the_estimate_of_a_divergence_is_near_what_is_measured(loss, build, shape):
    model, x = build(), torch.randn(shape) * 4
    distiller = Distiller(model, loss)
    estimates = sensitivity(model, x.split([8, len(x) - 8]), spec="mxfp4", loss=loss)
    exact = measured(model, ["0", "2"], lambda cast: distiller(cast, x))
    assert estimates == pytest.approx(exact, rel=0.15)
    assert list(estimates.values()) == sorted(estimates.values(), reverse=True)


def test_that_of_a_task_is_half_the_square_of_gradient_times_move():
    layer, x, labels = nn.Linear(32, 8), torch.randn(12, 32), torch.randint(8, (12,))
    estimates = sensitivity(
        layer,
        list(zip(x.split(5), labels.split(5), strict=True)),
        lambda batch: layer(batch[0]),
        spec="mxfp4",
        task_loss=lambda output, batch: (functional.cross_entropy(output, batch[1]), len(output)),
    )
    with torch.no_grad():
        grad = layer(x).softmax(1) - functional.one_hot(labels, 8)
        move = qat.prepare(copy.deepcopy(layer), "mxfp4")(x) - layer(x)
    assert estimates == {"": pytest.approx(float((grad * move).sum(1).square().mean() / 2), 1e-4)}


def test_padding_does_not_count():
    model, ids = llama(), torch.randint(64, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [5]])).long()
    batches = [{"input_ids": x, "attention_mask": mask} for x in (ids, ids * mask)]
    first, second = (sensitivity(model, [batch], spec="nvfp4") for batch in batches)
    assert len(first) == 14
    assert first == pytest.approx(second, rel=1e-4)


def test_a_prepared_model_is_tried_with_its_own_casts_in_one_pass():
    model, batches, calls = mlp(), list(torch.randn(3, 16, 32)), []
    expected = sensitivity(model, batches, spec="nvfp4", loss="mse")
    qat.calibrate(qat.prepare(model, "nvfp4"), batches)
    model.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        assert sensitivity(model, batches, loss="mse") == expected
    assert len(calls) == len(batches)


def test_attention_counts_with_its_output_projection():
    model, x = (
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(),
        torch.randn(512, 2, 32),
    )
    distiller = Distiller(model, "mse")
    exact = measured(model, ["self_attn", "linear1", "linear2"], lambda cast: distiller(cast, x))
    assert sensitivity(model, [x], spec="mxfp4", loss="mse") == pytest.approx(exact, rel=0.25)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": None}, ValueError, "loss must say what the outputs of Sequential are"),
        ({"loss": "l1"}, ValueError, "binary_kl"),
        ({"spec": None}, ValueError, "needs a spec"),
        ({"task_loss": print}, ValueError, "not both"),
        ({"loss": None, "task_loss": lambda y, _: y.mean()}, TypeError, "how many examples"),
        ({"loss": None, "task_loss": lambda y, _: (y.mean(), 0)}, ValueError, "no example"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": torch.ones(2, 32)}, TypeError, "iterable of batches"),
        ({"batches": [torch.full((2, 32), torch.nan)]}, ValueError, "is not finite"),
    ],
)
def test_bad_arguments(options, error, message):
    usual = {"batches": [torch.randn(2, 32)], "spec": "mxfp4", "loss": "kl"}
    with pytest.raises(error, match=message):
        sensitivity(mlp(), **usual | options)


def test_a_pass_with_no_gradient_is_an_error_and_not_zeros():
    model, batches = mlp(), [torch.randn(2, 32)]
    with pytest.raises(ValueError, match="0 runs with gradients off"):
        sensitivity(model, batches, torch.no_grad()(model.__call__), spec="mxfp4", loss="kl")
    with pytest.raises(ValueError, match="no gradient at any layer"):
        sensitivity(model, batches, lambda x: model(x).detach(), spec="mxfp4", loss="kl")


def test_adapters_are_refused():
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="merge them first"):
        sensitivity(model, [torch.randint(64, (2, 4))], spec="mxfp4")
