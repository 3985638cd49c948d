"""`qat.compact`: frozen weights take less memory, and compute what plain ones do."""

import copy
import io

import peft
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import qat
from qat.ops.compact import CompactTensor, contents_of, expanded
from qat.ops.contents import Codes, Floats
from support.models import family, llama, mlp, results, tokens

FAMILIES = ["llama", "gpt2", "gemma2", "mixtral", "gpt_oss", "mamba", "t5", "resnet", "dlrm"]


def from_16_bits(model, dtype=torch.bfloat16):
    for weight in model.parameters():
        weight.data = weight.to(dtype).float()
    return model.eval().requires_grad_(False)


def widened(model):
    """A copy that holds the same values as plain tensors."""
    plain = {id(x): nn.Parameter(expanded(x).clone(), x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, plain)


def bytes_of(model):
    return sum((contents_of(x) or x).nbytes for x in model.parameters())


def saved_bytes(run):
    """The memory of what autograd keeps while `run` runs, beside parameters."""
    storages = {}

    def note(x):
        if not isinstance(x, CompactTensor | nn.Parameter):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        run()
    return sum(storage.nbytes() for storage in storages.values())


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_16_bits_change_no_result(name, mode):
    plain, batch = family(name)
    small = qat.compact(copy.deepcopy(from_16_bits(plain)))
    size = bytes_of(small)
    assert size < (0.7 if name == "mamba" else 0.55) * bytes_of(plain)
    for spec in (None, "nvfp4"):
        for model in (plain, small) if spec else ():
            qat.prepare(model, spec)
        for autocast in (False, True):
            with mode(), torch.autocast("cpu", enabled=autocast and name == "llama"):
                assert_same(small(**batch)["loss"], plain(**batch)["loss"])
    assert bytes_of(small) == size
    assert small.state_dict().keys() == plain.state_dict().keys()


def test_only_what_is_frozen_and_exact_is_kept_in_16_bits():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    from_16_bits(model[0], torch.float16)
    from_16_bits(model[1]).requires_grad_(True)
    model[2].requires_grad_(False)
    found = [contents_of(layer.weight) for layer in qat.compact(model)]
    assert (found[0].values.dtype, *found[1:]) == (torch.float16, None, None)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss", "resnet"])
@pytest.mark.parametrize("cast", ["mxfp4", "nvfp4", qat.Cast("int4", 32, "e5m7"), "fp8"], ids=str)
def test_packed_weights_are_those_that_training_casts(name, cast):
    model, batch = family(name)
    model.eval().requires_grad_(False)
    prepared = qat.prepare(copy.deepcopy(model), qat.Spec(weight=cast))
    qat.compact(model, cast)
    codes = 0
    for weight in qat.quantized_weights(prepared):
        stored = getattr(model.get_submodule(weight.name), weight.part.name)
        assert_same(expanded(weight.part.matrix(stored)), weight.pack().unpack())
        codes += weight.pack().nbytes
    assert not qat.quantized_layers(model)
    held = map(contents_of, model.parameters())
    assert sum(x.nbytes for x in held if isinstance(x, Codes)) == codes
    with torch.no_grad():
        assert_same(model(**batch).loss, widened(model)(**batch).loss)


def test_rules_and_ties_say_what_is_packed():
    model = llama(tie_word_embeddings=True).requires_grad_(False)
    qat.compact(model, "mxfp4", {"*.mlp": None, "lm_head": "mxfp8"})
    packed = {name.split(".")[3] for name, x in model.named_parameters() if contents_of(x)}
    assert packed == {"self_attn"}
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "cast", ["mxfp4", "nvfp4", "fp8_row", "fp8", qat.Cast("e4m3fn", (4, 32), "fp32")], ids=str
)
def test_a_packed_table_is_looked_up(cast):
    table, ids = nn.Embedding(9, 64).requires_grad_(False), torch.tensor([[8, 0], [3, 3]])
    wanted = qat.fake_quant(table.weight, cast)[ids]
    assert_same(qat.compact(table, cast)(ids), wanted)
    with pytest.raises(IndexError):
        table(ids + 1)


