"""Activation checkpointing keeps less for the backward pass, and changes no result."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat_recipes.run.recomputation import checkpointing
from support import architectures

RANDOM = qat.Spec.preset("nvfp4").replace(
    grad_output=qat.Cast.preset("mxfp8", rounding="stochastic")
)


def step(model, run, context):
    """The gradients and the state after one pass, and the bytes of activations that it kept."""
    kept, weights = {}, {x.untyped_storage().data_ptr() for x in model.parameters()}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    torch.manual_seed(0)
    with context(model.train()):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = run(model).square().mean()
        loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters()}
    return (gradients, model.state_dict()), sum(
        x.nbytes() for at, x in kept.items() if at not in weights
    )


def assert_same_in_less(build, run, share=0.5):
    plain, more = step(build(), run, nullcontext)
    again, less = step(model := build(), run, checkpointing)
    assert_close(again, plain, rtol=0, atol=0)
    assert less < share * more
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_family(name):
    batch = architectures.batch(name)
    assert_same_in_less(
        lambda: qat.prepare(architectures.build(name), RANDOM), lambda x: x(**batch).logits
    )


def test_a_batch_norm_counts_each_batch_once():
    import timm

    def build():
        torch.manual_seed(0)
        return qat.prepare(
            timm.create_model("resnet34", num_classes=4, channels=(32, 32, 32, 32)), "fp8"
        )

    images = torch.randn(4, 3, 64, 64)
    assert_same_in_less(build, lambda model: model(images), 0.75)  # its stem is in no block


def test_a_model_with_no_blocks():
    with pytest.raises(ValueError, match="Linear has none"), checkpointing(nn.Linear(2, 2)):
        pass
