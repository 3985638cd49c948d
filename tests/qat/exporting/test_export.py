"""`qat.export` and `qat.load`."""

import copy
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec, layers
from support.models import family, llama, mlp, tokens

SAMPLE = Path(__file__).parents[2] / "samples/packed-v1"
SCHEMES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]


def wide_llama(**changes):
    return llama(hidden_size=128, intermediate_size=384, num_hidden_layers=1, **changes).eval()


def reloaded(folder, **options):
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(loading.values())
    return model


def distance(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


@pytest.mark.parametrize("preset", SCHEMES)
def test_transformers_decodes_the_weights_that_training_used(tmp_path, preset):
    model = qat.prepare(
        wide_llama(tie_word_embeddings=True), Spec(weight=Spec.preset(preset).weight)
    )
    model.model.layers[0].self_attn.k_proj.weight.data *= 3
    loaded = reloaded(qat.export(model, tmp_path / "out"))
    loaded(**tokens())
    for name, layer in model.named_modules():
        if isinstance(layer, layers.QuantLinear):
            identity, theirs = torch.eye(layer.in_features), loaded.get_submodule(name)
            exact = {"rtol": 0, "atol": 0} if preset != "nvfp4" else {"rtol": 2**-7, "atol": 0}
            assert_close(
                theirs(identity.to(loaded.dtype)), layer(identity).to(loaded.dtype), **exact
            )
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.to(loaded.dtype))


@pytest.mark.parametrize(
    "spec",
    [*SCHEMES, "fp8_pretrain", Spec("mxfp8", Cast.preset("mxfp4", scale_rounding="floor"))],
    ids=str,
)
def test_transformers_casts_activations_as_training_did(tmp_path, spec):
    model = qat.calibrate(qat.prepare(wide_llama().bfloat16(), spec), [tokens(64)])
    loaded = reloaded(qat.export(model, tmp_path / "out", runtime="transformers"))
    loaded(**tokens())
    ours, theirs = (m.model.layers[0].mlp.up_proj for m in (model, loaded))
    x = torch.randn(2, 50, 128).bfloat16()
    expected = ours(x)
    ours.spec = Spec(weight=ours.spec.weight)
    # The runtime works out scales in bf16, which moves a few values; skipping the cast moves all.
    assert distance(theirs(x), expected) < 0.75 * distance(ours(x), expected)


@pytest.mark.parametrize(("preset", "rule"), [("mxfp4", "even"), ("mxfp8", "rceil")])
def test_the_scale_rule_that_export_demands_is_the_only_one_that_transformers_follows(
    tmp_path, preset, rule
):
    model = qat.prepare(wide_llama().bfloat16(), preset)
    nn.init.eye_(model.model.layers[0].mlp.up_proj.weight)  # so that it gives its cast input
    loaded = reloaded(qat.export(model, tmp_path / "out"))
    loaded(**tokens())
    ours, theirs = (m.model.layers[0].mlp.up_proj for m in (model, loaded))
    assert ours.spec.input.scale_rounding == rule
    # A scale that is a step too high shows only in the values that it makes subnormal.
    x = (torch.randn(200, 128) * 2.0 ** torch.randint(-16, 1, (200, 128))).bfloat16()
    # The manual names the one significand at which the MXFP8 rules differ.
    x = x[(x.view(200, -1, 32).abs().amax(2).float().frexp().mantissa != 0.875).all(1)]
    same = []
    for other in ("floor", "ceil", "nearest", "even", "rceil"):
        ours.spec = ours.spec.replace(input=Cast.preset(preset, scale_rounding=other))
        same += [other] if torch.equal(ours(x), theirs(x)) else []
    assert same == [rule]


@pytest.mark.parametrize(
    ("preset", "scale"), [("fp8", "input_scale"), ("nvfp4", "input_global_scale")]
)
def test_a_stored_input_amax_becomes_the_scale_that_the_format_defines(tmp_path, preset, scale):
    model = qat.calibrate(qat.prepare(wide_llama(), preset), [tokens()])
    model.model.layers[0].mlp.down_proj.input_amax.fill_(7)
    stored = load_file(qat.export(model, tmp_path / "out") / "model.safetensors")
    expected = 7 / 448 if preset == "fp8" else 448 * 6 / 7
    assert stored[f"model.layers.0.mlp.down_proj.{scale}"].item() == pytest.approx(expected)