@pytest.mark.parametrize("cast", [None, "nvfp4"])
def test_it_stays_small_and_right_when_converted_copied_and_saved(cast):
    model = qat.compact(from_16_bits(mlp()), cast)
    plain, size, x = widened(model), bytes_of(model), torch.randn(4, 32)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_same(state, plain.state_dict())
    model.load_state_dict(state)
    assert_same(load(save(copy.deepcopy(model).state_dict())), state)
    assert bytes_of(copy.deepcopy(model)) == size
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float32):
        assert_same(model.to("cpu", dtype)(x.to(dtype)), plain.to(dtype)(x.to(dtype)))
    assert bytes_of(model) == size


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(1.001),
        lambda w: w.data.T[3].fill_(0.1),
        lambda w: w.copy_(torch.full((48, 32), 0.1)),
        lambda w: setattr(w, "data", torch.full((48, 32), 0.1)),
        lambda w: w.set_(torch.full((48, 32), 0.1)),
        lambda w: torch.add(w, 0.1, out=w),
        lambda w: w.numpy().fill(0.1),
    ],
)
@pytest.mark.parametrize("cast", [None, "mxfp8"])
def test_a_write_is_seen_by_views_and_kept_casts_but_not_by_copies(write, cast):
    model = qat.prepare(qat.compact(from_16_bits(mlp()), cast), "mxfp4")
    plain, other, x = widened(model), copy.deepcopy(model), torch.randn(4, 32)
    views = [each[0].weight[2:] for each in (model, plain)]
    with qat.cached_weights(model), torch.no_grad():
        before = model(x)
        write(model[0].weight)
        write(plain[0].weight)
        assert_same(model(x), plain(x))
    assert_same(*map(expanded, views))
    assert_same(other(x), before)
    assert not torch.equal(model(x), before)


def test_a_thawed_weight_trains():
    model = qat.compact(from_16_bits(mlp()))
    plain, x = widened(model), torch.randn(4, 32)
    for each in (model, plain):
        optimizer = torch.optim.AdamW(each.requires_grad_().parameters())
        for _ in range(2):
            each(x).square().sum().backward()
            optimizer.step()
    assert_same(model(x), plain(x))


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("cast", [None, "mxfp4"])
def test_lora_trains_generates_and_merges_as_over_plain_weights(name, cast):
    base, batch = family(name)
    qat.compact(from_16_bits(base), cast)
    options = {"target_parameters": ["gate_up_proj", "down_proj"]} if name == "mixtral" else {}
    plain, small = (adapted(model, **options) for model in (widened(base), base))
    size = bytes_of(small)
    assert_same(results(small, **batch), results(plain, **batch))
    for model in (plain, small):
        qat.prepare(model, "nvfp4")
    assert_same(results(small, **batch), results(plain, **batch))
    with qat.cached_weights(small), torch.no_grad():
        for _ in range(2):
            assert_same(small(**batch).logits, plain(**batch).logits)
        written = [x.generate(batch["input_ids"][:1], max_new_tokens=2) for x in (small, plain)]
    assert_same(*written)
    assert bytes_of(small) == size
    assert_same(small.merge_and_unload()(**batch).logits, plain(**batch).logits.detach())


@pytest.mark.parametrize(
    ("name", "cast"), [("llama", "nvfp4"), ("gpt2", "mxfp4"), ("mixtral", "mxfp4")]
)
def test_a_small_update_moves_codes_that_lie_on_the_layers_own_grid(name, cast):
    base, batch = family(name)
    options = {"target_parameters": ["gate_up_proj", "down_proj"]} if name == "mixtral" else {}
    model = qat.prepare(adapted(qat.compact(from_16_bits(base), cast), **options), cast).eval()
    plain = widened(model)  # with no codes, its weights are W + BA as it is

    def weights(of, size):
        torch.manual_seed(0)
        for key, x in of.named_parameters():
            if "lora_B" in key:
                x.detach().normal_().mul_(size)
        found = qat.quantized_weights(of)
        return torch.cat(
            [(x.matrix if of is plain else x.pack().unpack()).flatten() for x in found]
        )

    start = weights(plain, 0)
    torch.testing.assert_close(weights(model, 0), start)
    wanted, moved = weights(plain, 3e-4) - start, weights(model, 3e-4) - start
    assert wanted.std() < start.std() / 50  # far less than half a step
    assert float(moved @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.25)
    logits = model(**batch).logits
    assert_same(model.merge_and_unload()(**batch).logits, logits)


