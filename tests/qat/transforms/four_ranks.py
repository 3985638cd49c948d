"""What each of four gloo processes runs. `test_sharded` starts them."""

import copy
import threading
import time
import warnings
from functools import cache
from unittest import mock

import psutil
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qat
from qat.transforms import gptq, smooth, solver
from support.gloo import checks_in, run_checks
from support.models import family, llama, mlp, tokens

RANKS = 4
FAMILIES = {"gpt2": "mxfp4", "gemma2": "nvfp4", "mixtral": "nvfp4"}
PLAN = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[: len(shape)])


def blocks_of(model):
    return next(x for x in model.modules() if isinstance(x, nn.ModuleList))


def shard(model, units=None, over=None, **options):
    for unit in (*(blocks_of(model) if units is None else units), model):
        fully_shard(unit, mesh=mesh(RANKS) if over is None else over, **options)
    return model


def whole_state(model):
    state = model.state_dict()
    return {k: x.full_tensor() if isinstance(x, DTensor) else x.clone() for k, x in state.items()}


def assert_holds(model, expected):
    found = whole_state(model)
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def is_sharded(module):
    return all(isinstance(x, DTensor) for x in module.parameters())


def transformed(model, batches, spec):
    """The reports, and the state after each step."""
    reports, states = [smooth(model, batches)], [whole_state(model)]
    qat.calibrate(qat.prepare(model, spec), batches)
    states.append(whole_state(model))
    reports.append(gptq(model, batches))
    return reports, [*states, whole_state(model)]


@cache
def alone(name, spec):
    """A float model, its batches, and what one process makes of them."""
    torch.manual_seed(0)
    wide = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 67}
    model = (llama(**wide) if name == "llama" else family(name)[0]).eval()
    batches = [{"input_ids": tokens(24)["input_ids"]} for _ in range(2)]
    done = copy.deepcopy(model)
    return model, batches, done, *transformed(done, batches, spec)


def assert_matches_one_process(name, spec, split, tolerance=0):
    start, batches, done, reports, states = alone(name, spec)
    model = split(copy.deepcopy(start))
    found_reports, found_states = transformed(model, batches, spec)
    assert found_reports == reports
    assert reports[0]
    assert reports[1].solved
    torch.testing.assert_close(found_states, states, rtol=0, atol=0)
    # The hooks are back, and they read the new shards.
    logits = model(**batches[0]).logits
    torch.testing.assert_close(logits, done(**batches[0]).logits, rtol=0, atol=tolerance)
    logits.sum().backward()
    assert all(x.grad is not None for x in model.parameters())


def check_families_under_fsdp2_match_one_process(rank, _):
    for name, spec in FAMILIES.items():
        assert_matches_one_process(name, spec, shard)


def check_a_model_that_has_run_with_checkpointing_and_offload(rank, _):
    def split(model):
        blocks = blocks_of(model)
        blocks[0] = checkpoint_wrapper(blocks[0])
        shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))
        with torch.no_grad():
            model(**tokens())  # which leaves the root's parameters gathered
        return model

    start, batches, _, _, states = alone("llama", "nvfp4")
    torch.testing.assert_close(
        transformed(split(copy.deepcopy(start)), batches, "nvfp4")[1], states, rtol=0, atol=0
    )


def check_siblings_that_are_sharded_apart_and_replicated(rank, _):
    def split(model):
        return shard(model, [x for x in model.modules() if isinstance(x, nn.Linear)], mesh(2, 2))

    assert_matches_one_process("llama", "nvfp4", split)


def check_tensor_parallelism_alone_and_under_fsdp2(rank, _):
    def parallel(model):
        return qat.distributed.parallelize(model, mesh(2, 2)["tensor"])

    def both(model):
        return qat.distributed.shard(parallel(model), mesh(2, 2)["data"])

    for split in (parallel, both):
        assert_matches_one_process("llama", "nvfp4", split, tolerance=0.05)


def check_torchs_own_styles_on_a_model_that_is_prepared_and_has_run(rank, _):
    plain, batches = copy.deepcopy(alone("llama", "nvfp4")[0]), [tokens()]
    qat.prepare(plain, "nvfp4", kv_cache="fp8")
    model = copy.deepcopy(plain)
    for block in blocks_of(model):
        parallelize_module(block, mesh(2, 2)["tensor"], PLAN)
    shard(model, over=mesh(2, 2)["data"]).train()(**batches[0]).loss.backward()
    for transform in (qat.calibrate, smooth, gptq):
        transform(model, batches), transform(plain, batches)
        assert_holds(model, plain.state_dict())


