"""Every private name of another library that `qat` uses.

These can change in any release, and several are looked up with a default, so a rename upstream
would change our results and raise nothing. `tests/test_compat.py` exercises each one against the
real library, and fails if a private name appears in any other module.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from qat_kernels import addresses

# ---- torch: autograd


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    """The autograd node whose backward pass this thread is running, or None."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """Each thread numbers the autograd nodes that it makes, in order."""
    return node._sequence_nr()


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def in_nonreentrant_checkpoint() -> bool:
    """Whether this is inside a function that `checkpoint(..., use_reentrant=False)` is running."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def write_count(x: Tensor) -> int:
    """A number that goes up when `x` is changed in place. Inference tensors have none."""
    return x._version


# ---- torch: storage


def mark_copy_on_write(x: Tensor) -> bool:
    """Mark x's storage until its address is next taken. False if torch did not allocate it."""
    try:
        with addresses.lock:
            torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    return True


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


class WrapperTensor(Tensor):
    """A tensor whose operators all go to its `__torch_dispatch__`, and give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_memory(
        cls, size: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        """One that has all that describes a tensor, and no values."""
        x = Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)
        # Or else code that goes round the dispatcher, as `dist.scatter` does, would read address 0.
        torch._C._set_throw_on_mutable_data_ptr(x)
        return x


# ---- torch: operators

# What `Tensor.to` runs, unless it has nothing to do.
CONVERT = torch.ops.aten._to_copy.default


def written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that the operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    declared = operator._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    return [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]


def dispatch_modes() -> list[TorchDispatchMode]:
    """The dispatch modes that this thread is in."""
    return _get_current_dispatch_mode_stack()


def fake_mode() -> Any:
    """A mode in which operators give tensors with a shape and a device, and no values."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_fake(x: Tensor) -> bool:
    """Whether it comes from a `fake_mode`."""
    return isinstance(x, torch._subclasses.FakeTensor)


# The operator behind `item` and `bool`.
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
# The one behind `grouped_mm`.
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default


def is_recording() -> bool:
    """Whether a tracer, `torch.func` or selective checkpointing is following each operator."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or any(
            mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint"
            for mode in dispatch_modes()
        )
    )


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_exporting_onnx() -> bool:
    """When that exporter falls back on the compiler, `torch.onnx.is_in_onnx_export()` is false."""
    if not is_exporting():
        return False
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def innermost_function_mode() -> Any:
    """The `TorchFunctionMode` that this thread entered last, or None."""
    return torch.overrides._get_current_function_mode()


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of, or None."""
    return x._base


