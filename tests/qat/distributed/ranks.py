"""What each of two gloo processes runs. `test_two_ranks` starts them."""

import copy
import resource
import warnings
from itertools import product
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import qat
from qat import Cast, Spec, fake_quant, wire
from qat.distributed import all_gather, all_to_all, register_ddp_hook
from qat.ops.compact import contents_of
from qat_kernels.cast import CAST_PRESETS
from support.gguf_models import byte_level, tiny
from support.gloo import checks_in, run_checks
from support.models import llama, mlp, tokens

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def of_rank(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * (1 + rank)


def received(x, cast):
    return x if cast is None else cast(x) if isinstance(cast, wire.Codec) else fake_quant(x, cast)


def same_on_both(x):
    both = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(both, x.contiguous())
    return torch.equal(*both)


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in model.modules():
        if isinstance(module, nn.Linear):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


PAIRS = [
    ("mxfp4", None),
    ("nvfp4", "mxfp8"),
    (wire.PaddedFP8Rowwise(row_dim=16), wire.FP8Rowwise(False)),
    (wire.BF16(), wire.MX4()),
]


def check_all_gather_and_its_gradient(rank, _):
    for cast, backward in PAIRS:
        x = of_rank(rank, 3, 50).requires_grad_()
        y = all_gather(x, cast, backward_cast=backward)
        assert torch.equal(y, torch.cat([received(of_rank(r, 3, 50), cast) for r in range(2)]))
        y.backward(of_rank(rank, 6, 50))
        assert torch.equal(
            x.grad, sum(received(of_rank(r, 6, 50).chunk(2)[rank], backward) for r in range(2))
        )
    x = torch.tensor([1.0, 7.0], requires_grad=True)
    all_gather(x, Cast("e2m1", 2, "e8m0", gradient="clipped")).sum().backward()
    assert x.grad.tolist() == [2, 0]


def check_all_to_all_with_uneven_splits_and_its_gradient(rank, _):
    sends = [[1, 4], [0, 3]]
    gets = [sends[0][rank], sends[1][rank]]
    for (cast, backward), given in zip(PAIRS, (gets, None, gets, None), strict=True):
        x = of_rank(rank, sum(sends[rank]), 2, 50).requires_grad_()
        y = all_to_all(
            x, cast, input_splits=sends[rank], output_splits=given, backward_cast=backward
        )
        assert torch.equal(
            y,
            torch.cat(
                [
                    received(of_rank(r, sum(sends[r]), 2, 50).split(sends[r])[rank], cast)
                    for r in range(2)
                ]
            ),
        )
        y.backward(y.detach() / 3)
        assert torch.equal(
            x.grad,
            torch.cat(
                [received(received(piece, cast) / 3, backward) for piece in x.split(sends[rank])]
            ),
        )
    even = all_to_all(of_rank(rank, 128).bfloat16(), "mxfp8")
    assert torch.equal(
        even,
        torch.cat(
            [fake_quant(of_rank(r, 128).bfloat16().chunk(2)[rank], "mxfp8") for r in range(2)]
        ),
    )
    with pytest.raises(ValueError, match="must sum to"):
        all_to_all(torch.ones(3, 32), "mxfp4", input_splits=[1, 1])


def check_the_bytes_that_are_sent(rank, _):
    x = of_rank(rank, 8, 256).requires_grad_()
    with (
        mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter,
        warnings.catch_warnings(action="error"),
    ):
        all_gather(x, "mxfp4")
        all_to_all(x, "mxfp6", backward_cast=wire.PaddedFP8Rowwise()).sum().backward()
        assert [call.args[1].nbytes for call in gather.call_args_list + scatter.call_args_list] == [
            8 * 136,
            8 * 200,
            8 * 264,
        ]
        gather.reset_mock()
        scatter.reset_mock()
        model = DistributedDataParallel(nn.Linear(256, 8, bias=False))
        register_ddp_hook(model, "mxfp8")
        model(x).sum().backward()
        assert [call.args[1].nbytes for call in scatter.call_args_list + gather.call_args_list] == [
            8 * 264,
            4 * 264,
        ]
    with pytest.warns(UserWarning, match="sends 2112 bytes for a tensor that holds 2048"):
        all_gather(x[:, :64], wire.PaddedFP8Rowwise())


def check_the_ddp_hook_converges_and_leaves_the_ranks_identical(rank, _):
    for cast in (Cast.preset("mxfp4", rounding="stochastic"), wire.PaddedFP8Rowwise(False)):
        target, model = (
            nn.Linear(32, 32).requires_grad_(False),
            DistributedDataParallel(mlp(), bucket_cap_mb=0.001),
        )
        register_ddp_hook(model, cast)
        optimizer, x, losses = torch.optim.Adam(model.parameters(), 0.01), of_rank(rank, 16, 32), []
        for _ in range(100):
            optimizer.zero_grad()
            losses.append((model(x) - target(x)).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.02 * losses[0]
        assert all(same_on_both(p.detach()) for p in model.parameters())


def check_the_ddp_hook_averages(rank, _):
    model = DistributedDataParallel(nn.Linear(33, 1, bias=False))
    register_ddp_hook(model, Cast("fp16"))
    model(torch.arange(33.0) * (1 + 2 * rank)).backward()
    assert torch.equal(model.module.weight.grad[0], torch.arange(33.0) * 2)


def check_the_ddp_hook_casts_each_share_and_then_their_mean(rank, _):
    casts = [*CAST_PRESETS, Cast.preset("fp8", amax=2.0), Cast.preset("nvfp4", amax=2.0)]
    casts += [Cast(qat.Format.integer(3), 7), Cast("fp16")]
    codecs = [wire.FP8Rowwise(), wire.PaddedFP8Rowwise(row_dim=16), wire.MX4(), wire.BF16()]
    cases = [(torch.float32, 301), (torch.bfloat16, 256), (torch.float16, 1), (torch.float64, 75)]
    for (dtype, length), cast in product(cases, casts + codecs):
        if dtype == torch.float64 and cast in codecs:
            continue
        layer = nn.Linear(length, 1, bias=False, dtype=dtype)
        model = DistributedDataParallel(layer, gradient_as_bucket_view=length == 301)
        register_ddp_hook(model, cast)
        both = torch.stack([of_rank(r, length).to(dtype) for r in range(2)])
        with warnings.catch_warnings(action="ignore"):  # the smallest shares grow when packed
            model(both[rank]).backward()
        means = []
        for share in nn.functional.pad(both, (0, length % 2)).chunk(2, 1):
            wide = torch.promote_types(dtype, torch.float32)
            total = sum(received(row, cast).to(wide) for row in share)
            means.append(received((total / 2).to(dtype), cast))
        assert torch.equal(layer.weight.grad[0], torch.cat(means)[:length]), (cast, dtype)


def check_equal_pieces_are_each_cast_alone_and_can_be_changed_in_place(rank, _):
    clipping = Cast.preset("nvfp4", block=(2, 16), amax=2.0, gradient="clipped")
    for cast, backward in [*PAIRS, ("fp8", "nvfp4"), (clipping, "fp8"), (None, None)]:
        x = of_rank(rank, 6, 50).requires_grad_()
        y = all_to_all(x, cast, backward_cast=backward)
        theirs = [of_rank(r, 6, 50).chunk(2)[rank] for r in range(2)]
        assert torch.equal(y, torch.cat([received(piece, cast) for piece in theirs]))
        y.mul_(2).backward(of_rank(rank + 2, 6, 50))
        for r, piece in enumerate(x.detach().chunk(2)):
            grad = received(2 * of_rank(r + 2, 6, 50).chunk(2)[rank], backward)
            if cast is clipping:
                (grad,) = torch.autograd.grad(fake_quant(piece.requires_grad_(), cast), piece, grad)
            assert torch.equal(x.grad.chunk(2)[r], grad)
        all_gather(x, cast).mul_(2)
        for shape in ((0,), (0, 32), (2, 0)):
            empty = torch.ones(shape, requires_grad=True)
            (all_gather(empty, cast).sum() + all_to_all(empty, cast).sum()).backward()
            assert empty.grad.shape == shape


def check_amax_buffers_of_another_dtype_are_synced(rank, _):
    model = qat.calibrate(qat.prepare(mlp(), "fp8"), [torch.full((4, 32), 2.0 + rank)])
    model[0].input_amax = model[0].input_amax.bfloat16()
    qat.distributed.sync_amax(model)
    assert model[0].input_amax == 3
    assert all(same_on_both(buffer.float()) for buffer in model.buffers())


def check_the_amax_of_keys_and_values_is_the_maximum(rank, _):
    model = qat.prepare(llama(), kv_cache="fp8")
    alone, batches = copy.deepcopy(model), [tokens(), tokens()]
    DistributedDataParallel(model)(**batches[rank]).loss.backward()
    each = [copy.deepcopy(alone) for _ in batches]
    for single, batch in zip(each, batches, strict=True):
        single(**batch)
    for key, amax in model.state_dict().items():
        if key.endswith("amax"):
            assert amax == max(single.state_dict()[key] for single in each) > 0


def check_two_ranks_match_one_process(rank, _):
    x = of_rank(0, 64, 32)
    wrappers = {
        "ddp": lambda model, spec: DistributedDataParallel(qat.prepare(model, spec)),
        "prepared, then sharded": lambda model, spec: shard(qat.prepare(model, spec)),
        "sharded, then prepared": lambda model, spec: qat.prepare(shard(model), spec),
    }
    for name, wrap in wrappers.items():
        for spec in ("mxfp4", "mxfp8_pretrain"):
            single = mlp()
            parallel = wrap(copy.deepcopy(single), spec)
            qat.prepare(single, spec)(x).square().mean().backward()
            parallel(x.chunk(2)[rank]).square().mean().backward()
            grads = [
                p.grad if name == "ddp" else p.grad.full_tensor() for p in parallel.parameters()
            ]
            assert_close(grads, [p.grad for p in single.parameters()])
    assert isinstance(parallel[0], FSDPModule)
    assert isinstance(qat.restore(parallel)[0], FSDPModule)
    assert_close(parallel(x), qat.restore(single)(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, both):
        return self.always(x) + self.sometimes(x) if both else self.always(x)


def check_stored_amax_is_the_maximum_even_for_a_layer_that_one_rank_skips(rank, _):
    for source in ("running", "delayed"):
        model, spec = Branching(), Spec.preset("fp8_pretrain", amax=source)
        for part in [model] if source == "running" else model.children():
            qat.prepare(part, spec)
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        for _ in range(2):
            (ddp(torch.full((4, 32), 1.0 + 4 * rank), rank == 1).sum() * (1 + 2 * rank)).backward()
            assert all(same_on_both(value) for value in model.state_dict().values())
            assert [
                model.always.input_amax.max(),
                model.sometimes.input_amax.max(),
                model.always.grad_output_for_grad_weight_amax.max(),
            ] == [5, 5, 3]
    sharded = shard(qat.prepare(mlp(), "fp8"), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    sharded(torch.full((4, 32), 1.0 + 4 * rank)).sum().backward()
    assert (sharded[0].input_amax, sharded[0].input_amax.dtype) == (5, torch.float32)
    assert qat.calibrate(sharded, [torch.full((4, 32), 2.0 + rank)])[0].input_amax == 3
    if rank == 0:  # a model of one rank's own starts no collective
        qat.prepare(mlp(), "fp8")(torch.ones(2, 32))


def check_ddp_syncs_layers_built_directly_from_the_first_pass_and_waits_under_no_sync(rank, _):
    for compiled in (False, True):
        layer = qat.layers.QuantLinear(32, 32, spec="fp8")
        ddp = DistributedDataParallel(
            torch.compile(layer, backend="aot_eager") if compiled else layer
        )
        ddp(torch.full((4, 32), 1.0 + rank)).sum().backward()
        assert layer.input_amax == 2
        with ddp.no_sync():
            ddp(torch.full((4, 32), 3.0 + rank)).sum().backward()
        assert layer.input_amax == 3 + rank
        ddp(torch.ones(4, 32)).sum().backward()
        assert layer.input_amax == torch.tensor(4.0) * 0.99


def check_ddp_syncs_a_prepared_model_in_which_one_rank_runs_no_quantized_layer(rank, _):
    for prepares_the_wrapper in (False, True):
        model = Branching()
        if not prepares_the_wrapper:
            qat.prepare(model, None, {"sometimes": "fp8"})
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        if prepares_the_wrapper:
            qat.prepare(ddp, None, {"*.sometimes": "fp8"})
        ddp(torch.full((4, 32), 5.0), rank == 1).sum().backward()
        assert model.sometimes.input_amax == 5


def check_lora_under_fsdp2_has_the_codes_of_the_whole_model(rank, _):
    import peft

    config, batch = peft.LoraConfig(init_lora_weights=False), tokens()
    whole = qat.prepare(peft.get_peft_model(llama(), config), "nvfp4").eval()
    sharded, mesh = copy.deepcopy(whole), init_device_mesh("cpu", (2,))
    for module in (*sharded.base_model.model.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    assert_close(sharded(**batch).logits, whole(**batch).logits)
    for pair in zip(qat.quantized_weights(sharded), qat.quantized_weights(whole), strict=True):
        assert torch.equal(*(weight.pack().to_bytes() for weight in pair))


def check_sharded_and_offloaded_experts_give_the_files_of_the_whole_model(rank, folder):
    whole, tokenizer = qat.prepare(tiny("qwen3_moe"), "mxfp4_weights"), byte_level()
    sharded = shard(copy.deepcopy(whole), offload_policy=CPUOffloadPolicy(pin_memory=False))
    for format in ("compressed-tensors", "gguf", "packed"):
        paths = [
            qat.export(model, folder / name, format, tokenizer=tokenizer)
            for name, model in (("experts", sharded), (f"experts-{rank}", whole))
        ]
        (found,), (expected,) = (list(x.glob("*.gguf")) or x.glob("*.safetensors") for x in paths)
        if format == "gguf":
            assert found.read_bytes() == expected.read_bytes()
        else:
            assert_close(load_file(found), load_file(expected), rtol=0, atol=0)
        dist.barrier()


def check_a_failure_of_the_first_rank_to_export_reaches_the_other(rank, folder):
    model = qat.prepare(mlp(), Spec(weight=Cast.preset("mxfp4", rounding="stochastic")))
    shard(model)
    out, limits = folder / "failing", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # between two gathers
    try:
        with pytest.raises(OSError, match="too large"):
            qat.export(model, out, "packed")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="holds a Hugging Face model"):
        qat.export(model, out)
    with pytest.raises(ValueError, match="ONNX needs a whole model"):
        qat.export(
            shard(qat.prepare(mlp(), "mxfp4")), out, "onnx", example_inputs=torch.ones(2, 32)
        )
    assert not out.exists()
    qat.export(model, out, "packed")
    assert same_on_both(torch.rand(4))  # though only the first rank drew seeds


def check_a_sharded_export_goes_through_the_dtype_that_training_cast(rank, folder):
    whole = qat.calibrate(qat.prepare(llama(), "nvfp4"), [tokens()])
    sharded = shard(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    batch = tokens()
    apart = shard(copy.deepcopy(whole))  # each projection gathers its siblings for the shared scale
    assert_close(apart.eval()(**batch).logits, whole.eval()(**batch).logits)
    for format, file in (
        ("compressed-tensors", "model.safetensors"),
        ("packed", "packed.safetensors"),
    ):
        exports = {
            "sharded": qat.export(sharded, folder / "sharded", format),
            "bf16": qat.export(whole, folder / f"bf16-{rank}", format, dtype=torch.bfloat16),
            "fp32": qat.export(whole, folder / f"fp32-{rank}", format),
        }
        stored = {
            name: {
                k: v.reshape(-1).view(torch.uint8).tolist()
                for k, v in load_file(path / file).items()
            }
            for name, path in exports.items()
        }
        assert stored["sharded"] == stored["bf16"] != stored["fp32"]
        dist.barrier()
    if rank == 0:  # as under DDP
        assert (qat.export(whole, folder / "alone") / "config.json").exists()
    dist.barrier()
    with pytest.raises((ValueError, OSError), match="not an earlier export"):
        qat.export(sharded, folder)


def check_the_amax_of_an_offloaded_layer_lies_where_it_computes(rank, _):
    model = shard(mlp(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    # The meta device stands for a GPU.
    with mock.patch.object(type(model[0].weight.device_mesh), "device_type", "meta"):
        qat.prepare(model, "fp8")
    assert (model[0].weight.device.type, model[0].input_amax.device.type) == ("cpu", "meta")


def check_chunked_losses_of_a_model_that_reshards_its_head(rank, _):
    whole, batch = llama(tie_word_embeddings=True), tokens()
    sharded = qat.distributed.shard(copy.deepcopy(whole), reshard_after_forward=True)
    for model in (sharded, whole):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _step in range(2):
            optimizer.zero_grad()
            qat.distillation.next_token_losses(model, batch).losses.mean().backward()
            optimizer.step()
    assert_close([x.full_tensor() for x in sharded.parameters()], list(whole.parameters()))


def check_compact_weights_stay_small_under_ddp(rank, _):
    model = nn.Sequential(qat.compact(mlp().requires_grad_(False), "nvfp4"), nn.Linear(32, 4))
    wrapped = DistributedDataParallel(model)
    wrapped(of_rank(rank, 4, 32)).sum().backward()
    assert same_on_both(model[1].weight.grad)
    first, second = model[0][0].weight, model[0][2].weight
    dist.broadcast(first.view(-1), 0)  # as DDP does with a weight that fills a bucket
    assert contents_of(first)
    assert contents_of(second)
    other = qat.compact(nn.Embedding.from_pretrained(of_rank(rank, 8, 32)), "mxfp4").weight
    dist.broadcast(other, 0)
    assert torch.equal(other, fake_quant(of_rank(0, 8, 32), "mxfp4"))


def check_compact_weights_can_be_sharded(rank, _):
    model, x = qat.compact(mlp().requires_grad_(False), "nvfp4"), of_rank(rank, 4, 32)
    wanted = model(x)
    assert torch.equal(fully_shard(model, mesh=init_device_mesh("cpu", (2,)))(x), wanted)


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run_checks(CHECKS, 2)
