"""No converted layer trains on its float weight unnoticed."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import qat
from qat._utils import compat
from qat.layers.parent_pass import ParentPass
from support.models import family, llama, tokens


class Block(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(32, 32), nn.Linear(32, 32), use

    def forward(self, x):
        return self.use(self.second, self.first(x))


BYPASSES = {
    "linear": lambda layer, x: functional.linear(x, weight=layer.weight),
    "view": lambda layer, x: x @ layer.weight.T[:, :8],
    "copy": lambda layer, x: torch.einsum("bi,oi->bo", x.double(), layer.weight.double()[4:]),
    "joined": lambda layer, x: x.mm(torch.cat([layer.weight, layer.weight]).t()),
    "as well": lambda layer, x: layer(x) @ layer.weight,
    "checkpointed": lambda layer, x: checkpoint(torch.mm, x, layer.weight, use_reentrant=True),
}
HARMLESS = {
    "unused": lambda layer, x: x.to(layer.weight.dtype).type_as(layer.weight) @ x.T,
    "penalty": lambda layer, x: layer(x) + (layer.weight @ layer.weight.T).sum(),
    "in float on purpose": lambda layer, x: qat.disabled(layer)(layer)(x),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("use", BYPASSES)
def test_each_training_pass_raises_and_names_the_layer(use, frozen):
    model = qat.prepare(nn.Sequential(Block(BYPASSES[use])), "mxfp4")
    model[0].second.requires_grad_(not frozen)
    for start, name in ((model, r"0\.second"), (model, r"0\.second"), (model[0], "second")):
        with pytest.raises(RuntimeError, match=rf"^{name} is converted.*without its cast"):
            start(torch.randn(4, 32))
    qat.prepare(model, "mxfp4", {"*second": None})(torch.randn(4, 32))


@pytest.mark.parametrize("use", HARMLESS)
def test_other_uses_pass_and_only_the_first_pass_is_watched(use):
    model = qat.prepare(Block(HARMLESS[use]), "mxfp4")
    assert compat.pre_hooks(model)
    model(torch.randn(4, 32))
    assert [hook.__module__ for hook in compat.hooks_of(model)] == [ParentPass.__module__]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_passes_in_float_or_in_eval_mode_do_not_use_up_the_watch():
    model, x = qat.prepare(Block(BYPASSES["linear"]), "mxfp4"), torch.randn(4, 32)
    model.eval()(x)
    with qat.disabled(model):
        model.train()(x)
    with pytest.raises(RuntimeError, match="second is converted"):
        model(x)


@pytest.mark.parametrize("cast", ["lm_head", "*.embed_tokens"])
def test_a_weight_that_is_tied_to_a_float_layers_is_no_bypass(cast):
    model = qat.prepare(llama(tie_word_embeddings=True), "mxfp4", {cast: "mxfp8"})
    assert model.train()(**tokens()).loss.isfinite()


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5", "mamba"])
def test_state_space_layers_that_their_block_reads_stay_in_float(name):
    model, batch = family(name)
    qat.prepare(model, "mxfp4").train()(**batch).loss.backward()
    (row,) = [row for row in qat.summary(model).rows if row.name.endswith("conv1d")]
    assert "depthwise convolution" in row.reason
    assert qat.verify(model, **batch).idle_layers == ()
    with pytest.raises(RuntimeError, match="conv1d is converted"):
        qat.prepare(model, "mxfp4", {"*.conv1d": "mxfp8"}).train()(**batch)


def test_a_hook_may_measure_the_float_product():
    model, errors = qat.prepare(nn.Sequential(nn.Linear(32, 8, bias=False)), "mxfp4"), []
    model[0].register_forward_hook(
        torch.no_grad()(lambda layer, x, y: errors.append((y - x[0] @ layer.weight.T).norm()))
    )
    model(torch.randn(4, 32))
    assert errors[0] > 0


def test_an_interrupted_pass_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = qat.prepare(Block(interrupt), "mxfp4"), torch.randn(4, 32)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert (x @ model.first.weight.T).shape == x.shape
    model.use = BYPASSES["linear"]
    with pytest.raises(RuntimeError, match="second is converted"):
        model(x)
    assert compat.innermost_function_mode() is None
