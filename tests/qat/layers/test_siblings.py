"""Projections that runtimes fuse share one weight scale, however they came by their specs."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import qat
from qat import Spec, fake_quant
from support.models import family, llama, tokens

WEIGHTS = Spec(weight="nvfp4")


def whole_model(model):
    qat.prepare(model, WEIGHTS)


def blocks_only(model):
    qat.prepare(model.model.layers, WEIGHTS)


def spec_assigned_later(model):
    for layer in qat.quantized_layers(qat.prepare(model, "mxfp4")).values():
        layer.spec = WEIGHTS


def one_sibling_again(model):
    qat.prepare(qat.restore(qat.prepare(model, WEIGHTS).model.layers[0].self_attn.k_proj), WEIGHTS)


@pytest.mark.parametrize("way", [whole_model, blocks_only, spec_assigned_later, one_sibling_again])
def test_they_are_cast_and_exported_as_one_matrix(way, tmp_path):
    from safetensors.torch import load_file

    model = llama()
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 7
    way(model)
    group = attention.q_proj, attention.k_proj, attention.v_proj
    fused = fake_quant(torch.cat([layer.weight for layer in group]), "nvfp4")
    assert torch.equal(torch.cat([layer(torch.eye(32)).T for layer in group]), fused)
    stored = load_file(qat.export(model, tmp_path / "out") / "model.safetensors")
    q, k, v = (
        stored[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"] for name in "qkv"
    )
    assert q == k == v


@pytest.mark.parametrize("preset", ["nvfp4", "fp8"])
def test_an_export_refuses_siblings_that_were_prepared_one_by_one(preset, tmp_path):
    model = llama()
    for name in "qkv":
        qat.prepare(
            model.get_submodule(f"model.layers.0.self_attn.{name}_proj"), Spec(weight=preset)
        )
    with pytest.raises(ValueError, match=r"q_proj, .*v_proj under one scale, and theirs differ"):
        qat.export(model, tmp_path / "out")


def test_nothing_that_a_pass_measured_outlives_it():
    model, batch = qat.prepare(llama().eval(), WEIGHTS), tokens()
    attention = model.model.layers[0].self_attn
    with (
        attention.v_proj.register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        model(**batch)
    attention.k_proj.weight.data *= 7  # which torch does not count as a write
    fused = torch.cat([attention.get_submodule(f"{name}_proj").weight for name in "vqk"])
    assert torch.equal(attention.v_proj(torch.eye(32)).T, fake_quant(fused, "nvfp4")[:16])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_changed_between_two_siblings_is_measured_again(mode):
    mlp = qat.prepare(llama(), "fp8").model.layers[0].mlp
    mlp.up_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(5))
    with mode():
        mlp(torch.ones(2, 32))
    assert (mlp.gate_proj.input_amax, mlp.up_proj.input_amax) == (1, 5)


def test_a_router_stays_in_float_when_only_the_blocks_are_prepared():
    blocks = qat.prepare(family("mixtral")[0].model.layers, "mxfp4")
    reasons = {row.name: row.reason for row in qat.summary(blocks).rows}
    assert reasons["0.mlp.gate"].startswith("expert router")


def test_restoring_leaves_no_trace():
    model = llama()
    before = {name: (set(vars(m)), len(m._forward_hooks)) for name, m in model.named_modules()}
    with qat.disabled(qat.prepare(qat.prepare(model, "fp8"), "nvfp4")):
        model(**tokens())
    qat.restore(model)
    assert {n: (set(vars(m)), len(m._forward_hooks)) for n, m in model.named_modules()} == before
    assert not any(module._forward_pre_hooks for module in model.modules())


def replica(module):
    """As `nn.DataParallel` makes one, but on the same device."""
    twin = copy.copy(module)
    twin._modules = {name: replica(child) for name, child in module.named_children()}
    return twin


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    linear = {"check_fn": lambda module: isinstance(module, torch.nn.Linear)}
    checkpoint_wrapper.apply_activation_checkpointing(model, **linear)
    return model


@pytest.mark.parametrize("change", [replica, checkpointed])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_wrapped_or_replicated_sibling_keeps_the_shared_scale(change, adapted):
    import peft

    model, batch = llama().eval(), tokens()
    if adapted:
        model = peft.get_peft_model(
            model, peft.LoraConfig(init_lora_weights=False)
        ).base_model.model
    expected = qat.prepare(model, "nvfp4")(**batch).logits
    assert torch.equal(change(model)(**batch).logits, expected)


def test_a_weight_that_a_hook_changes_is_measured_after_that():
    mlp, x = qat.prepare(llama(), Spec(weight="fp8")).model.layers[0].mlp, torch.eye(32)
    seen = []

    def grow(layer, _):
        layer.weight.data *= 9

    mlp.up_proj.register_forward_pre_hook(grow)
    mlp.up_proj.register_forward_hook(lambda _, __, y: seen.append(y.T))
    mlp(x)
    assert torch.equal(seen[0], fake_quant(mlp.up_proj.weight, "fp8"))


def test_a_sibling_that_outlives_its_model_keeps_its_scale():
    model, x = llama(), torch.eye(32)
    model.model.layers[0].mlp.gate_proj.weight.data *= 7
    spec_assigned_later(model)
    up, expected = model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.up_proj(x)
    del model
    assert torch.equal(up(x), expected)
    assert torch.equal(copy.deepcopy(up)(x), expected)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
def test_blocks_that_are_compiled_one_by_one_share_a_graph(spec):
    model, counter = qat.prepare(llama(num_hidden_layers=3), spec), CompileCounter()
    batch = tokens() | {"use_cache": False}
    model.eval()(**batch)
    for block in model.model.layers:
        block.compile(backend=counter, fullgraph=True)
    for _ in range(3):
        model.train()(**batch).loss.backward()
    assert counter.frame_count == 2  # the first pass, which is watched, and all the others
