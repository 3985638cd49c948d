"""Smoothing: which folds it keeps, and which tokens it measures."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

from qat.transforms.smoothing import smooth
from support.models import SIZES, VOCABULARY, family, llama, tokens


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("name", "folds"), [("llama", 8), ("gemma2", 4)])
def test_the_same_folds_are_kept_under_tf32(name, folds, monkeypatch, capsys):
    def tf32(x):
        return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)

    (model, batch), linear = family(name), functional.linear
    for parameter in model.parameters():
        parameter.data *= 10 if parameter.dim() > 1 else 1
    expected = model.eval()(**batch).logits
    with monkeypatch.context() as patch:
        patch.setattr(functional, "linear", lambda x, w, b=None: linear(tf32(x), tf32(w), b))
        assert smooth(model, [batch["input_ids"]], 0.5) == folds
    assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    assert f"smoothing: kept {folds} of 8 folds" in capsys.readouterr().err


def test_a_model_with_no_fold_is_said_to_have_none(capsys):
    model, batch = family("gpt2")
    assert smooth(model, [batch["input_ids"]], 0.5) == 0
    assert "no Llama-shaped block" in capsys.readouterr().err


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
    assert smooth(phi, [ids], 0.5) == smooth(separate, [ids], 0.5) == 8
    assert_close(dict(phi.state_dict()), fused(separate.state_dict()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_token_counts_alike_and_padding_not_at_all(side):
    padded, rows = llama(), [torch.randint(VOCABULARY, (length,)) for length in (3, 20)]
    apart = copy.deepcopy(padded)
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )
    assert smooth(padded, [{"input_ids": ids, "attention_mask": mask, "labels": ids}], 0.5) == 8
    smooth(apart, [row[None] for row in rows], 0.5)
    assert_close(padded.state_dict(), apart.state_dict())