def check_mixed_precision_holds_for_calibration_alone(rank, _):
    start, batches, _, _, states = alone("llama", "nvfp4")
    model = shard(copy.deepcopy(start), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    torch.testing.assert_close(
        transformed(model, batches, "nvfp4")[1][::2], states[::2], rtol=0, atol=0
    )
    plain, x = qat.prepare(mlp(), "fp8"), torch.randn(8, 32)
    model = shard(copy.deepcopy(plain), [], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    expected = qat.calibrate(plain.bfloat16(), [x.bfloat16()])[2].input_amax
    assert qat.calibrate(model, [x])[2].input_amax == expected


def check_at_most_two_blocks_are_whole(rank, _):
    model, counts = shard(llama(num_hidden_layers=4)), set()
    blocks = blocks_of(model)
    for block in blocks:
        block.mlp.register_forward_hook(
            lambda *_: counts.add(sum(not is_sharded(x) for x in blocks))
        )
    smooth(model, [tokens()])
    qat.calibrate(qat.prepare(model, "nvfp4"), [tokens()])
    assert counts == {1}
    gptq(model, [tokens(), tokens()])
    assert counts == {1, 2}
    assert is_sharded(model)


def check_a_fold_that_fails_is_dropped_in_each_block(rank, _):
    plain, batches = llama(), [tokens()]
    for block in blocks_of(plain):
        norm = block.post_attention_layernorm
        norm.register_forward_hook(lambda _, __, output: output.tanh())
    model = shard(copy.deepcopy(plain))
    found = smooth(model, batches)
    assert found == smooth(plain, batches)
    assert len(found) == 6
    assert_holds(model, plain.state_dict())


def check_forward_may_call_a_registered_method(rank, _):
    plain, batches = mlp(), [torch.randn(16, 32)]
    model = shard(model := copy.deepcopy(plain), [model[0]])
    model.predict = model.forward
    register_fsdp_forward_method(model, "predict")
    assert smooth(model, batches, lambda x: model.predict(x)) == smooth(plain, batches)
    assert torch.equal(model.predict(batches[0]), plain(batches[0]))


def check_ranks_share_the_batches_that_smoothing_measures(rank, _):
    plain, seen = llama(), []
    batches = [{"input_ids": torch.randint(64, (2, 5 + n))} for n in range(7)]
    model = shard(copy.deepcopy(plain))
    model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["input_ids"].shape[1] - 5), with_kwargs=True
    )
    smooth(plain, batches)
    smooth(model, batches)
    assert_holds(model, plain.state_dict())
    assert set(seen) - {0} == {rank, (rank + 4) % 7} - {0}  # all trace the first


def check_batches_that_differ_are_refused(rank, _):
    model, same = shard(qat.prepare(llama(), "nvfp4")), tokens()
    before, other = whole_state(model), copy.deepcopy(same)
    other["input_ids"][1, 5] = rank == 3
    for transform in (smooth, gptq):
        with pytest.raises(ValueError, match="the ranks' batches differ"):
            transform(model, [same, other])
        with pytest.raises(RuntimeError if rank else ValueError, match=r"another rank|is empty"):
            transform(model, [same] if rank else [])
    with pytest.raises(ValueError, match="different numbers of batches"):
        qat.calibrate(model, [same] * (1 + (rank == 2)))
    assert is_sharded(model)
    assert_holds(model, before)


def check_an_error_on_one_rank_reaches_all_and_leaves_the_model_sharded(rank, _):
    model, batch = shard(qat.prepare(llama(), "nvfp4")), tokens()
    before, threads, calls = whole_state(model), threading.active_count(), []

    def fail(*_):
        calls.append(None)
        if rank == 1 and len(calls) == last_call:
            raise KeyError("broken")

    # In the only batch, in the trial of the folds, and in a pass that waits.
    for transform, last_call in ((qat.calibrate, 1), (smooth, 4), (gptq, 2)):  # noqa: B007
        calls.clear()
        with (
            blocks_of(model)[1].mlp.register_forward_pre_hook(fail),
            pytest.raises(KeyError if rank == 1 else RuntimeError, match=r"broken|another rank"),
        ):
            transform(model, [batch])
        assert is_sharded(model)
        assert threading.active_count() == threads
        if transform is not gptq:
            assert_holds(model, before)
    model(**batch).loss.backward()


def check_ranks_that_round_differently_keep_the_first_ones_result(rank, _):
    plain, batches, rounded = qat.prepare(mlp(), "mxfp4"), [torch.randn(64, 32)], solver.rounded
    model = shard(copy.deepcopy(plain), [])
    gptq(plain, batches)

    def own(*arguments):
        result = rounded(*arguments)
        return result._replace(matrix=result.matrix + rank)

    with mock.patch.object(solver, "rounded", own):
        gptq(model, batches)
    assert_holds(model, plain.state_dict())


def check_a_part_of_a_unit(rank, _):
    model, batch = shard(qat.prepare(llama(), "fp8")), tokens()
    with pytest.raises(ValueError, match="part of a larger"):
        smooth(model.model, [batch])
    qat.calibrate(model.model, [batch], lambda batch: model(**batch))
    assert blocks_of(model)[1].mlp.down_proj.input_amax > 0


CHECKS = checks_in(globals())

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    threads = psutil.Process().num_threads()
    for case in (*FAMILIES.items(), ("llama", "nvfp4")):
        alone(*case)  # once for all ranks, as are the imports and the kernels
    # GPTQ's threads outlive `join` for a moment, and a fork then could inherit a lock of MKL's.
    process, deadline = psutil.Process(), time.monotonic() + 10
    while process.num_threads() > threads and time.monotonic() < deadline:
        time.sleep(0.05)
    run_checks(CHECKS, RANKS)