def test_mixed_rules_a_cast_head_and_the_tokenizer(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

    wide_llama(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "float")
    ByT5Tokenizer().save_pretrained(tmp_path / "float")
    model, batch = AutoModelForCausalLM.from_pretrained(tmp_path / "float"), tokens()
    rules = {"*.down_proj": Spec(weight="mxfp8"), "*.o_proj": None, "lm_head": Spec(weight="mxfp8")}
    qat.export(qat.prepare(model, Spec(weight="mxfp4"), rules), tmp_path / "out")
    assert torch.equal(reloaded(tmp_path / "out")(**batch).logits, model(**batch).logits)
    assert isinstance(AutoTokenizer.from_pretrained(tmp_path / "out"), ByT5Tokenizer)
    assert not hasattr(model.config, "quantization_config")


def test_fused_siblings_share_their_scales_in_the_file(tmp_path):
    model = qat.calibrate(qat.prepare(wide_llama(), "nvfp4"), [tokens()])
    stored = load_file(qat.export(model, tmp_path / "out") / "model.safetensors")
    for scale in ("weight_global_scale", "input_global_scale"):
        q, k, v, o = (stored[f"model.layers.0.self_attn.{name}_proj.{scale}"] for name in "qkvo")
        assert q == k == v != o
    assert not [key for key in stored if "amax" in key]


@pytest.mark.parametrize(
    ("spec", "rules", "message"),
    [
        ("nvfp4", None, "not calibrated; train, or call qat.calibrate"),
        (Spec("nvfp4", "nvfp4"), None, "amax='running'"),
        (Spec.preset("mxfp4", scale_rounding="floor"), None, "set scale_rounding='even'"),
        (Spec.preset("mxfp8", rounding="up"), None, "set rounding='nearest_even'"),
        (Spec(weight=Cast.preset("mxfp4", rounding="stochastic")), None, "stochastic weight"),
        (Spec.preset("mxfp4", hadamard=16), None, "hadamard=None"),
        (Spec(weight="mxfp4", output="mxfp8"), None, "no output"),
        ("mxfp6", None, "no scheme has weight=mxfp6"),
        ("fp8_block", None, "blocks of 128 do not divide its 32 inputs"),
        ("mxfp4", {"*.k_proj": "mxfp8"}, "q_proj, .*k_proj, .*v_proj into one matrix"),
        ("mxfp4", {"*.embed_tokens": "mxfp4"}, "Linear layers and experts only"),
    ],
    ids=range(11),
)
def test_what_a_runtime_would_compute_differently_is_refused(tmp_path, spec, rules, message):
    with pytest.raises(ValueError, match=message):
        qat.export(qat.prepare(llama(), spec, rules), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_other_refusals(tmp_path):
    broken = qat.prepare(llama(), "mxfp4")
    loaded = qat.load(llama(), qat.export(broken, tmp_path / "packed", "packed"))
    broken.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    for model, message in (
        (broken, "NaN or Inf"),
        (loaded, "export the trained model"),
        (llama(), "qat.prepare"),
        (qat.prepare(mlp(), "mxfp4"), "format='packed'"),
    ):
        with pytest.raises(ValueError, match=message):
            qat.export(model, tmp_path / "out")


PACKED_SPECS = [
    Spec.preset("nvfp4", scale_rounding="mse"),
    Spec("mxfp6", Cast("e5m2fnuz", (3, 5), rounding="up")),
    Spec.preset("fp8", amax="delayed"),
]


@pytest.mark.parametrize("spec", PACKED_SPECS, ids=range(3))
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "gpt_oss", "resnet", "dlrm"])
def test_a_packed_export_restores_any_model_exactly(tmp_path, name, spec):
    model, batch = family(name)
    qat.prepare(model, None, {"*": spec}, attention="mxfp8" if name == "llama" else None)(**batch)
    restored = qat.load(family(name)[0], qat.export(model, tmp_path / "out", "packed")).eval()
    assert restored(**batch)["loss"] == model.eval()(**batch)["loss"]
    assert qat.verify(restored, **batch).ok
    again = qat.load(family(name)[0], qat.export(restored, tmp_path / "out", "packed")).eval()
    assert again(**batch)["loss"] == model(**batch)["loss"]


