"""Whole models under the default rules: what is cast, what stays in float, and what is fused."""

import copy

import lightning
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qat
from qat import Spec
from qat.model import fused_groups
from support.architectures import batch, build
from support.models import SIZES, Defined, results


def reasons(model):
    return {row.name: row.reason for row in qat.summary(model).rows if row.has_matrix}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe", "llama4", "llava", "qwen3_vl"])
def test_only_the_language_model_of_a_multimodal_one_is_cast(name):
    model = qat.prepare(build(name), "mxfp4")
    outside = {n: why for n, why in reasons(model).items() if "language_model" not in n}
    assert outside.pop("lm_head", "output head").startswith("output head")
    assert all(why.startswith(("tower", "embedding")) for why in outside.values())
    assert len(outside) > 4
    assert qat.verify(model, **batch(name)).ok
    tower = next(n for n in outside if n.endswith(("fc1", "linear_fc1")))
    assert tower in qat.quantized_layers(qat.prepare(model, "mxfp4", {tower: "mxfp8"}))


def test_an_encoder_of_images_or_speech_is_cast_when_it_is_the_model():
    text, vision = SIZES | {"vocab_size": 64}, SIZES | {"image_size": 16, "patch_size": 8}
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision))
    for model in (clip, build("whisper"), build("gemma3").model.vision_tower):
        assert all(
            why is None
            or why.startswith(("embedding", "output head", "unsupported"))
            or "conv" in name
            for name, why in reasons(qat.prepare(model, "mxfp4")).items()
        )


@pytest.mark.parametrize(("name", "count"), [("gpt_oss", 2), ("llama4_text", 16)])
def test_experts_are_cast_and_their_routers_are_not(name, count):
    found = reasons(qat.prepare(build(name), "mxfp4"))
    assert all(why.startswith("expert router") for n, why in found.items() if n.endswith("router"))
    assert all(why is None for n, why in found.items() if n.endswith("experts"))
    assert sum(why is None for why in found.values()) == count


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("gpt_oss", "model.layers.0.self_attn.o_proj"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj"),
        ("whisper", "model.encoder.conv2"),
        ("bert", "bert.pooler.dense"),
    ],
)
def test_what_vllm_builds_in_float_stays_so_except_in_an_earlier_checkpoint(name, layer):
    model = build(name)
    callback = qat.lightning.QATCallback("fp8", target="")
    callback.convert(holder := Holder(model))
    assert "runtimes do not quantize" in reasons(model)[layer]

    state = callback.state_dict()
    del state["defaults"]
    (earlier := qat.lightning.QATCallback.from_state(state)).convert(holder)
    assert reasons(model)[layer] is None
    assert earlier.state_dict()["defaults"] == 1


class Holder(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "fp8", "fp8_pretrain"])
def test_each_of_llama_4s_experts_is_a_quantized_linear_on_its_own_tokens(spec):
    def definition(block, x):
        scores, y = block.router(x)[0], block.shared_expert(x)
        for expert in range(4):
            up, down = (qat.layers.QuantLinear(1, 1, False, spec=spec) for _ in range(2))
            (token,) = torch.where(scores[:, expert] > 0)
            routed = x[token] * scores[token, expert, None]
            gate, value = up.linear(routed, block.experts.gate_up_proj[expert].T).chunk(2, 1)
            hidden = value * block.experts.act_fn(gate)
            y = y.index_add(0, token, down.linear(hidden, block.experts.down_proj[expert].T))
        return y

    block, x = (
        build("llama4_text").float().train().model.layers[0].feed_forward,
        torch.randn(40, 256),
    )
    expected = results(Defined(copy.deepcopy(block), definition), x)
    actual = results(qat.prepare(block, None, {"experts": spec}), x)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert [w.matrix.shape for w in qat.quantized_weights(block)] == [(256, 256)] * 4 + [
        (256, 128)
    ] * 4


def jetmoe():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "kv_channels": 8, "num_hidden_layers": 1}
    return hf.JetMoeForCausalLM(hf.JetMoeConfig(vocab_size=256, num_key_value_heads=2, **sizes))


@pytest.mark.parametrize(
    ("make", "block"), [(jetmoe, "mlp"), (lambda: build("llama4_text").float(), "feed_forward")]
)
def test_other_layouts_of_experts_keep_their_result_and_hide_padding(make, block):
    model, ids = make().eval(), torch.randint(3, 250, (2, 12))
    expected = model(ids).logits
    assert_close(qat.prepare(model, Spec(compute_dtype="fp32"))(ids).logits, expected)
    assert not any("qat.register" in (why or "") for why in reasons(model).values())
    assert qat.verify(qat.prepare(model, "fp8"), ids).ok

    mask = (torch.arange(12) < 3).expand(2, -1).long()
    padded = qat.calibrate(copy.deepcopy(model), [{"input_ids": ids, "attention_mask": mask}])
    qat.calibrate(model, [ids[:, :3]])
    assert_close(*(x.model.layers[0].get_submodule(block).state_dict() for x in (padded, model)))


def test_a_gated_delta_net_fuses_two_pairs():
    net = build("qwen3_5_text").model.layers[0].linear_attn
    assert fused_groups(net) == [[net.in_proj_qkv, net.in_proj_z], [net.in_proj_b, net.in_proj_a]]


def test_a_sibling_within_another_child_shares_the_scale():
    if not hasattr(hf, "KimiLinearConfig"):
        pytest.skip("this version of transformers has no Kimi Linear")
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    net = qat.prepare(KimiLinearDeltaAttention(hf.KimiLinearConfig(**SIZES), 0), "nvfp4")
    x, nested = torch.randn(2, 32), net.forget_gate.f_a_proj
    with torch.no_grad(), qat.cached_weights(net):
        net.q_proj(x)
        nested.weight[0, 0] = 50
        weight = qat.fake_quant(net.q_proj.weight, "nvfp4", amax=torch.tensor(50.0))
        assert_close(net.q_proj(x), qat.fake_quant(x, "nvfp4") @ weight.T)