def test_saving_a_packed_base_changes_no_result():
    model = qat.prepare(adapted(qat.compact(from_16_bits(llama()), "mxfp4")), "mxfp4").eval()
    batch, nearest = tokens(), widened(model)
    logits = model(**batch).logits
    save(model.state_dict())
    assert torch.equal(model(**batch).logits, logits)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1)
    assert torch.equal(model(**batch).logits, nearest(**batch).logits)
    assert not torch.equal(logits, nearest(**batch).logits)


def test_the_kept_cast_of_a_compact_weight_is_packed():
    layer, x = qat.compact(from_16_bits(nn.Linear(64, 32))), torch.randn(4, 64)
    with qat.cached_weights(qat.prepare(layer, "mxfp4")), torch.no_grad():
        layer(x)
        (entry,) = layer.weight_cache._entries.values()
    assert contents_of(entry.value._weight).nbytes == 64 * 32 * 17 // 32


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_backward_pass_makes_the_merged_weight_again(name, monkeypatch):
    base, batch = family(name)
    options = {"target_parameters": ["gate_up_proj", "down_proj"]} if name == "mixtral" else {}
    model = qat.prepare(adapted(base.eval(), **options), "mxfp4")
    kept, found = saved_bytes(lambda: model(**batch)), results(model, **batch)

    monkeypatch.setattr("qat.layers.huggingface.lora.made_by", lambda *_: None)
    assert_same(found, results(model, **batch))
    weights = sum(weight.matrix.nbytes for weight in qat.quantized_weights(model))
    assert saved_bytes(lambda: model(**batch)) - kept >= 0.95 * weights


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_saves_no_wide_weight(autocast):
    layer = qat.compact(nn.Linear(256, 256).requires_grad_(False), "mxfp4")
    x = torch.randn(1, 256, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        assert saved_bytes(lambda: layer(x)) < 256 * 256 < saved_bytes(lambda: widened(layer)(x))


def test_the_backward_pass_uses_the_adapters_of_its_forward_pass():
    model, x = qat.prepare(adapted(mlp()), "mxfp4"), torch.randn(4, 32, requires_grad=True)
    (wanted,) = torch.autograd.grad(model(x).sum(), x)
    first, second = model(x).sum(), model(x).sum()
    layer = model.base_model.model[0]
    layer.scaling["default"] *= 3
    assert_same(torch.autograd.grad(first, x)[0], wanted)
    layer.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_a_meta_model_takes_its_tensors_one_at_a_time():
    source = from_16_bits(llama(tie_word_embeddings=True))
    tensors = [*source.named_parameters(), *source.named_buffers()]

    def empty():
        with torch.device("meta"):
            return llama(tie_word_embeddings=True).eval().requires_grad_(False)

    def watched(model):
        for key, x in tensors:
            in_float = [p for p in model.parameters() if isinstance(contents_of(p), Floats)]
            assert len(in_float) <= 3  # the embedding, and two of q, k and v
            yield key, x

    model, batch = empty(), tokens()
    qat.compact(model, "nvfp4", tensors=watched(model))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model(**batch).logits, qat.compact(source, "nvfp4")(**batch).logits)
    with pytest.raises(ValueError, match=r"lacks model\.embed_tokens\.weight"):
        qat.compact(empty(), tensors=tensors[1:])
    with pytest.raises(ValueError, match=r"is \(1,\) in tensors"):
        qat.compact(empty(), tensors=[("lm_head.weight", torch.ones(1))])


def test_an_export_leaves_it_small(tmp_path):
    model = qat.prepare(qat.compact(from_16_bits(llama())), "mxfp4")
    before = bytes_of(model)
    qat.export(model, tmp_path / "export", "packed")
    assert bytes_of(model) == before


def test_compiled_code_gives_the_same():
    model, x = qat.compact(from_16_bits(mlp()), "mxfp4"), torch.randn(4, 32)
    size = bytes_of(model)
    assert_same(torch.compile(model, backend="aot_eager")(x), widened(model)(x))
    assert bytes_of(model) == size


def test_bad_arguments():
    with pytest.raises(ValueError, match="no frozen weight"):
        qat.compact(mlp(), "mxfp4")
    with pytest.raises(ValueError, match="stochastic or rotated"):
        qat.compact(mlp(), qat.Cast.preset("mxfp4", rounding="stochastic"))
    with pytest.raises(ValueError, match="without a cast"):
        qat.compact(mlp(), rules={"0": None})
