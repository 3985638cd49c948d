"""What each rank runs for `test_tensor_parallel`. A check named `square` has four."""

import copy
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat.distributed import parallelize
from qat.ops.quantizer import Quantizer
from qat_kernels import functional
from support import architectures, assert_same_bits
from support.gloo import checks_in, run_checks
from support.models import llama, tokens

STOCHASTIC = {"rounding": "stochastic"}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def pair():
    return init_device_mesh("cpu", (2,))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def uneven(*shape):
    """Values whose rows and columns differ so much that no shard has the amax of another."""
    return torch.randn(shape) * torch.randn(shape[-1]).exp() * torch.randn(*shape[:-1], 1).exp()


@contextmanager
def recorded():
    """Each cast that a quantizer makes, with its role and its shard."""
    casts, original = [], Quantizer.values

    def values(self, *arguments):
        casts.append((self.role, self.shard, original(self, *arguments)))
        return casts[-1][2]

    with mock.patch.object(Quantizer, "values", values):
        yield casts


def assert_same_casts(actual, expected, note, skipped=()):
    assert len(actual) == len(expected) > 0, note
    for (role, shard, part), (_, _, full) in zip(actual, expected, strict=True):
        (split,) = shard.splits
        if split.dim is not None:
            full = full.narrow(split.dim, split.rank * split.chunk, part.shape[split.dim])
        if role not in skipped:
            assert_same_bits(part, full, f"{note}, {role}")


def assert_same_gradients(actual, expected, note="", tolerance=1e-4):
    for (name, x), wanted in zip(actual.named_parameters(), expected.parameters(), strict=True):
        assert (x.grad is None) == (wanted.grad is None), (note, name)
        if x.grad is not None:
            assert x.grad.placements == x.placements, (note, name)
            error = (whole(x.grad) - wanted.grad).norm()
            assert error <= tolerance * wanted.grad.norm() + 1e-7, (note, name, error)


def assert_same_amax(actual, expected):
    layers = (qat.quantized_layers(model).values() for model in (actual, expected))
    for layer, wanted in zip(*layers, strict=True):
        assert_close(layer.amax_buffers, wanted.amax_buffers)


def every_role(cast, **more):
    return Spec(cast, cast, cast, **more)


SPECS = [
    *map(Spec.preset, ("mxfp4", "nvfp4", "fp8", "fp8_row", "mxfp4_rotated", "int4_weights")),
    *map(Spec.preset, ("fp8_pretrain", "nvfp4_pretrain")),
    every_role(Cast.preset("fp8", amax="delayed", gradient="clipped", **STOCHASTIC)),
    every_role(Cast.preset("fp8_row", hadamard=16, **STOCHASTIC)),
    every_role(Cast("e2m1", (16, 32), "e8m0", "stochastic", gradient="clipped")),
    every_role(Cast("e2m1", "tensor", "e4m3fn")),
    Spec("mxfp8", "mxfp8", output=Cast.preset("nvfp4", amax="running", **STOCHASTIC)),
    Spec(weight="mxfp4", output="fp8_row"),
    Spec(weight="mxfp4", output=qat.wire.PaddedFP8Rowwise()),
]


def check_each_cast_of_a_linear_layer_has_the_bits_of_one_device(rank, _):
    mesh = pair()
    styles = ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate())
    for number, (spec, style) in enumerate(product(SPECS, styles)):
        torch.manual_seed(number)
        note, layer = f"{spec} under {style}", nn.Linear(64, 128)
        layer.weight.data = uneven(128, 64)
        split = copy.deepcopy(layer)
        if number % 4 < 2:
            parallelize_module(qat.prepare(split, spec), mesh, style)
        else:
            qat.prepare(parallelize_module(split, mesh, style), spec)
        qat.prepare(layer, spec)
        for step, scale in enumerate((1, 3, 2)):
            torch.manual_seed(step)
            x, grad, results = uneven(2, 20, 64) * scale, uneven(2, 20, 128), []
            # The second rank's generator differs, and the first's seeds are taken.
            for model, seed in ((split, rank), (layer, 0)):
                torch.manual_seed(seed)
                given = x.clone().requires_grad_()
                with recorded() as casts:
                    (output := model.train(step < 2)(given)).backward(grad)
                results.append((casts, output, given.grad))
            (casts, *actual), (expected_casts, *expected) = results
            # A sum in another order may round to a neighbour.
            is_summed = isinstance(style, RowwiseParallel)
            assert_same_casts(casts, expected_casts, note, ("output",) if is_summed else ())
            for found, wanted in zip(actual, expected, strict=True):
                assert torch.isclose(found, wanted, 1e-4, 1e-3).float().mean() > 0.995, note
        assert_same_gradients(split, layer, note)
        assert_same_amax(split, layer)