# The operators that multiply matrices, besides those with "scaled_dot_product" in their name.
PRODUCT_OPERATORS = frozenset(
    (
        *("mm", "bmm", "mv", "dot", "matmul", "linear", "addmm", "addmv", "addbmm", "baddbmm"),
        *("_addmm_activation", "_trilinear", "_int_mm", "_scaled_mm", "_grouped_mm"),
        *("convolution", "_convolution", "conv_tbc", "mkldnn_rnn_layer", "_cudnn_rnn"),
        *("miopen_rnn", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
        "grouped_mm_fallback",  # transformers' own
    )
)
# The operators that return their argument's values and are not marked as views.
COPY_OPERATORS = frozenset(("_to_copy", "clone", "_unsafe_view"))


def bilinear_weight_gradient(x1: Tensor, x2: Tensor, grad: Tensor) -> Tensor:
    """einsum("bi,bj,bo->oij") by the operator behind `bilinear`, with no [b, i, j] temporary."""
    return torch.ops.aten._trilinear(x1, grad, x2, [1, 3], [2, 3], [1, 2], [0])


# ---- torch: modules

# The class of `nn.MultiheadAttention.out_proj`.
OutProjection = NonDynamicallyQuantizableLinear
# Torch wraps a module by making a subclass of its class, named with one of these prefixes.
WRAPPER_PREFIXES = ("FSDP", "DDP", "Replicate", "Parametrized")
# Other wrappers are modules, which hold the wrapped one under one of these names.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class ModuleEvents(nn.Module):
    """Gives public names to the two methods through which torch replaces a module's buffers."""

    def around_move(self, move: Callable[[], object]) -> None:
        """Call `move`, which carries out `to`, `cuda`, `half`, `to_empty` or the like."""
        move()

    def after_load(self, state_dict: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """Called once `load_state_dict` has set this module's own tensors."""

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.around_move(partial(super()._apply, *args, **kwargs))
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *rest
        )
        self.after_load(state_dict, prefix, missing_keys)


def remove_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Take `hook` off the module's forward pass. Unlike a handle, this needs no state kept."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, held in hooks.items() if held == hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds its parameters. One that a parametrization makes is not there."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds its buffers."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds its children."""
    return module._modules


def set_final_hook(module: nn.Module, key: str, hook: Callable[..., Any] | None) -> None:
    """Put a forward hook that runs after an error too under `key`, or with None take it off."""
    hooks: Any = module._forward_hooks
    always: Any = module._forward_hooks_always_called
    if hook is None:
        hooks.pop(key, None)
        always.pop(key, None)
    else:
        hooks[key], always[key] = hook, True


def pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's forward pre-hooks."""
    return list(module._forward_pre_hooks.values())


def hooks_of(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    """The hooks that run before and after the module's forward pass."""
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values()


def explicit_padding(convolution: Any) -> list[int]:
    """A convolution's padding in the form that `torch.nn.functional.pad` takes."""
    return convolution._reversed_padding_repeated_twice


def output_padding(transposed: Any, x: Tensor, output_size: list[int] | None) -> tuple[int, ...]:
    """What a transposed convolution adds to its output for `x`, to reach any `output_size`."""
    kernel = transposed.kernel_size
    geometry = transposed.stride, transposed.padding, kernel, len(kernel), transposed.dilation
    return tuple(transposed._output_padding(x, output_size, *geometry))


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped to make this one, or None."""
    return module._modules.get("_orig_mod")


# ---- torch: distributed


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward pass is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def after_ddp_forward(ddp: Any, hook: Callable[[Any, Any], None]) -> None:
    """Call `hook(ddp, output)` after each forward pass. Calling this again does nothing.

    Unlike a forward hook, this one also runs after a pass that has begun already.
    """
    if "_post_forward" not in vars(ddp):
        ddp._post_forward = partial(_post_forward_then, hook, ddp)


def _post_forward_then(hook: Callable[[Any, Any], None], ddp: Any, output: Any) -> Any:
    output = type(ddp)._post_forward(ddp, output)
    hook(ddp, output)
    return output


def ddp_is_syncing(ddp: DistributedDataParallel) -> bool:
    """False inside `ddp.no_sync()`."""
    return ddp.require_backward_grad_sync


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP2 shards this module's parameters, as a unit or within one."""
    return getattr(module, "_is_fsdp_managed_module", False)


def fsdp_policy(module: Any) -> Any:
    """The `MixedPrecisionPolicy` of a module that `fully_shard` was called on, or None."""
    return module._get_fsdp_state()._mp_policy if hasattr(module, "_get_fsdp_state") else None


def offloads_to_cpu(module: Any) -> bool:
    """Whether `fully_shard` was called on this module with a `CPUOffloadPolicy`."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    group = module._get_fsdp_state()._fsdp_param_group if fsdp_policy(module) else None
    return group is not None and isinstance(group.offload_policy, CPUOffloadPolicy)


def own_slices(x: Any) -> tuple[slice, ...]:
    """The part of a DTensor that this rank holds, as distributed checkpoints work it out."""
    (chunk,) = x.__create_chunk_list__()
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def local_tensor(x: Tensor) -> Tensor:
    """The tensor that a DTensor holds, of which `to_local` may give a view; or else `x`."""
    return getattr(x, "_local_tensor", x)


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether `parallelize_module` has split this module."""
    return getattr(module, "_distribute_module_applied", False)


def without_parallel_hooks(module: nn.Module, also: Callable[[Any], bool]) -> ExitStack:
    """Until this is closed, torch.distributed's hooks on `module` do nothing.

    The same goes for those that `also` picks, and for what `register_fsdp_forward_method` has put
    around a method.
    """
    undo = ExitStack()
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in hooks.items():
            origin = getattr(hook, "__module__", None) or ""
            if also(hook) or origin.startswith("torch.distributed."):
                undo.callback(hooks.__setitem__, key, hook)
                hooks[key] = lambda *_: None
    for name, method in vars(module).items():
        code = getattr(method, "__code__", None) if inspect.ismethod(method) else None
        if code is not None and code.co_qualname.startswith("register_fsdp_forward_method."):
            undo.callback(vars(module).__setitem__, name, method)
            vars(module)[name] = method.__wrapped__
    return undo


# ---- Accelerate

# It puts its own `forward` on the instance, and keeps the bound original under this name.
ACCELERATE_FORWARD = "_old_forward"


def execution_device(module: nn.Module) -> torch.device | None:
    """Where an offloaded module will run, or None. Meanwhile its weights are meta tensors."""
    return getattr(getattr(module, "_hf_hook", None), "execution_device", None)


# ---- transformers

# The method of a model that makes a new head for a resized vocabulary.
RESIZED_HEAD = "_get_resized_lm_head"


def is_split_by_transformers(module: nn.Module) -> bool:
    """Whether transformers' own tensor parallelism, as from `tp_plan="auto"`, runs this module."""
    return "_is_hooked" in module.__dict__


def has_experts_interface(module: nn.Module) -> bool:
    """Whether `module` holds a mixture's experts stacked, as `use_experts_implementation` asks."""
    names = "has_gate", "is_transposed", "_apply_gate", "down_proj"
    return all(hasattr(module, name) for name in names)


def is_expert_parallel(experts: nn.Module) -> bool:
    """Whether this rank holds only some of the experts."""
    return getattr(experts, "_is_expert_parallel", False)


def expert_activation(experts: Any, x: Tensor) -> Tensor:
    """What the experts do between their two projections."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def expert_output_norm(experts: Any, x: Tensor, expert_ids: Tensor) -> Tensor:
    """The norm that some families apply to each expert's output; otherwise `x`."""
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(x, expert_ids)
    return x


def uses_attention_interface(module: nn.Module) -> bool:
    """Whether the module's forward pass looks its attention function up by name."""
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module)


def updates_cache(module: nn.Module) -> bool:
    """Whether the forward pass of a module that takes a cache adds keys and values to it."""
    return "update" in _names_in_forward(module)


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return () if code is None else code.co_names


def eager_attention_of(layer: nn.Module) -> Any:
    """The plain attention function in the file that defines an attention layer, or None."""
    return getattr(sys.modules[type(layer).forward.__module__], "eager_attention_forward", None)


def attention_implementation(config: Any) -> str:
    """The name of the attention function that layers with this config call."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Change it for this config alone. The usual setter also changes those nested in it."""
    config._attn_implementation_internal = name


def tied_weight_keys(model: Any) -> dict[str, str]:
    """Each weight that the model's class ties to another, with the name of that other."""
    return model.all_tied_weights_keys


def was_loaded(model: Any) -> bool:
    """Whether `from_pretrained` gave the model its weights, and not only its config."""
    return getattr(model, "_weight_conversions", None) is not None


def load_converted(model: Any, tensors: dict[str, Tensor], device: str = "cpu") -> list[str]:
    """Put some of a checkpoint's tensors in a plain model as `from_pretrained` does.

    Returns the keys that they came to. ValueError if one cannot be converted, or does not fit.
    """
    from transformers import conversion_mapping, core_model_loading, modeling_utils
    from transformers.utils import logging

    steps: Any = conversion_mapping.get_model_conversion_mapping(model)
    config = modeling_utils.LoadStateDictConfig(weight_mapping=steps, device_map={"": device})
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        found, _ = core_model_loading.convert_and_load_state_dict_in_model(model, tensors, config)
    finally:
        if had_bars:
            logging.enable_progress_bar()
    for key, *shapes in sorted(found.mismatched_keys):
        raise ValueError(f"{key} is {tuple(shapes[0])} there, and {tuple(shapes[1])} in the model")
    for key in found.conversion_errors:
        raise ValueError(f"{key} cannot be put together from its parts")
    return [key for key in model.state_dict() if key not in found.missing_keys]


def as_in_checkpoint(
    model: Any, tensors: dict[str, Tensor], loaded: Any = None, only_rename: bool = False
) -> dict[str, Tensor]:
    """Undo what transformers does to tensors as it loads them.

    Args:
        model: A plain model of transformers, which needs no weights.
        tensors: Entries of its state dict.
        loaded: A model whose checkpoint to follow. Without one, the family's usual is followed.
        only_rename: Neither split nor merge any tensor.
    """
    from transformers import conversion_mapping, core_model_loading

    if (steps := getattr(loaded, "_weight_conversions", None)) is None:
        usual = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
        steps = [x for x in usual if not isinstance(x, core_model_loading.PrefixChange)]
    stand_in = copy.copy(model)
    stand_in._weight_conversions = [
        x for x in steps if not only_rename or isinstance(x, core_model_loading.WeightRenaming)
    ]
    return core_model_loading.revert_weight_conversion(stand_in, tensors)


# ---- PEFT


def is_plain_lora(layer: Any) -> bool:
    """Whether each adapter of a LoRA layer adds just BA to the weight."""
    return not (layer.lora_variant or any(layer.lora_bias.values()))


# ---- Lightning


class SkipsEntry(ModuleEvents):
    """Lets a strict `load_state_dict` pass over one entry, which any other module refuses.

    Attributes:
        skipped_entry: Its key, after the module's prefix.
    """

    skipped_entry: str

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        state_dict.pop(prefix + self.skipped_entry, None)  # torch has copied the caller's dict
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def overrides_hook(module: Any, name: str) -> bool:
    """Whether a LightningModule has a hook of its own, as Lightning judges that."""
    from lightning.pytorch.utilities.model_helpers import is_overridden

    return is_overridden(name, module)
