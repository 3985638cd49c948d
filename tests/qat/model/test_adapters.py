"""LoRA trains merged whether it is added before or after `prepare`, on experts too."""

import copy

import peft
import pytest
import torch

import qat
from support import run_python
from support.models import family


def config(name):
    experts = ["gate_up_proj", "down_proj"] if name in ("mixtral", "gpt_oss") else None
    targets = ["q_proj", "v_proj"] if experts else "all-linear"
    return peft.LoraConfig(
        r=2, target_modules=targets, target_parameters=experts, init_lora_weights=False
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("prepare_first", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_the_merged_model_is_the_one_that_was_trained(name, prepare_first, autocast):
    model, batch = family(name)
    casts = "mxfp4", {"*.self_attn": "mxfp4"} if name == "gpt_oss" else None
    plain = qat.prepare(copy.deepcopy(model.eval()), *casts)
    if prepare_first:
        model = peft.get_peft_model(qat.prepare(model, *casts), config(name)).eval()
    else:
        model = qat.prepare(peft.get_peft_model(model, config(name)), *casts).eval()
    assert qat.verify(model, **batch).ok
    assert "not converted" not in qat.summary(model)
    codes = [weight.pack().codes for weight in qat.quantized_weights(model)]
    with torch.autocast("cpu", enabled=autocast):
        output, without = model(**batch), plain(**batch).logits
        with model.disable_adapter():
            assert torch.equal(model(**batch).logits, without)
        assert torch.equal(copy.deepcopy(model).unload()(**batch).logits, without)
    output.loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)

    merged = model.merge_and_unload()
    with torch.autocast("cpu", enabled=autocast):
        assert torch.equal(merged(**batch).logits, output.logits)
    assert not torch.equal(output.logits, without)
    shipped = (weight.pack().codes for weight in qat.quantized_weights(merged))
    assert all(torch.equal(a, b) for a, b in zip(codes, shipped, strict=True))


def test_experts_in_float_take_their_adapters_as_peft_applies_them():
    model, batch = family("mixtral")
    model = peft.get_peft_model(model, config("mixtral")).eval()
    assert any("experts" in name and "lora_A" in name for name, _ in model.named_parameters())
    expected = model(**batch).logits
    with qat.disabled(qat.prepare(model, "mxfp4")):
        assert torch.equal(model(**batch).logits, expected)
    assert torch.equal(qat.restore(model)(**batch).logits, expected)


@pytest.mark.parametrize(
    ("name", "count", "safe_merge"), [("gpt2", 1, True), ("mixtral", 1, True), ("llama", 2, False)]
)
def test_a_merge_in_16_bits_rounds_as_training_did(name, count, safe_merge):
    model, batch = family(name)
    model = peft.get_peft_model(qat.prepare(model.bfloat16(), "mxfp8"), config(name))
    if count == 2:
        model.add_adapter("second", config(name))
        model.base_model.set_adapter(["default", "second"])
    expected = model.eval()(**batch).logits
    assert torch.equal(model.merge_and_unload(safe_merge=safe_merge)(**batch).logits, expected)


def test_peft_may_be_imported_after_prepare():
    code = """
import sys, torch, qat
model = qat.prepare(torch.nn.Sequential(torch.nn.Linear(32, 32)), "mxfp4")
assert "peft" not in sys.modules and "transformers" not in sys.modules
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
x = torch.randn(4, 32)
assert torch.equal(model(x), model.merge_and_unload()(x))
"""
    run_python("-c", code)


def test_an_adapter_that_is_added_to_a_float_layer_is_expected_in_float():
    model, batch = family("gpt_oss")
    model = peft.get_peft_model(qat.prepare(model, "mxfp4"), config("gpt_oss"))
    assert qat.verify(model, **batch).ok
