"""Whole models of each family, and Hugging Face's experts, attention and LoRA."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qat
from qat import Spec, fake_quant
from support.models import Defined, family, llama, results, tokens

FAMILIES = ["gpt2", "llama", "falcon", "bert", "t5", "vit", "resnet", "mixtral", "gpt_oss", "dlrm"]
UNCAST = Spec(compute_dtype="fp32")


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "fp8_pretrain"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_with_verify_clean(name, spec):
    model, batch = family(name)
    qat.prepare(model, spec)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(12):
        loss = model(**batch)["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    report = qat.verify(model, **batch)
    assert report.ok, report
    assert not [
        row
        for row in qat.summary(model).rows
        if "qat.register" in (row.reason or "") and name != "vit"
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_unchanged_by_the_swap_alone(name):
    model, batch = family(name)
    converted = qat.prepare(copy.deepcopy(model.eval()), None, {"*": UNCAST})
    assert_close(results(converted, **batch), results(model, **batch), atol=1e-5, rtol=1e-4)


class Product(torch.autograd.Function):
    """x @ weight.T under a spec, written out from the manual."""

    @staticmethod
    def forward(ctx, x, weight, spec):
        ctx.operands, ctx.spec = (x, weight), spec
        return fake_quant(x, spec.input) @ fake_quant(weight, spec.weight).T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), spec = ctx.operands, ctx.spec
        if spec.grad_output is None:
            return grad @ fake_quant(weight, spec.weight), grad.T @ fake_quant(x, spec.input), None
        grad_x = fake_quant(grad, spec.grad_output) @ fake_quant(weight, spec.weight, 0)
        return grad_x, fake_quant(grad, spec.grad_output, 0).T @ fake_quant(x, spec.input, 0), None


@pytest.mark.parametrize("spec", [Spec.preset("mxfp4"), Spec.preset("fp8_pretrain")], ids=str)
def test_each_expert_is_a_quantized_linear_and_may_get_no_token(spec):
    def definition(experts, x, chosen, weights):
        y = torch.zeros_like(x)
        for expert in chosen.unique():
            token, slot = torch.where(chosen == expert)
            gate, up = Product.apply(x[token], experts.gate_up_proj[expert], spec).chunk(2, 1)
            down = Product.apply(experts.act_fn(gate) * up, experts.down_proj[expert], spec)
            y = y.index_add(0, token, down * weights[token, slot, None])
        return y

    experts = family("mixtral")[0].model.layers[0].mlp.experts
    inputs = (
        torch.randn(5, 32),
        torch.tensor([[1, 3], [3, 2], [1, 2], [2, 3], [3, 1]]),
        torch.rand(5, 2),
    )
    actual = results(qat.prepare(copy.deepcopy(experts), spec), *inputs)
    assert_close(actual, results(Defined(experts, definition), *inputs))
    assert (actual[-1][0] == 0).all()


def test_each_expert_keeps_its_own_amax_and_the_router_waits_for_a_rule():
    model, batch = family("mixtral")
    block = qat.prepare(model, "fp8").model.layers[0].mlp
    block.experts(
        torch.tensor([[2.0], [5.0]]).expand(2, 32), torch.tensor([[0, 1], [1, 3]]), torch.ones(2, 2)
    )
    assert block.experts.up_input_amax.tolist() == [2, 5, 0, 5]
    # A runtime has one static scale for all the experts, so evaluation takes the largest.
    x = torch.randn(1, 32)
    alone = block.experts.eval()(x, torch.tensor([[2]]), torch.ones(1, 1))
    for amax in block.experts.amax_buffers.values():
        amax.fill_(amax.max())
    assert torch.equal(alone, block.experts(x, torch.tensor([[2]]), torch.ones(1, 1)))
    assert "expert router" in qat.summary(model)
    qat.prepare(model, "fp8", {"*.gate": Spec(weight="mxfp4")})
    x = torch.randn(3, 32)
    assert_close(block.gate(x)[0], x @ fake_quant(block.gate.weight, "mxfp4").T)
    assert qat.verify(model, **batch).ok


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss", "bert", "t5", "vit"])
def test_attention_keeps_each_models_own_masks_caps_and_biases(name):
    model, batch = family(name)
    if name != "vit":
        batch["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    implementation, expected = model.config._attn_implementation, results(model.eval(), **batch)
    assert_close(
        results(qat.prepare(model, None, attention=UNCAST), **batch), expected, atol=1e-5, rtol=1e-4
    )
    rules = {"*.self_attn": "mxfp4"} if name == "gpt_oss" else None
    qat.prepare(model, "mxfp4", rules, attention="mxfp4")
    report = qat.verify(model, **batch)
    assert report.ok
    assert not [p for p in report.float_products if "att" in p.module.lower()]
    assert qat.restore(model).config._attn_implementation == implementation
    assert_close(results(model, **batch), expected, rtol=0, atol=0)


def test_attention_products_equal_their_definition():
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, eager_mask

    def definition(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (fake_quant(q, "mxfp8") @ fake_quant(k, "mxfp4").mT * scaling + mask).softmax(-1)
        return (fake_quant(weights, "mxfp8") @ fake_quant(v, "mxfp4")).transpose(1, 2), weights

    AttentionInterface.register("definition", definition)
    AttentionMaskInterface.register("definition", eager_mask)
    expected, batch = llama(), tokens(40)
    model = qat.prepare(copy.deepcopy(expected), None, attention=Spec("mxfp8", "mxfp4"))
    expected.set_attn_implementation("definition")
    assert_close(results(model, **batch), results(expected, **batch))


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["q_proj", "v_proj", "down_proj"]), ("gpt2", ["c_attn"])]
)
@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
def test_the_merged_lora_model_is_the_one_that_was_trained(name, targets, spec):
    import peft

    base, batch = family(name)
    config = peft.LoraConfig(
        r=4, target_modules=targets, lora_dropout=0.1, fan_in_fan_out=name == "gpt2"
    )
    model = qat.prepare(peft.get_peft_model(base, config), spec)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.03)
    before = model.eval()(**batch).loss
    for _ in range(10):
        optimizer.zero_grad()
        model.train()(**batch).loss.backward()
        optimizer.step()
    trained = model.eval()(**batch)
    assert trained.loss < before
    assert qat.verify(model, **batch).ok
    merged = model.merge_and_unload()
    assert torch.equal(merged(**batch).logits, trained.logits)
    assert torch.equal(qat.prepare(merged, spec)(**batch).logits, trained.logits)


def test_lora_that_cannot_be_merged_first_is_refused():
    import peft

    with pytest.raises(ValueError, match="plain LoRA"):
        qat.prepare(peft.get_peft_model(llama(), peft.LoraConfig(use_dora=True)), "mxfp4")
    convolution = peft.get_peft_model(
        nn.Sequential(nn.Conv2d(8, 8, 1)), peft.LoraConfig(target_modules=["0"])
    )
    with pytest.raises(ValueError, match="LoRA on a linear layer"):
        qat.prepare(convolution, "mxfp4")
    with pytest.raises(ValueError, match=r"q_proj, which is quantized.*plain LoRA"):
        peft.get_peft_model(qat.prepare(llama(), "mxfp4"), peft.LoraConfig(use_dora=True))


def test_attention_needs_a_model_that_has_the_interface():
    with pytest.raises(ValueError, match="AttentionInterface"):
        qat.prepare(nn.Linear(4, 4), "mxfp4", attention="mxfp8")


def test_unloaded_adapters_leave_the_shared_scale():
    import peft

    base, batch = llama().eval(), tokens()
    expected = qat.prepare(copy.deepcopy(base), "nvfp4")(**batch).logits
    adapted = qat.prepare(
        peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)), "nvfp4"
    )
    assert torch.equal(adapted.unload().eval()(**batch).logits, expected)


def test_a_partial_load_keeps_the_attention_products_amax():
    model = qat.calibrate(qat.prepare(llama(), None, attention="fp8"), [tokens()])
    model.load_state_dict({}, strict=False)
    assert model.model.layers[0].self_attn.qat_attention.scores_input_amax > 0


class Rectified(qat.layers.QuantLinear):
    def forward(self, x):
        return super().forward(x).relu()


class Shifted(qat.layers.QuantLinear):
    def forward(self, x):
        return self.linear(x + 1, self.weight, self.bias)


class Masked(qat.layers.QuantLinear):
    def forward(self, x):
        return self.linear(x, self.weight.tril(), self.bias)


def with_lora(layer):
    import peft

    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    return qat.prepare(peft.get_peft_model(nn.Sequential(layer), config), "mxfp4")


@pytest.mark.parametrize("kind", [Rectified, Shifted])
def test_lora_over_a_users_subclass_trains_the_merged_layer(kind):
    model, x = with_lora(kind(32, 8)), torch.randn(4, 32)
    y, *grads = results(model, x)
    assert len(grads) == 3
    assert all(grad.any() for grad in grads)
    assert torch.equal(model.merge_and_unload()(x), y)


def test_adapters_that_could_not_reach_the_weight_are_refused():
    with pytest.raises(ValueError, match=r"pass self\.weight itself"):
        with_lora(Masked(32, 8))(torch.ones(32))
    model = with_lora(nn.Linear(32, 8))
    qat.prepare(qat.restore(model.base_model.model[0].base_layer), "mxfp8")
    with pytest.raises(RuntimeError, match="prepare the whole PEFT model again"):
        model(torch.ones(32))


def test_a_lora_layer_that_is_prepared_again_by_itself_can_still_be_unloaded():
    import peft

    base, x = nn.Linear(32, 8), torch.randn(4, 32)
    expected, model = qat.prepare(copy.deepcopy(base), "mxfp8")(x), with_lora(base)
    qat.prepare(model.base_model.model[0], "mxfp8")
    assert torch.equal(model.unload()(x), expected)
    fresh = peft.get_peft_model(
        nn.Sequential(nn.Linear(8, 8)), peft.LoraConfig(target_modules=["0"])
    )
    with pytest.raises(ValueError, match="prepare a module that holds it"):
        qat.prepare(fresh.base_model.model[0], "mxfp8")


def test_lora_compiles():
    model, x = with_lora(nn.Linear(32, 8)), torch.randn(4, 32)
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, x), results(model, x))


def test_an_experts_output_norm_is_applied_for_the_expert_that_each_token_took():
    experts = qat.prepare(family("mixtral")[0].model.layers[0].mlp.experts, "mxfp8")
    x, chosen, weights = torch.randn(3, 32), torch.tensor([[3], [0], [2]]), torch.ones(3, 1)
    plain = experts(x, chosen, weights)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda y, expert_ids: y * (1 + expert_ids[:, None])
    assert_close(experts(x, chosen, weights), plain * (1 + chosen))


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_generating_with_a_cache_gives_the_logits_of_one_whole_pass(name, spec):
    model, batch = family(name)
    qat.calibrate(qat.prepare(model, spec), [batch]).eval()
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(batch["input_ids"][:1], max_new_tokens=4, **options)
    whole = model(generated.sequences[:, :-1]).logits[0, 11:]
    assert_close(torch.cat(generated.logits), whole, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(qat.restore(model)(generated.sequences[:, :-1]).logits[0, 11:], whole)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spec", ["nvfp4", Spec.preset("fp8_pretrain", amax="delayed")], ids=str)
def test_transformers_own_gradient_checkpointing_changes_nothing(spec, reentrant):
    plain, batches = qat.prepare(llama(use_cache=False), spec), [tokens(), tokens()]
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        for batch in batches:
            model(**batch).loss.backward()
    assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close(*([p.grad for p in model.parameters()] for model in (checkpointed, plain)))
