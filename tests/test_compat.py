"""Other libraries' private names: that they still mean what we need, and stay in `compat`."""

import ast
import inspect

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import qat
from qat._utils import compat
from qat.model import families
from qat.model.swap import own_class
from qat_kernels import compat as kernel_compat
from support import source_files
from support.models import family, llama, mlp


def private_names(tree):
    """Each name with one leading underscore that is read from an object, a module or by string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("qat"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            names = [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
        else:
            continue
        yield from (name for name in names if name[0] == "_" and not name.endswith("__"))


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if getattr(node.value, "id", None) == "self":
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "__setattr__":
            yield from (x.value for x in node.args[1:2] if isinstance(x, ast.Constant))


def test_no_other_module_uses_a_private_name():
    trees = {p: ast.parse(p.read_text()) for p in source_files() if p.name != "compat.py"}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    ours |= {"_replace"}  # a named tuple's public method
    found = {(path.name, n) for path, tree in trees.items() for n in private_names(tree)}
    assert {(file, name) for file, name in found if name not in ours} == set()
    sample = "import a._b\nfrom c import _d\ne._f\ngetattr(g, '_h', None)"
    assert set(private_names(ast.parse(sample))) == {"_b", "_d", "_f", "_h"}


def test_autograd():
    seen, start = [], compat.next_node_number()
    y = torch.ones(2, requires_grad=True) * 2

    def hook(*_):
        seen.append((compat.in_backward(), compat.node_number(compat.running_node())))
        compat.after_backward(lambda: seen.append("after"))

    y.grad_fn.register_prehook(hook)
    y.sum().backward()
    assert seen == [(True, start), "after"]
    assert (compat.in_backward(), compat.running_node()) == (False, None)
    assert checkpoint(lambda _: compat.in_nonreentrant_checkpoint(), y, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        assert not compat.in_nonreentrant_checkpoint()
    assert (compat.view_base(y[1:]) is y, compat.view_base(y)) == (True, None)
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert compat.innermost_function_mode() is mode
    assert compat.is_exporting() is False
    assert compat.write_count(y) + 1 == compat.write_count(y.add_(1))


def test_storage():
    x = torch.ones(4)
    address, alias = x.data_ptr(), x.data
    assert compat.storage_users(x.untyped_storage()) == 2
    assert compat.mark_copy_on_write(x)
    assert (x.sum(), compat.is_copy_on_write(x)) == (4, True)
    alias.mul_(2)
    assert (compat.is_copy_on_write(x), x.data_ptr()) == (False, address)
    assert not compat.mark_copy_on_write(torch.from_numpy(x.numpy()))
    layer = nn.Linear(2, 2)
    layer.register_buffer("held", x)
    assert compat.parameter_table(layer)["weight"] is layer.weight
    assert "weight" not in compat.parameter_table(nn.utils.parametrizations.orthogonal(layer))
    assert compat.buffer_table(layer)["held"] is x
    assert compat.child_table(nn.Sequential(layer)) == {"0": layer}


def test_a_final_hook():
    layer, seen = nn.Linear(2, 2), []
    compat.set_final_hook(layer, "key", hook := lambda *call: seen.append(call[2]))
    assert compat.hooks_of(layer) == (hook,)
    with pytest.raises(RuntimeError):
        layer(torch.ones(3))
    compat.set_final_hook(layer, "key", None)
    layer(torch.ones(2))
    assert seen == [None]


def test_what_records_operators():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.checkpoint import create_selective_checkpoint_contexts
    from torch.utils.flop_counter import FlopCounterMode

    seen, x = [], torch.ones(1)
    note = lambda x: seen.append(compat.is_recording()) or x + 1  # noqa: E731
    with FlopCounterMode(display=False):
        assert (len(compat.dispatch_modes()), compat.is_recording()) == (1, False)
    torch.jit.trace(note, x, check_trace=False)
    torch.func.vmap(note)(x)
    make_fx(note)(x)
    selective = lambda: create_selective_checkpoint_contexts([])  # noqa: E731
    checkpoint(note, x, use_reentrant=False, context_fn=selective)
    assert seen == [True] * 4


def test_fake_tensors():
    with compat.fake_mode():
        x = torch.empty(2**40)
        a, b, ends = torch.empty(8, 16), torch.empty(2, 16, 16), torch.empty(2, dtype=torch.int32)
        assert compat.GROUPED_PRODUCT(a.bfloat16(), b.bfloat16(), ends).shape == (8, 16)
    assert (compat.is_fake(x), x.is_cpu, compat.is_fake(torch.ones(1))) == (True, True, False)
    assert compat.READ_SCALAR(torch.tensor(True)) is True


def test_operators():
    import transformers.integrations.moe  # noqa: F401 (registers its operator)

    for name in compat.PRODUCT_OPERATORS | compat.COPY_OPERATORS:
        assert hasattr(torch.ops.aten, name) or hasattr(torch.ops.transformers, name), name
    x1, x2, grad = torch.randn(5, 2), torch.randn(5, 3), torch.randn(5, 4)
    expected = torch.einsum("bi,bj,bo->oij", x1, x2, grad)
    assert_close(compat.bilinear_weight_gradient(x1, x2, grad), expected)
    with pytest.raises(RuntimeError, match="told you"):
        kernel_compat.assert_on_device(torch.tensor(False), "told you")


def test_a_wrapper_tensor_sees_each_operator_and_what_it_writes():
    seen = []

    class Empty(compat.WrapperTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append((func, compat.written(func, args, kwargs or {})))
            return torch.ones(2)

    x, out = Empty.without_memory((2,), (3,), 1, torch.float32, "cpu"), torch.ones(2)
    assert (x.shape, x.stride(), x.storage_offset()) == ((2,), (3,), 1)
    assert type(x.double()) is torch.Tensor
    torch.neg(x, out=out)
    assert seen == [(compat.CONVERT, []), (torch.ops.aten.neg.out, [out])]
    with pytest.raises(RuntimeError, match="data pointer"):
        x.data_ptr()


def test_what_watches_the_dispatcher():
    class Mode(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    seen = [kernel_compat.dispatcher_is_watched()]
    for watcher in (Mode(), torch.profiler.profile()):
        with watcher:
            seen.append(kernel_compat.dispatcher_is_watched())
    note = lambda x: seen.append(kernel_compat.dispatcher_is_watched()) or x + 1  # noqa: E731
    torch.jit.trace(note, torch.ones(1), check_trace=False)
    torch.func.vmap(note)(torch.ones(1))
    assert seen == [False, True, True, True, True]


def test_when_forward_mode_is_on():
    seen = [kernel_compat.in_forward_mode()]
    with torch.autograd.forward_ad.dual_level():
        seen.append(kernel_compat.in_forward_mode())
    note = lambda x: seen.append(kernel_compat.in_forward_mode()) or x + 1  # noqa: E731
    torch.func.jvp(note, (torch.ones(1),), (torch.ones(1),))
    assert [*seen, kernel_compat.in_forward_mode()] == [False, True, True, False]


def test_which_tensors_are_plain_memory():
    with torch.inference_mode():
        plain = [torch.ones(2), nn.Parameter(torch.ones(2)), torch.ones(2).bfloat16()]
    plain += [torch.ones(2, requires_grad=True) * 2]
    plain += [torch.ones(2, device="cuda")] if torch.cuda.is_available() else []
    assert all(map(kernel_compat.is_plain_memory, plain))
    special = torch.ones(2, device="meta"), torch.ones(2).to_sparse(), (1j * plain[-1]).conj().imag
    assert not any(map(kernel_compat.is_plain_memory, special))


def test_modules():
    events = []

    class Watched(compat.ModuleEvents, nn.Linear):
        def around_move(self, move):
            move()
            events.append(self.weight.dtype)

        def after_load(self, state_dict, prefix, missing):
            events.append(list(missing))

    layer = Watched(2, 2).half()
    layer.load_state_dict({"weight": layer.weight}, strict=False)
    assert events == [torch.float16, ["bias"]]

    layer.register_forward_pre_hook(pytest.fail)
    layer.register_forward_hook(pytest.fail, always_call=True)
    assert compat.pre_hooks(layer) == [pytest.fail]
    compat.remove_hook(layer, pytest.fail)
    layer(torch.ones(2).half())

    assert compat.explicit_padding(nn.Conv2d(1, 1, (2, 3), padding="same")) == [1, 1, 0, 1]
    assert compat.output_padding(nn.ConvTranspose1d(1, 1, 3, 2), torch.ones(1, 4), [10]) == (1,)
    assert compat.compiled_original(torch.compile(layer)) is layer
    assert type(nn.MultiheadAttention(4, 1).out_proj) is compat.OutProjection
    assert own_class(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))) is nn.Linear


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_ddp(mesh):
    ddp, seen = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), []

    def join(*_):
        compat.after_ddp_forward(
            compat.running_ddp(), lambda ddp, y: seen.append((compat.ddp_is_syncing(ddp), len(y)))
        )

    ddp.module.register_forward_pre_hook(join)
    with ddp.no_sync():
        ddp(torch.ones(3, 2))
    ddp(torch.ones(4, 2))
    assert seen == [(False, 3), (True, 4)]
    assert compat.running_ddp() is None


def test_sharding(mesh):
    from torch.distributed._composable import replicate
    from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from qat_kernels.functional import is_dtensor

    model = fully_shard(mlp(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert compat.fsdp_policy(model).param_dtype == torch.bfloat16
    assert (compat.is_fsdp_managed(model[0]), is_dtensor(model[0].weight)) == (True, True)
    for wrapped in (model, replicate(mlp()), replicate_with_fsdp(mlp(), mesh=mesh)):
        assert type(wrapped) is not own_class(wrapped) is nn.Sequential
    assert compat.is_tensor_parallel(parallelize_module(mlp(), mesh, {"0": ColwiseParallel()})[0])


def test_the_tensor_that_a_dtensor_holds(mesh):
    from torch.distributed.tensor import distribute_tensor

    x = distribute_tensor(torch.ones(2), mesh)
    with torch.no_grad():
        assert compat.local_tensor(x) is x.to_local()


def test_the_split_of_transformers(mesh):
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    model = llama()
    layer = model.model.layers[0].mlp.up_proj
    assert not compat.is_split_by_transformers(layer)
    model.tp_plan = plan = {"model.layers.0.mlp.up_proj": "colwise"}
    # Later releases are given the plan, and earlier ones read the model's.
    takes_plan = "tp_plan" in inspect.signature(apply_tensor_parallelism).parameters
    apply_tensor_parallelism(model, mesh, *[plan] * takes_plan)
    assert compat.is_split_by_transformers(layer)
    with pytest.raises(ValueError, match="transformers' own tensor parallelism"):
        qat.prepare(model, "mxfp4")


def test_parallel_hooks_are_set_aside_and_put_back(mesh):
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    class Showing(nn.Linear):
        def forward(self, x):
            seen.append((type(x).__name__, type(self.weight).__name__))
            return x

        show = forward

    seen, x = [], torch.ones(2, 2)
    sharded = fully_shard(Showing(2, 2), mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(sharded, "show")
    split = parallelize_module(Showing(2, 2), mesh, ColwiseParallel())
    for module, call, usual in (
        (sharded, lambda: sharded(x), ("Tensor", "Parameter")),
        (sharded, lambda: sharded.show(x), ("Tensor", "Parameter")),
        (split, lambda: split(x), ("DTensor", "DTensor")),
    ):
        seen.clear()
        with torch.no_grad():
            with compat.without_parallel_hooks(module, also=lambda _: False):
                call()
            call()
        assert seen == [("Tensor", "DTensor"), usual]


def test_accelerate():
    from accelerate import cpu_offload

    layer = cpu_offload(mlp(), torch.device("cpu"))[0]
    assert compat.execution_device(layer) == torch.device("cpu")
    assert getattr(layer, compat.ACCELERATE_FORWARD).__func__ is nn.Linear.forward


def test_transformers_experts():
    import inspect

    from transformers.integrations import moe

    block = family("mixtral")[0].model.layers[0].mlp
    assert compat.has_experts_interface(block.experts)
    assert families.behaviour_of(block.gate, type(block.gate)).__name__ == "RouterLayer"
    x = torch.randn(3, 8)
    assert_close(
        compat.expert_activation(block.experts, x), nn.functional.silu(x[:, :4]) * x[:, 4:]
    )
    # Whichever optional features this release has, they go by the names that we look for.
    source = inspect.getsource(moe)
    for idea, names in (
        ("expert_parallel", ["_is_expert_parallel"]),
        ("expert_norm", ["has_post_expert_norm", "_apply_post_expert_norm"]),
    ):
        assert all(f"self.{name}" in source for name in names) or idea not in source


def test_transformers_attention_and_saving(tmp_path, monkeypatch):
    model = llama(tie_word_embeddings=True)
    attention = model.model.layers[0].self_attn
    assert compat.uses_attention_interface(attention)
    assert [x for x in model.model.layers[0].modules() if compat.updates_cache(x)] == [attention]
    assert compat.eager_attention_of(attention).__name__ == "eager_attention_forward"
    compat.set_attention_implementation(model.config, "ours")
    assert compat.attention_implementation(attention.config) == "ours"
    assert compat.tied_weight_keys(model) == {"lm_head.weight": "model.embed_tokens.weight"}
    assert (
        getattr(model, compat.RESIZED_HEAD)(
            old_lm_head=model.lm_head, new_num_tokens=3
        ).out_features
        == 3
    )


def test_tensors_take_the_names_of_a_models_own_checkpoint(tmp_path):
    built, _ = family("mixtral")
    built.save_pretrained(tmp_path, save_original_format=False)
    loaded = type(built).from_pretrained(tmp_path)
    assert (compat.was_loaded(built), compat.was_loaded(loaded)) == (False, True)
    stack = {"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 1, 1)}
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in compat.as_in_checkpoint(
        built, stack
    )
    assert list(compat.as_in_checkpoint(built, stack, only_rename=True)) == [
        "model.layers.0.block_sparse_moe.experts.down_proj"
    ]
    assert compat.as_in_checkpoint(built, stack, loaded).keys() == stack.keys()


def test_the_onnx_exporters_flag():
    class Asking(nn.Module):
        def forward(self, x):
            return x + compat.is_exporting_onnx()

    x = torch.zeros(())
    assert torch.export.export(Asking(), (x,)).module()(x) == 0
    assert torch.onnx.export(Asking().eval(), (x,))(x)[0] == 1


def test_class_paths():
    import pkgutil

    for path in (
        *families.LAYERS_BY_CLASS_PATH,
        families.LORA_CLASS_PATH,
        families.PARAMETER_LORA_CLASS_PATH,
    ):
        cls = pkgutil.resolve_name(path)
        assert f"{cls.__module__}.{cls.__qualname__}" == path


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_peft(options):
    import peft

    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], **options))
    assert compat.is_plain_lora(model.base_model.model[0]) == (not options)


def test_a_module_can_skip_an_entry_of_a_state_dict():
    class Skipping(compat.SkipsEntry):
        skipped_entry = "a.note"

    state = {"0.a.note": torch.ones(())}
    nn.Sequential(Skipping()).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Unexpected.*0\.a\.note"):
        nn.Sequential(nn.Identity()).load_state_dict(state)


def test_lightning():
    from lightning.pytorch import LightningModule

    class Late(LightningModule):
        def configure_model(self):
            pass

    assert compat.overrides_hook(Late(), "configure_model")
    assert not compat.overrides_hook(LightningModule(), "configure_model")
