"""Tensor parallelism: its checks, which need no ranks, and `split_ranks` on gloo over loopback."""

import pytest
import split_ranks
import torch
from split_ranks import with_lora

import qat
from qat import Cast, Spec
from qat.distributed import check_tensor_parallel
from support import architectures
from support.gloo import assert_passes
from support.models import llama


@pytest.mark.parametrize("check", split_ranks.CHECKS)
def test_on_ranks(check, tmp_path_factory):
    assert_passes(split_ranks, check, tmp_path_factory)


def on_meta(spec=None, **changes):
    sizes = {"hidden_size": 768, "intermediate_size": 1536, "num_attention_heads": 12}
    with torch.device("meta"):
        model = llama(**sizes | {"num_key_value_heads": 12} | changes)
    return model if spec is None else qat.prepare(model, spec)


def test_the_check_names_what_is_split():
    dims = check_tensor_parallel(with_lora(on_meta("nvfp4", attention_bias=True)), 4)
    prefix = "base_model.model.model.layers.1.self_attn."
    found = {name.removeprefix(prefix): dim for name, dim in dims.items() if prefix in name}
    columns = "base_layer.weight", "base_layer.bias", "lora_B.default.weight"
    assert found == {
        **{f"{x}_proj.{name}": 0 for x in "qkv" for name in columns},
        "o_proj.base_layer.weight": 1,
        "o_proj.lora_A.default.weight": 1,
    }
    assert check_tensor_parallel(on_meta(), 1) == {}


@pytest.mark.parametrize(
    ("spec", "changes", "size", "message"),
    [
        (
            None,
            {"num_key_value_heads": 4},
            3,
            r"0\.self_attn over 3 .* heads, 4 of .* 2 or 4 ",
        ),
        (None, {"num_key_value_heads": 1}, 2, "only a size of 1 would work"),
        (None, {"intermediate_size": 1000}, 3, "gate_proj .* 1000 outputs do not divide"),
        ("mxfp4", {"intermediate_size": 192}, 4, "down_proj .* 48 cut a block of 32; .* 3 or 6 "),
        ("fp8_block", {}, 4, "q_proj .* 192 rows cut a tile of 128; a size of 3 or 6 would"),
        (Cast.preset("fp8_row", hadamard=256), {}, 2, "o_proj .* 384 cut a rotation of 256; .* 3 "),
        # Only the backward pass has blocks along the outputs.
        ("mxfp8_pretrain", {"intermediate_size": 192}, 4, "gate_proj .* for grad_output=mxfp8"),
        (Spec(weight=Cast("e2m1", "row", "e8m0", "mse")), {}, 2, "errors of a whole row"),
    ],
)
def test_a_split_that_changes_a_cast_is_refused(spec, changes, size, message):
    with pytest.raises(ValueError, match=message):
        check_tensor_parallel(on_meta(spec, **changes), size)


def test_tiles_over_heads_are_refused():
    with pytest.raises(ValueError, match="a tile may lie across two heads"):
        check_tensor_parallel(qat.prepare(on_meta(), attention="nvfp4_pretrain"), 2)


def test_a_model_with_no_plan_is_refused():
    with pytest.raises(ValueError, match="gpt2 has no tensor-parallel plan"):
        check_tensor_parallel(architectures.build("gpt2"), 2)


def test_layers_beside_a_parameter_that_the_plan_leaves_out_stay_whole():
    model = on_meta()
    model.model.layers[0].mlp.act_fn = torch.nn.PReLU()
    names = check_tensor_parallel(model, 2)
    assert [f"model.layers.{i}.mlp.up_proj.weight" in names for i in (0, 1)] == [False, True]