def oddities():
    shared = nn.Linear(32, 32)
    return nn.Sequential(
        shared,
        shared,
        nn.TransformerEncoderLayer(32, 4, 16),
        nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        nn.Unflatten(1, (4, 8)),
        layers.QuantContraction("bij,jni->bn", (8, 5, 4)),
    ).eval()


@pytest.mark.parametrize("spec", [Spec.preset("nvfp4"), Spec.preset("mxfp4", hadamard=16)], ids=str)
def test_shared_rotated_and_parametrized_layers_too(tmp_path, spec):
    model, x = qat.prepare(oddities(), spec), torch.randn(6, 32)
    assert torch.equal(
        qat.load(oddities(), qat.export(model, tmp_path / "out", "packed"))(x), model(x)
    )


def test_a_packed_export_is_small_and_new_weights_are_cast_again(tmp_path):
    model, x = qat.prepare(nn.Linear(512, 512, bias=False), "mxfp4"), torch.randn(2, 512)
    folder = qat.export(model, tmp_path / "out", "packed")
    assert sum(file.stat().st_size for file in folder.iterdir()) < 512 * 512 * 4.25 / 8 + 2000
    restored = qat.load(nn.Linear(512, 512, bias=False), folder)
    assert not restored.weight.requires_grad
    restored.load_state_dict(model.state_dict())
    assert torch.equal(restored(x), model(x))


def test_the_stored_sample_of_version_1_still_loads():
    model = qat.load(nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 1, bias=False)), SAMPLE).eval()
    assert model[0].weight.tolist() == [[0.5, 1, 1.5, 2, 3, 4, 6, 0] * 2, [-3.0] * 16]
    assert (model[0].input_amax, model[0].bias.tolist(), model[1].weight.tolist()) == (
        6,
        [1, 2],
        [[1, -2]],
    )
    assert model(torch.full((1, 16), 100.0)).item() == pytest.approx(789, rel=1e-6)


def test_a_model_that_does_not_fit_is_left_as_it_was(tmp_path):
    folder = qat.export(qat.prepare(mlp(), "mxfp4"), tmp_path / "out", "packed")
    for model in (mlp(64), mlp().bfloat16(), mlp()[:2], nn.Sequential(*mlp(), nn.Linear(2, 2))):
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match="does not fit"):
            qat.load(model, folder)
        assert repr(model) == repr(before)
        assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    (folder / "qat.json").write_text(
        json.dumps({"format_version": 2, "format": "packed", "files": []})
    )
    with pytest.raises(ValueError, match="format version 2"):
        qat.load(mlp(), folder)


@given(st.integers(0), st.integers(1, 255), st.booleans())
def test_a_damaged_file_is_refused(tmp_path_factory, place, flip, truncate):
    folder = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("damaged") / "export")
    data = bytearray((folder / "packed.safetensors").read_bytes())
    data[place % len(data)] ^= flip
    (folder / "packed.safetensors").write_bytes(data[: place % len(data)] if truncate else data)
    with pytest.raises(ValueError, match="damaged"):
        qat.load(nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 1, bias=False)), folder)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("format", ["packed", "compressed-tensors"])
def test_a_full_disk_leaves_the_earlier_export_whole(tmp_path, format):
    qat.export(qat.prepare(llama(), "mxfp4"), tmp_path / "out", format)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            qat.export(qat.prepare(llama(), "mxfp8"), tmp_path / "out", format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["packed", "compressed-tensors"])
def test_whoever_may_read_the_config_may_read_the_weights(tmp_path, format):
    folder = qat.export(qat.prepare(llama(), "mxfp4"), tmp_path / "out", format)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_only_an_earlier_export_is_replaced_and_added_files_are_kept(tmp_path):
    model = qat.prepare(llama(), "mxfp4")
    folder = qat.export(model, tmp_path / "out")
    (folder / "README.md").write_text("mine")
    qat.export(model, folder, "packed")
    qat.export(model, folder, "packed")
    assert (folder / "README.md").read_text() == "mine"
    ours = {"README.qat.md", "config.json", "packed.safetensors", "qat.json"}
    assert contents(folder).keys() == {"README.md", *ours}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with pytest.raises(ValueError, match="not an earlier export"):
        qat.export(model, tmp_path)
