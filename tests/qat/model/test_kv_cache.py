"""`kv_cache="fp8"`: keys and values as a server's cache holds them."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qat
from qat.layers.huggingface.kv_cache import QuantKVCache
from support import architectures
from support.models import SIZES, VOCABULARY, family, llama

IDS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
LAYERS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def kv_amax(model):
    """The stored amax of the keys and of the values, by attention layer."""
    return {
        name.rpartition(".")[0]: (
            layer.amax_buffers["k_input_amax"],
            layer.amax_buffers["v_input_amax"],
        )
        for name, layer in qat.quantized_layers(model).items()
        if isinstance(layer, QuantKVCache) and layer.quantizing
    }


def calibrated(spec=None, **options):
    model = qat.prepare(llama(initializer_range=0.2), spec, kv_cache="fp8", **options)
    return qat.calibrate(model, [IDS]).eval()


def logits(model, ids=IDS):
    return model(ids, use_cache=False).logits


def stored(model):
    return torch.tensor(list(kv_amax(model).values()))


class Fp8Cache(hf.DynamicCache):
    """What a server does, in torch's own FP8, for a model that is not prepared."""

    def update(self, keys, values, layer_idx, *args, **kwargs):
        scales = [torch.full_like(amax, 448) / amax for amax in self.amax[layer_idx]]
        cast = [
            (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (1 / scale)
            for x, scale in zip((keys, values), scales, strict=True)
        ]
        return super().update(*cast, layer_idx, *args, **kwargs)


@pytest.mark.parametrize(
    "name",
    ["llama", "qwen3", "gemma3", "gpt_oss", "qwen3_5_text", "llama4_text", "falcon", "gpt2"],
)
def test_a_pass_without_a_cache_equals_the_float_model_with_an_fp8_cache(name):
    plain, ids = architectures.build(name).float(), architectures.batch(name)["input_ids"]
    model = qat.prepare(copy.deepcopy(plain), kv_cache="fp8")
    qat.calibrate(model, [ids[:, :4]])  # so that later tokens saturate
    cache = Fp8Cache(config=plain.config)
    cache.amax = {model.get_submodule(n).layer_idx: amax for n, amax in kv_amax(model).items()}
    assert not any("vision" in layer for layer in kv_amax(model))
    with torch.no_grad():
        assert torch.equal(logits(model, ids), plain(ids, past_key_values=cache).logits)
        assert not torch.equal(logits(model, ids), logits(plain, ids))
    assert not qat.verify(model, ids).idle_layers


@pytest.mark.parametrize(
    ("options", "calibrates"),
    [({}, True), ({}, False), ({"attention": "mxfp8"}, True)],
    ids=["calibrated", "no amax yet", "with attention"],
)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_generation_equals_the_whole_pass(implementation, options, calibrates):
    model = llama(initializer_range=0.2, attn_implementation=implementation).double().eval()
    qat.prepare(model, "int4_weights", kv_cache="fp8", **options)
    if calibrates:
        qat.calibrate(model, [IDS])
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    made = model.generate(IDS, output_logits=True, return_dict_in_generate=True, **lengths)
    assert_close(torch.stack(made.logits, 1), logits(model, made.sequences)[:, -5:-1].float())
    assert options or model.config._attn_implementation == implementation


def test_calibration_measures_rotated_keys_and_leaves_out_padding():
    plain = llama(initializer_range=0.2).eval()
    cache = plain(IDS[:1, :3]).past_key_values
    expected = torch.tensor([[x.keys.abs().max(), x.values.abs().max()] for x in cache.layers])
    mask = (torch.arange(12) < torch.tensor([[3], [0]])).long()
    model = qat.prepare(plain, kv_cache="fp8")
    assert_close(
        stored(qat.calibrate(model, [{"input_ids": IDS, "attention_mask": mask}])), expected
    )
    assert (stored(qat.calibrate(model, [IDS])) > expected).any()


def test_gradients_pass_straight_through_and_checkpointing_stores_each_amax_once():
    model = qat.prepare(llama(), kv_cache="fp8")
    keys, values = torch.randn(2, 2, 2, 5, 8, requires_grad=True)
    cast = copy.deepcopy(model.model.layers[0].self_attn.qat_kv_cache)(keys, values)
    assert torch.equal(cast[1], qat.fake_quant(values, "fp8"))
    assert torch.equal(torch.autograd.grad(cast[0], keys, values)[0], values)

    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable()
    for each in (model, checkpointed):
        for ids in (IDS, IDS[:1, :2]):
            each(ids, labels=ids).loss.backward()
    assert stored(model).all()
    assert torch.equal(stored(checkpointed), stored(model))
    for first, second in zip(model.parameters(), checkpointed.parameters(), strict=True):
        assert torch.equal(first.grad, second.grad)


def test_compiled_training_equals_eager():
    model = qat.prepare(llama(), kv_cache="fp8")
    other = copy.deepcopy(model)
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
    assert_close(logits(compiled), logits(model))
    assert_close(stored(other), stored(model))


def test_it_is_disabled_replaced_and_restored():
    model = llama().eval()
    in_float, keys = logits(model), list(model.state_dict())
    qat.calibrate(qat.prepare(model, kv_cache=" FP8", attention="mxfp8"), [IDS])
    amax = stored(model)
    qat.prepare(model, "int4_weights", {"model.layers.0": None}, kv_cache="fp8")
    assert list(kv_amax(model)) == LAYERS  # a server has one format for all layers
    assert torch.equal(stored(model), amax)
    added = [row.name for row in qat.summary(model).rows if ".qat_" in row.name]
    assert added == [f"{name}.qat_kv_cache" for name in LAYERS]
    assert qat.verify(model, IDS).ok
    with qat.disabled(model):
        assert torch.equal(logits(model), in_float)
        assert kv_amax(model) == {}
    assert list(qat.prepare(copy.deepcopy(model), "mxfp4").state_dict()) == keys
    assert torch.equal(logits(qat.restore(model)), in_float)
    assert list(model.state_dict()) == keys


def test_every_way_of_storing_the_model_keeps_it(tmp_path):
    model = calibrated("int4_weights")
    model.save_pretrained(tmp_path / "saved")
    from_state = qat.prepare(llama(), "int4_weights", kv_cache="fp8")
    from_state.load_state_dict(model.state_dict())
    for other in (
        from_state,
        pickle.loads(pickle.dumps(model)),
        qat.prepare(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")),
        qat.load(llama(), qat.export(model, tmp_path / "packed", "packed")),
    ):
        assert torch.equal(stored(other), stored(model))
        assert torch.equal(logits(other.eval()), logits(model))


def test_lora_trains_through_it():
    model = calibrated("mxfp4_weights")
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    adapted.train()(IDS, labels=IDS).loss.backward()
    assert all(x.grad.any() for x in adapted.parameters() if x.requires_grad)
    assert torch.equal(logits(adapted.eval()), logits(adapted.merge_and_unload()))


def test_a_meta_model_lists_its_layers():
    with torch.device("meta"):
        model = llama()
    assert list(kv_amax(qat.prepare(model, kv_cache="fp8"))) == LAYERS


def sharing_keys():
    config = hf.Gemma3nTextConfig(
        **SIZES,
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 2,
    )
    return hf.Gemma3nForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: family("deepseek_v3")[0], "DeepseekV3ForCausalLM: .*latent"),
        (lambda: family("t5")[0], "T5ForConditionalGeneration: .*cross-attention"),
        (sharing_keys, "layers.1.self_attn reads the keys and values of another layer"),
        (lambda: family("bert")[0], "BertForMaskedLM has none"),
        (lambda: family("mamba")[0], "MambaForCausalLM has none"),
        (lambda: torch.nn.Linear(32, 8), "needs a Hugging Face decoder"),
    ],
)
def test_other_caches_are_refused_by_name(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        qat.prepare(model, "mxfp4_weights", kv_cache="fp8")
    assert not qat.quantized_layers(model)


def test_other_formats_are_refused():
    with pytest.raises(ValueError, match="kv_cache must be one of fp8, or None; got 'int8'"):
        qat.prepare(llama(), kv_cache="int8")
    with pytest.raises(ValueError, match="a KV cache takes its spec from kv_cache="):
        calibrated().model.layers[0].self_attn.qat_kv_cache.spec = "mxfp4"


def test_a_layer_that_skips_its_cache_is_an_error():
    class Skipping(torch.nn.Module):
        def forward(self, hidden_states, cache=None, past_key_values=None, use_cache=False, **_):
            if use_cache:
                (cache or past_key_values).update(hidden_states[:, None], hidden_states[:, None], 0)
            return hidden_states, None

    model = llama(num_hidden_layers=1)
    model.model.layers[0].self_attn = Skipping()
    qat.prepare(model, kv_cache="fp8")(IDS, use_cache=True)
    with pytest.raises(RuntimeError, match=r"Skipping did not give its keys .* stayed in float"):
        logits(model)
