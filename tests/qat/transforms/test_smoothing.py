"""Smoothing: which folds it keeps, and which tokens it measures."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import qat
from qat.transforms import smooth
from support.models import SIZES, VOCABULARY, family, llama, tokens


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("name", "folds"), [("llama", 8), ("gemma2", 8)])
def test_the_same_folds_are_kept_under_tf32(name, folds, monkeypatch):
    def tf32(x):
        return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)

    (model, batch), linear = family(name), functional.linear
    for parameter in model.parameters():
        parameter.data *= 10 if parameter.dim() > 1 else 1
    expected = model.eval()(**batch).logits
    with monkeypatch.context() as patch:
        patch.setattr(functional, "linear", lambda x, w, b=None: linear(tf32(x), tf32(w), b))
        assert len(smooth(model, [batch["input_ids"]], strength=0.5)) == folds
    assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)


# The layers of the first block whose outputs are divided, each with those that read them.
QKV, GATED = "q_proj k_proj v_proj", "gate_proj up_proj"
ATTENTION = {"input_layernorm": QKV, "v_proj": "o_proj"}
FOLDS = {
    "llama": ATTENTION | {"post_attention_layernorm": GATED, "up_proj": "down_proj"},
    "gemma2": ATTENTION | {"pre_feedforward_layernorm": GATED, "up_proj": "down_proj"},
    "mixtral": ATTENTION | {"post_attention_layernorm": "gate experts"},
    "gpt_oss": ATTENTION | {"post_attention_layernorm": "router experts"},
    "gpt2": {"ln_1": "c_attn", "c_attn": "c_proj", "ln_2": "c_fc"},
    "falcon": {"input_layernorm": "query_key_value dense_h_to_4h", "query_key_value": "dense"},
    "bert": {"value": "dense"},  # its norms feed the residual too
    "vit": {"layernorm_before": QKV, "v_proj": "o_proj", "layernorm_after": "fc1"},
}


def randomised(name):
    """With gains and biases that are not all alike."""
    model, batch = family(name)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() > 1 else 0.3)
    return model.eval(), batch


@pytest.mark.parametrize("name", [*FOLDS, "t5", "deepseek_v3", "qwen3_5", "mamba", "resnet"])
def test_folds_are_found_in_any_family_and_keep_its_function(name):
    model, batch = randomised(name)
    expected, before = model(**batch).logits, copy.deepcopy(model.state_dict())
    folds = smooth(model, [batch])
    assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    state = model.state_dict()
    changed = {key.rpartition(".")[0] for key in state if not state[key].equal(before[key])}
    assert changed == {*folds, *(layer for each in folds.values() for layer in each)}
    first = {
        layer.split(".")[-1]: " ".join(x.split(".")[-1] for x in readers)
        for layer, readers in folds.items()
        if ".0." in layer
    }
    assert first == FOLDS[name] if name in FOLDS else bool(folds) == (name != "resnet")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_folds_are_kept_in_16_bits(dtype):
    model, batch = randomised("gemma2")
    assert len(smooth(model.to(dtype), [batch])) == 8


def test_a_fold_that_the_trace_misjudges_is_dropped():
    class Capped(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).tanh()

    norms = nn.LayerNorm(16), Capped(16), nn.LayerNorm(16)
    model = nn.Sequential(*(x for norm in norms for x in (norm, nn.Linear(16, 16))))
    x, before = torch.randn(32, 16), model[3].weight.clone()
    expected = model(x)
    assert smooth(model, [x]) == {"0": ["1"], "4": ["5"]}
    assert torch.equal(model[3].weight, before)
    assert_close(model(x), expected)


def test_a_prepared_model_is_smoothed_in_float_and_calibrated_again():
    plain, batch = randomised("llama")
    prepared = qat.calibrate(qat.prepare(copy.deepcopy(plain), "nvfp4"), [batch])
    assert smooth(prepared, [batch]) == smooth(plain, [batch])
    qat.calibrate(qat.prepare(plain, "nvfp4"), [batch])
    assert_close(prepared.state_dict(), plain.state_dict())


def test_bad_input_is_named_and_changes_nothing():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)), torch.randn(8, 16)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="must return"):
        smooth(model, [x], lambda x: model(x).argmax())
    with pytest.raises(ValueError, match="cannot smooth 1: its inputs hold NaN"):
        smooth(model, [x, x * torch.nan])
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_smoothing_takes_the_harm_out_of_an_outlier_channel():
    model, batch = llama().eval(), tokens(64)
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data[3] = 100
        for reader in (block.mlp.gate_proj, block.mlp.up_proj):
            reader.weight.data[:, 3] /= 100
    exact = model(**batch).logits
    before = (qat.prepare(model, "mxfp4")(**batch).logits - exact).norm()
    smooth(qat.restore(model), [batch["input_ids"]], strength=0.5)
    assert (qat.prepare(model, "mxfp4")(**batch).logits - exact).norm() < 0.7 * before


def fused(state):
    """A Llama's weights under Phi-3's names."""
    state = dict(state)
    for whole, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
        for key in [key for key in state if f".{parts[0]}_proj" in key]:
            rows = [state.pop(key.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            state[key.replace(f".{parts[0]}_", f".{whole}_")] = torch.cat(rows)
    return state


def test_fused_projections_are_smoothed_as_separate_ones_are():
    shape = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    phi = transformers.Phi3ForCausalLM(transformers.Phi3Config(**shape, pad_token_id=None))
    separate, ids = llama(), tokens()["input_ids"]
    phi.load_state_dict(fused(separate.state_dict()))
    assert len(smooth(phi, [ids])) == len(smooth(separate, [ids])) == 8
    assert_close(dict(phi.state_dict()), fused(separate.state_dict()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_token_counts_alike_and_padding_not_at_all(side):
    padded, rows = llama(), [torch.randint(VOCABULARY, (length,)) for length in (3, 20)]
    apart = copy.deepcopy(padded)
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )
    assert len(smooth(padded, [{"input_ids": ids, "attention_mask": mask}])) == 8
    smooth(apart, [row[None] for row in rows])
    assert_close(padded.state_dict(), apart.state_dict())


def test_the_callers_autocast_loses_no_fold_and_keeps_no_old_weight():
    model, batch = randomised("llama")
    expected = smooth(copy.deepcopy(model), [batch])
    with torch.autocast("cpu", torch.bfloat16):
        model(**batch)
        assert smooth(model, [batch]) == expected
        within = model(**batch).logits
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(**batch).logits, within)


def test_a_fold_that_fails_in_every_block_costs_each_block_as_much_at_any_depth():
    def calls_of_one_block(depth):
        model, calls = llama(num_hidden_layers=depth), []
        for block in model.model.layers:
            block.post_attention_layernorm.register_forward_hook(lambda _, __, x: x.tanh())
        block.mlp.register_forward_hook(lambda *_: calls.append(None))
        # With a cache, to which trying a block again must add nothing.
        found = smooth(model, [tokens() | {"use_cache": True}])
        assert len(found) == 3 * depth
        assert not any("post_attention" in name for name in found)
        return len(calls)

    assert calls_of_one_block(2) == calls_of_one_block(8)


def test_a_block_whose_inputs_cannot_be_copied_keeps_its_sound_folds():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.sound, self.misjudged = nn.LayerNorm(32), nn.LayerNorm(32)
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x, lock):
            gain = float(self.misjudged.weight.detach().numpy()[0])  # unseen by the trace
            return self.first(self.sound(x)) + self.second(self.misjudged(x)) + gain * x

    model, lock = nn.ModuleList([Block()]), threading.Lock()
    found = qat.transforms.smooth(model, [torch.randn(16, 32)], lambda x: model[0](x, lock))
    assert found == {"0.sound": ["0.first"]}