def check_an_embedding_has_the_bits_of_one_device(rank, _):
    mesh = pair()
    styles = ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate())
    casts = "nvfp4", "fp8_row", Cast.preset("mxfp4", gradient="clipped", **STOCHASTIC)
    for cast, style, output in product(casts, styles, (None, "fp8_row")):
        table, indices, grad = nn.Embedding(37, 64), torch.randint(37, (3, 9)), uneven(3, 9, 64)
        table.weight.data = uneven(37, 64)
        qat.prepare(table, Spec(weight=cast, output=output))
        split, outputs = parallelize_module(copy.deepcopy(table), mesh, style), []
        for model in (split, table):
            torch.manual_seed(1)
            outputs.append(model(indices) + 0.0)  # a sum over the ranks loses the sign of zero
            outputs[-1].backward(grad)
        assert_same_bits(*outputs, f"{cast} under {style}")
        assert_same_gradients(split, table)


def check_sequence_parallel_inputs(rank, _):
    layers = nn.LayerNorm(64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)
    model, mesh, x = qat.prepare(nn.Sequential(*layers), "nvfp4"), pair(), uneven(2, 8, 64)
    styles = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    split = parallelize_module(copy.deepcopy(model), mesh, styles)
    actual, expected = split(x.chunk(2, 1)[rank]), model(x)
    assert_close(actual, expected.chunk(2, 1)[rank])
    for output in (actual, expected):
        output.square().sum().backward()
    assert_same_gradients(split[1:], model[1:])
    with pytest.raises(ValueError, match="its weight is not split"):
        parallelize_module(model[1], mesh, SequenceParallel())(x)


def check_a_split_that_cuts_a_block_is_refused(rank, _):
    def split(model):
        return parallelize_module(model, pair(), {"0": RowwiseParallel()})

    with pytest.raises(ValueError, match=r"split 0 over 2 .* cut a block of 32; a size of 3 would"):
        qat.prepare(split(nn.Sequential(nn.Linear(96, 8))), "mxfp4")
    with pytest.raises(ValueError, match="shards of 48 cut a block of 32"):
        split(qat.prepare(nn.Sequential(nn.Linear(96, 8)), "mxfp4"))(torch.ones(2, 48))
    model = qat.prepare(llama(), "mxfp4")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.o_proj"):
        parallelize(model, pair())
    assert not any(isinstance(x, DTensor) for x in model.parameters())


