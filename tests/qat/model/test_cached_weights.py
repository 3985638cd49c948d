"""`qat.cached_weights` casts each weight once, and no change to the model makes it stale."""

import copy
import ctypes
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import qat
from qat import Cast, Spec
from qat._utils import compat
from support import assert_same_bits, operator_counts
from support.models import family, llama, mlp, tokens

NVFP4_WEIGHTS = Spec(weight="nvfp4")


def logits(model, batch):
    with torch.no_grad():
        output = model(**batch)
    return output.get("logits", output["loss"])


def adapted(model, **options):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("spec", ["mxfp4", "fp8", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral", "gpt_oss", "resnet", "dlrm"])
def test_results_keep_their_bits(name, spec, mode):
    model, batch = family(name)
    model = qat.prepare(model.eval(), rules={"*": spec})
    expected = logits(model, batch)
    with qat.cached_weights(model), mode():
        for _ in range(2):
            assert_same_bits(logits(model, batch), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss", "resnet", "lora"])
@pytest.mark.parametrize("cast", ["mxfp4", Cast.preset("nvfp4", amax="running")], ids=str)
def test_no_weight_is_measured_or_cast_twice(name, cast):
    model, batch = (adapted(llama()), tokens()) if name == "lora" else family(name)
    model = qat.prepare(model.eval(), Spec(weight=cast))
    with qat.cached_weights(model):
        assert operator_counts(lambda: logits(model, batch))["fake_quant"]
        assert set(operator_counts(lambda: logits(model, batch))) <= {"grouped_matmul"}
    assert operator_counts(lambda: logits(model, batch))["fake_quant"]


def test_a_table_is_measured_once_and_leaves_a_tied_head_its_cast():
    model, batch = llama(tie_word_embeddings=True).eval(), tokens()
    expected = logits(qat.prepare(model, rules={"*": NVFP4_WEIGHTS}), batch)
    with qat.cached_weights(model):
        assert_same_bits(logits(model, batch), expected)
        assert operator_counts(lambda: logits(model, batch)) == {"fake_quant": 1}  # the rows


def test_a_packed_attention_weight_is_cast_once():
    layer, x = qat.prepare(nn.MultiheadAttention(32, 4), NVFP4_WEIGHTS), torch.randn(5, 32)
    expected = layer(x, x, x)[0]
    with qat.cached_weights(layer), torch.no_grad():
        assert_same_bits(layer(x, x, x)[0], expected)
        assert not operator_counts(lambda: layer(x, x, x))


def keys_of(model):
    return model.model.layers[0].self_attn.k_proj


def step(**options):
    def change(model):
        model(**tokens()).loss.backward()
        logits(model, tokens())  # so that only the optimizer is left to notice
        torch.optim.AdamW(model.parameters(), 0.1, **options).step()

    return change


def through_numpy(model):
    values = keys_of(model).weight.detach().numpy()
    logits(model, tokens())
    values *= 7


def swapping_data(model):
    k, v = keys_of(model).weight, model.model.layers[0].self_attn.v_proj.weight
    k.data, v.data = v.data, k.data


def transposing(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T


def through_an_inner_block(model):
    with qat.cached_weights(keys_of(model)):
        keys_of(model).weight.data.mul_(7)
        with torch.no_grad():
            keys_of(model)(torch.ones(32))


CHANGES = {
    "step": step(foreach=False),
    "foreach step": step(foreach=True),
    "fused step": step(fused=True),
    "load": lambda model: model.load_state_dict(llama().state_dict()),
    "assigning load": lambda model: model.load_state_dict(llama().state_dict(), assign=True),
    "data in place": lambda model: keys_of(model).weight.data.mul_(7),
    "one element": lambda model: keys_of(model).weight.data[3, 3].fill_(2),
    "data replaced": lambda model: setattr(keys_of(model).weight, "data", torch.randn(16, 32)),
    "data swapped": swapping_data,
    "transposed": transposing,
    "parameter": lambda m: setattr(keys_of(m), "weight", nn.Parameter(torch.randn(16, 32))),
    "numpy": through_numpy,
    "dtype": lambda model: model.bfloat16(),
    "spec": lambda model: setattr(keys_of(model), "spec", "mxfp8"),
    "prepare": lambda model: qat.prepare(model, "mxfp6"),
    "restore": qat.restore,
    "calibration": lambda model: qat.calibrate(model, [tokens()]),
    "pruning": lambda model: prune.l1_unstructured(keys_of(model), "weight", 0.9),
    "parametrization": lambda model: parametrizations.orthogonal(keys_of(model)),
    "sibling replaced": lambda m: setattr(m.model.layers[0].self_attn, "q_proj", nn.Linear(32, 32)),
    "inner block": through_an_inner_block,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_within_the_block_is_followed(change):
    model, batch = qat.prepare(llama().eval(), "nvfp4"), tokens()
    model.model.layers[0].self_attn.q_proj.weight.data *= 3
    with qat.cached_weights(model):
        before = logits(model, batch)
        CHANGES[change](model)
        after, again = logits(model, batch), logits(model, batch)
    assert_same_bits(after, logits(model, batch))
    assert_same_bits(again, after)
    assert not torch.equal(after, before)


def scale_adapters(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(3)


ADAPTER_CHANGES = {
    "switched": lambda model: model.set_adapter("other"),
    "both on": lambda model: model.base_model.set_adapter(["default", "other"]),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "scaled": scale_adapters,
    "trained": step(fused=True),
    "other merged": lambda model: model.merge_adapter(["other"]),
    "unloaded": lambda model: model.unload(),
}


@pytest.mark.parametrize("change", ADAPTER_CHANGES)
def test_a_change_of_adapters_is_followed(change):
    model, batch = qat.prepare(adapted(llama()), "nvfp4"), tokens()
    with qat.cached_weights(model):
        before = logits(model, batch)
        ADAPTER_CHANGES[change](model)
        after = logits(model, batch)
    assert_same_bits(after, logits(model, batch))
    assert not torch.equal(after, before)


def test_a_stored_weight_amax_is_followed_and_updated():
    spec, x = Spec(weight=Cast.preset("fp8", amax="running")), torch.eye(32)
    layer = qat.prepare(nn.Linear(32, 8, bias=False), spec).eval()
    with qat.cached_weights(layer), torch.no_grad():
        layer(x)
        layer.weight_amax.data.fill_(3)
        assert_same_bits(
            layer(x).T + 0, qat.fake_quant(layer.weight, "fp8", amax=torch.tensor(3.0))
        )
        layer.train()(x)
        layer(x)
    assert layer.weight_amax == torch.tensor(3.0) * 0.99 * 0.99


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "spec",
    [
        *("mxfp4", "fp8", "nvfp4", "fp8_row", "nvfp4_pretrain", Spec(input="fp8")),
        Spec.preset("fp8", amax=2.0),
        Spec.preset("nvfp4", amax="delayed"),
        Spec.preset("nvfp4", hadamard=32),
        Spec.preset("nvfp4", block=(4, 16)),
        Spec.preset("fp8", overflow="nonfinite"),
        Spec("mxfp8", "mxfp4", output="fp8", compute_dtype="fp16"),
        Spec(Cast.preset("mxfp8", rounding="stochastic"), "mxfp4"),
    ],
    ids=str,
)
def test_any_input_gives_the_bits_that_it_does_outside(spec, dtype, calibrated):
    layer, x = qat.prepare(nn.Linear(48, 8, dtype=dtype).eval(), spec), torch.randn(3, 5, 48)
    inputs = [x, x[0], x[0, 0], x[None], x[:, -1:], x.transpose(0, 1), x[:0], x * 0, x * 1e-36]
    inputs += [x.index_fill(1, torch.tensor(2), odd) for odd in (torch.nan, torch.inf, 1e4)]
    if calibrated:
        qat.calibrate(layer, [x.to(dtype)])

    @torch.no_grad()
    def outputs():
        torch.manual_seed(0)
        return [layer(each.to(dtype)) for each in inputs]

    expected = outputs()
    with qat.cached_weights(layer):
        for actual, wanted in zip(outputs(), expected, strict=True):
            assert_same_bits(actual, wanted)
        with torch.no_grad(), pytest.raises(ValueError, match="expected 48 input features"):
            layer(x[..., :32].to(dtype))


def test_a_bias_of_another_dtype_is_converted():
    layer, x = qat.prepare(nn.Linear(32, 8).bfloat16(), "mxfp4"), torch.randn(4, 32).bfloat16()
    layer.bias.data = layer.bias.data.float()
    expected = layer(x)
    with qat.cached_weights(layer), torch.no_grad():
        assert_same_bits(layer(x), expected)


def test_a_subclass_that_makes_its_own_weight_is_followed():
    class Scaled(qat.layers.QuantLinear):
        def effective_weight(self, stored, name="weight"):
            return stored * self.factor

    layer, x = Scaled(32, 8, bias=False, spec="mxfp4"), torch.randn(4, 32)
    with qat.cached_weights(layer), torch.no_grad():
        layer.factor = 1
        before = layer(x)
        layer.factor = 2
        assert_same_bits(layer(x), 2 * before)


def test_other_modes_within_the_block():
    model, x = qat.prepare(mlp(), "mxfp4"), torch.randn(4, 32)

    @torch.no_grad()
    def outputs():
        found = [model(x)]
        for mode in (qat.disabled(model), torch.autocast("cpu"), torch.inference_mode()):
            with mode:
                found.append(model(x))
        return [*found, model(x)]

    expected, grads = outputs(), torch.autograd.grad(model(x).sum(), model.parameters())
    with qat.cached_weights(model):
        found = outputs()
        found += torch.autograd.grad(model(x).sum(), model.parameters())
        assert qat.verify(model, x).ok
    for actual, wanted in zip(found, [*expected, *grads], strict=True):
        assert_same_bits(actual, wanted)


def test_stochastic_and_observed_casts_run_at_each_call():
    layer = qat.prepare(nn.Linear(32, 8), Spec(weight=Cast.preset("mxfp4", rounding="stochastic")))
    x, seen = torch.randn(4, 32), []
    with qat.cached_weights(layer), torch.no_grad():
        assert not torch.equal(layer(x), layer(x))
        layer.spec = Spec(weight="mxfp4")
        layer(x)
        with next(iter(layer.quantizers)).observed(lambda *_: seen.append(1)):
            layer(x), layer(x)
    assert len(seen) == 2


@pytest.mark.parametrize("how", ["compile", "make_fx"])
def test_a_graph_holds_no_kept_cast(how):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32)
    with qat.cached_weights(layer), torch.no_grad():
        layer(x)
        if how == "compile":
            graph = torch.compile(layer, backend="aot_eager", fullgraph=True)
        else:
            graph = make_fx(layer)(x)
        graph(x)
        layer.weight.data.mul_(3)
        assert_same_bits(graph(x), layer(x))


def test_copies_hold_no_cast_and_the_block_frees_its_own():
    layer, x = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32)
    size, keys, used = len(pickle.dumps(layer)), list(layer.state_dict()), []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                used.append(weakref.ref(args[1]))
            return func(*args, **(kwargs or {}))

    with qat.cached_weights(layer), torch.no_grad():
        with qat.cached_weights(layer), Spy():
            layer(x)
        assert used[0]() is not None
        assert list(layer.state_dict()) == keys
        assert len(pickle.dumps(layer)) < size + layer.weight.nbytes / 2
        torch.save(layer, io.BytesIO())
        assert copy.deepcopy(layer).weight_cache is None
    gc.collect()
    assert used[0]() is None


@pytest.mark.parametrize("how", ["spec", "adapter", "shared memory", "error"])
def test_the_block_leaves_no_mark_on_a_weight(how):
    model, batch = qat.prepare(adapted(llama()), "nvfp4"), tokens()
    attention = model.base_model.model.model.layers[0].self_attn
    if how == "shared memory":
        attention.v_proj.share_memory()
    with qat.cached_weights(model):
        if how == "error":
            with torch.no_grad(), pytest.raises(TypeError, match="one dtype"):
                attention.k_proj(torch.ones(32).double())
        else:
            logits(model, batch)
        if how == "spec":
            qat.prepare(model, "mxfp4")
        elif how == "adapter":
            model.set_adapter("other")
            logits(model, batch)
    assert not any(map(compat.is_copy_on_write, [*model.parameters(), *model.buffers()]))


def test_threads_share_the_casts():
    model, batch = qat.prepare(llama().eval(), "nvfp4"), tokens()
    expected = logits(model, batch)

    def run(_):
        with qat.cached_weights(model):
            return [logits(model, batch) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run, range(8)):
            assert all(torch.equal(result, expected) for result in results)


def test_a_weight_that_is_mapped_from_a_file_is_watched_too(tmp_path):
    llama().save_pretrained(tmp_path)
    model, batch = qat.prepare(type(llama()).from_pretrained(tmp_path), NVFP4_WEIGHTS), tokens()
    with qat.cached_weights(model):
        logits(model, batch)
        assert not operator_counts(lambda: logits(model, batch))
        keys_of(model).weight.data.mul_(7)
        after = logits(model, batch)
    assert_same_bits(after, logits(model, batch))


@pytest.mark.parametrize("kind", ["shared", "aliased", "offloaded", "inference"])
def test_weights_in_other_kinds_of_memory(kind):
    with torch.inference_mode(kind == "inference"):
        layer, x = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32)
    alias = layer.weight.data
    if kind == "shared":
        layer.share_memory()
    elif kind == "aliased":
        alias = alias.numpy()
    elif kind == "offloaded":
        pytest.importorskip("accelerate").cpu_offload(layer, torch.device("cpu"))
    with qat.cached_weights(layer), torch.inference_mode():
        before = layer(x)
        alias *= 3
        after = layer(x)
        assert (layer.weight_cache is None) == (kind == "offloaded")
    with torch.inference_mode():
        assert_same_bits(after, layer(x))
    assert not torch.equal(after, before)


def test_a_write_that_torch_cannot_see_is_an_error():
    model = qat.prepare(mlp(), "mxfp4")
    address = model[2].weight.data_ptr()

    @torch.no_grad()
    def run():
        with qat.cached_weights(model):
            model(torch.randn(4, 32))
            ctypes.c_float.from_address(address).value = 5

    with pytest.raises(RuntimeError, match="a weight of 2 was changed"):
        run()
    with pytest.raises(TypeError, match="must be a torch"), qat.cached_weights("model"):
        pass


def test_rows_that_are_moved_unseen_are_an_error_too():
    layer = qat.prepare(nn.Linear(32, 8), "mxfp4")
    address, flipped = layer.weight.data_ptr(), layer.weight.detach().flip(0)

    @torch.no_grad()
    def run():
        with qat.cached_weights(layer):
            layer(torch.randn(4, 32))
            ctypes.memmove(address, flipped.data_ptr(), flipped.nbytes)

    with pytest.raises(RuntimeError, match="was changed"):
        run()


@torch.no_grad()
def test_a_weight_stays_in_the_array_that_it_came_from():
    array, layer, x = np.ones((8, 32), np.float32), nn.Linear(32, 8, False), torch.ones(32)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    with qat.cached_weights(qat.prepare(layer, "mxfp4")):
        assert layer(x)[0] == 32
        array *= 2
        assert layer(x)[0] == 64
    array *= 2
    assert layer(x)[0] == 128


def test_no_kernel_takes_a_weights_address_while_it_is_being_marked(monkeypatch):
    layer, x, clone = qat.prepare(nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32), torch._lazy_clone
    address, readers = layer.weight.data_ptr(), []

    def clone_while_another_thread_casts(weight):
        second_owner = clone(weight)
        readers.append(threading.Thread(target=qat.fake_quant, args=(weight, "mxfp4")))
        readers[-1].start()
        readers[-1].join(0.3)  # it would have moved the weight by now, if it were let in
        return second_owner

    layer(x)
    monkeypatch.setattr(torch, "_lazy_clone", clone_while_another_thread_casts)
    with qat.cached_weights(layer), torch.no_grad():
        layer(x)
        for reader in readers:
            reader.join()
    assert readers
    assert layer.weight.data_ptr() == address