def check_the_split_of_transformers_is_refused(rank, folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    llama(**WIDE).save_pretrained(folder / "llama")
    dist.barrier()
    with mock.patch.dict("os.environ", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2"):
        config = DistributedConfig(tp_size=2)
        model = AutoModelForCausalLM.from_pretrained(folder / "llama", distributed_config=config)
    for options in ({"spec": "fp8"}, {"kv_cache": "fp8"}):
        with pytest.raises(ValueError, match=r"call qat\.distributed\.parallelize"):
            qat.prepare(model, **options)


def check_attention_and_cache_casts_have_the_bits_of_one_device(rank, _):
    mesh = pair()
    by_hand = {f"*.{name}_proj": ColwiseParallel() for name in "qkv"}
    by_hand["*.o_proj"] = RowwiseParallel()
    backward = every_role(Cast.preset("nvfp4", **STOCHASTIC))
    for attention, is_by_hand in (("fp8", True), ("fp8", False), (backward, False)):
        torch.manual_seed(0)
        model, batch = llama(**WIDE, num_hidden_layers=1), tokens()
        split, results = qat.prepare(model, attention=attention, kv_cache="fp8"), []
        split = copy.deepcopy(model)
        if is_by_hand:
            parallelize_module(split.model.layers[0], mesh, by_hand)
        else:
            parallelize(split, mesh)
        for each in (split, model):
            torch.manual_seed(1)
            with recorded() as casts:
                loss = each(**batch).loss
                forward = list(casts)
                loss.backward()
            results.append(forward)
        assert_same_casts(*results, attention)
        assert_same_amax(split, model)
        assert_same_gradients(*(x.model.layers[0].self_attn for x in (split, model)), attention)


FAMILIES = (
    *("qwen3", "gemma3_text", "phi", "phi3", "olmo2", "gpt_neox"),
    *("qwen2_moe", "deepseek_v3", "qwen3_next", "llama4_text"),
)


def check_families_match_one_process(rank, _):
    mesh = pair()
    for name in FAMILIES:
        # In fp64, the order of a sum moves no value across a rounding boundary.
        model = qat.prepare(architectures.build(name).double().train(), "nvfp4_weights")
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
        ids = architectures.batch(name, 8)["input_ids"]
        split = parallelize(copy.deepcopy(model), mesh)
        assert all(x.device_mesh == mesh for x in split.parameters()), name
        dims = {n: x.placements[0].dim for n, x in split.named_parameters() if is_split(x)}
        assert dims == qat.distributed.check_tensor_parallel(model, 2) != {}, name
        outputs = [each(ids, labels=ids, use_cache=False) for each in (split, model)]
        assert type(outputs[0].logits) is torch.Tensor
        assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-4, atol=1e-4, msg=name)
        for output in outputs:
            output.loss.backward()
        assert_same_gradients(split, model, name)


def check_the_ranks_of_a_group_start_each_pass_alike(rank, _):
    model, batch = architectures.build("mixtral", **WIDE).float().train(), tokens()
    parallelize(qat.prepare(model, Spec(weight=Cast.preset("nvfp4", **STOCHASTIC))), pair())
    torch.manual_seed(rank)
    logits = model(**batch).logits.detach()  # the experts are whole, and draw their own seeds
    torch.manual_seed(rank)
    text = model.generate(batch["input_ids"], max_new_tokens=3, do_sample=True)
    for x in (logits, text):
        dist.all_gather(found := [torch.empty_like(x) for _ in range(2)], x)
        assert torch.equal(*found)
    with pytest.raises(ValueError, match="different tokens"):
        model(batch["input_ids"].roll(rank))


def check_block_scales_add_no_collective(rank, _):
    counts = {}
    for spec in (None, "mxfp4", "nvfp4"):
        model = llama(**WIDE, num_hidden_layers=1)
        parallelize(model if spec is None else qat.prepare(model, spec), pair())
        x, block = torch.randn(1, 4, 64, requires_grad=True), model.model.layers[0]
        rotary = model.model.rotary_emb(x, torch.arange(4)[None])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            block(x, position_embeddings=rotary).sum().backward()
        counts[spec] = sum(event.name.startswith("c10d::") for event in profiler.events())
    # Two sums each way. Tensor scales add one for each of four weights, and for two inputs.
    assert counts == {None: 4, "mxfp4": 4, "nvfp4": 10}, counts


def is_split(x):
    return x.placements[0].is_shard()


def with_lora(model, **targets):
    import peft

    targets = targets or {"target_modules": "all-linear"}
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    return peft.get_peft_model(model, config)


def check_lora_matches_one_process(rank, _):
    compare_lora(with_lora(llama(**WIDE)))


def check_lora_on_experts_matches_one_process(rank, _):
    targets = {"target_modules": ["o_proj"], "target_parameters": ["down_proj", "gate_up_proj"]}
    compare_lora(with_lora(architectures.build("mixtral", **WIDE).float(), **targets))


def compare_lora(model):
    batch = tokens()
    split = parallelize(copy.deepcopy(qat.prepare(model, "nvfp4").train()), pair())
    for each in (split, model):
        each(**batch).loss.backward()
        with qat.disabled(each):
            each(**batch).loss.backward()
    assert_same_gradients(split, model)
    for weights in zip(qat.quantized_weights(split), qat.quantized_weights(model), strict=True):
        assert torch.equal(*(weight.pack().to_bytes() for weight in weights))


def check_compact_weights_can_be_split(rank, _):
    model, batch = llama(**WIDE, tie_word_embeddings=True).bfloat16().float(), tokens()
    expected = qat.compact(model.requires_grad_(False), "mxfp4")(**batch).logits
    assert_close(parallelize(model, pair())(**batch).logits, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def check_calibrating_generating_and_exporting(rank, folder):
    from safetensors.torch import load_file

    model = llama(**WIDE, tie_word_embeddings=True)
    split, ids = parallelize(copy.deepcopy(model), pair()), tokens()["input_ids"]
    assert split.lm_head.weight is split.model.embed_tokens.weight
    batch = {"input_ids": ids, "attention_mask": torch.arange(12) >= torch.tensor([[0], [7]])}
    for each in (split, model):
        qat.calibrate(qat.prepare(each, "nvfp4", kv_cache="fp8"), [batch]).eval()
    assert_same_amax(split, model)
    assert str(qat.summary(split)) == str(qat.summary(model))
    assert qat.verify(split, **batch) == qat.verify(model, **batch)
    rows = torch.randn(5, 64)
    assert_same_bits(split.lm_head(rows), model.lm_head(rows))
    with qat.cached_weights(split):
        text = split.generate(**batch, max_new_tokens=4, do_sample=False)
    assert torch.equal(text, model.generate(**batch, max_new_tokens=4, do_sample=False))

    # The order of a sum may have moved the last bit of an amax.
    model.load_state_dict({name: whole(x) for name, x in split.state_dict().items()})
    exports = qat.export(split, folder / "split"), qat.export(model, folder / f"whole-{rank}")
    actual, expected = (load_file(path / "model.safetensors") for path in exports)
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (x, expected[name]))), name


def check_square_fake_quant_of_a_dtensor(rank, _):
    mesh, x = square(), uneven(4, 6, 64)
    casts = (
        *map(Cast.preset, ("mxfp4", "nvfp4", "fp8", "fp8_row")),
        Cast.preset("nvfp4", **STOCHASTIC),
        Cast("e4m3fn", "row", "e8m0", "stochastic", gradient="clipped", **STOCHASTIC),
        Cast("e4m3fn", "tensor", amax=3.0, gradient="clipped"),
    )
    layouts = [Shard(0), Shard(2)], [Shard(1), Shard(0)], [Replicate(), Shard(2)]
    poisoned = x.clone()
    poisoned[0, 0, 0] = -torch.nan
    for cast, placements, values in product(casts, layouts, (x, x.bfloat16(), poisoned)):
        given = distribute_tensor(values, mesh, placements).requires_grad_()
        plain = values.clone().requires_grad_()
        actual, expected = (qat.fake_quant(each, cast, seed=5) for each in (given, plain))
        assert actual.placements == given.placements
        assert_same_bits(actual.full_tensor(), expected, f"{cast} on {placements}")
        for output in (actual.full_tensor(), expected):
            output.sum().backward()
        assert_same_bits(given.grad.full_tensor(), plain.grad)
    with pytest.raises(ValueError, match="shards of 3 cut a block of 32"):
        qat.fake_quant(distribute_tensor(x, mesh, layouts[1]), "mxfp4", dim=1)
    with pytest.raises(ValueError, match="redistribute it first"):
        qat.fake_quant(DTensor.from_local(x, mesh, [Partial(), Replicate()]), "mxfp4")


def check_square_fsdp_and_tensor_parallelism_match_one_process(rank, _):
    mesh = square()
    for spec, has_lora in (("mxfp4", False), ("nvfp4", False), ("nvfp4", True)):
        torch.manual_seed(0)
        model = architectures.build("qwen3", **WIDE, head_dim=16, tie_word_embeddings=True).float()
        model = qat.prepare(with_lora(model) if has_lora else model, spec).train()
        split = parallelize(copy.deepcopy(model), mesh["tp"])
        split.gradient_checkpointing_enable({"use_reentrant": False})
        blocks = [m for m in split.modules() if type(m).__name__.endswith("DecoderLayer")]
        for module in (*blocks, split):
            fully_shard(module, mesh=mesh["dp"])
        optimizers = [torch.optim.AdamW(x.parameters(), 1e-3, fused=True) for x in (split, model)]
        for step in range(2):
            halves = [tokens() for _ in range(2)]
            loss = split(**halves[mesh.get_local_rank("dp")], use_cache=False).loss
            loss.backward()
            # A tensor scale of an input spans one data-parallel rank's batch.
            losses = [model(**half).loss for half in halves]
            (sum(losses) / 2).backward()
            assert_close(loss, losses[mesh.get_local_rank("dp")])
            assert_same_gradients(split, model, (spec, step))
            norms = [
                nn.utils.clip_grad_norm_(x.parameters(), 0.1, foreach=True) for x in (split, model)
            ]
            assert_close(whole(norms[0]), norms[1])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for layer in qat.quantized_layers(split).values():
            for amax in layer.amax_buffers.values():
                dist.all_gather(found := [torch.empty_like(amax) for _ in range(4)], amax)
                assert len({float(x) for x in found}) == 1


CHECKS = checks_in(globals())
# The fused kernels take longer to compile than a check takes to run, so only these use them.
FUSED = ("sequence_parallel_inputs", "lora_matches_one_process")

if __name__ == "__main__":
    import peft  # noqa: F401

    for family in ("llama", *FAMILIES):
        architectures.model_class(family)
    for name, check in CHECKS.items():
        backend = functional.CPU_BACKEND if name in FUSED else "reference"
        with mock.patch.object(functional, "CPU_BACKEND", backend):
            run_checks({name: check}, 4 if name.startswith("square") else 2)
