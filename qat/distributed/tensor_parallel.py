"""Splitting a Hugging Face model's layers over the ranks of a mesh, with torch's styles."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from qat._utils import compat
from qat.distributed.plans import Plan, Style, linear_in, plan_for
from qat.distributed.split_hooks import (
    MESH,
    SharedInput,
    clone_output,
    sum_key_gradient,
    sync_before_forward,
)
from qat.layers.split_rules import (
    HEADS,
    check_not_split_by_transformers,
    refusal,
    why_heads_inexact,
    why_inexact,
)
from qat.model import families
from qat.model.compacting import slots_of
from qat.model.modes import Model
from qat.ops.compact import CompactTensor, expanded
from qat.ops.local import LocalParameters
from qat.spec import Spec
from qat_kernels.checks import integer
from qat_kernels.functional import is_dtensor


def check_tensor_parallel(model: nn.Module, size: int) -> dict[str, int]:
    """Check that `parallelize` can split a model over `size` ranks, and keep each cast's bits.

    It needs no process group and no weights, so the model may be on the meta device. Prepare the
    model first, or only its heads and widths are checked.

    Args:
        model: A Hugging Face model, or a module that holds one.
        size: The number of tensor-parallel ranks.

    Returns:
        The name of each parameter that would be split, with the dimension. Empty for a size of 1.

    Raises:
        ValueError: The model has no plan, or a split would cut a head, a block, a tile or a
            rotation. The message names the layer and the nearest sizes that would work.
        TypeError: `size` is not an integer.
    """
    if integer("size", size, 1) == 1:
        return {}
    dims = {}
    for module, style in _checked_plan(model, size).layers.items():
        for layer in _split_parts(module, style):
            dims[layer.weight] = style.dim
            dims |= {layer.bias: 0} if style.dim == 0 and layer.bias is not None else {}
    return {name: dims[x] for name, x in model.named_parameters() if x in dims}


def parallelize(model: Model, mesh: Any) -> Model:
    """Split a Hugging Face model's attention and feed-forward layers over a mesh, in place.

    It follows the `base_model_tp_plan` of the config. Embeddings, the head, norms and stacked
    experts stay whole. Every parameter becomes a DTensor on `mesh`, with the first rank's values,
    so that clipping and fused optimizers work. Inputs and outputs stay plain, whole tensors.
    Each pass checks that the ranks of `mesh` have the same tokens, and gives them all the state of
    the first one's random generator.

    Call it on every rank, after adding any adapters, and before `fully_shard` and making an
    optimizer. `qat.prepare` may come before or after it.

    Args:
        model: A Hugging Face model, or a module that holds one. It may be on the meta device.
        mesh: A `DeviceMesh` of one dimension. One of a single rank changes nothing.

    Returns:
        The model.

    Raises:
        ValueError: `check_tensor_parallel` refuses it, it is distributed already, or the mesh has
            more dimensions. The model is then as it was.
    """
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, as mesh['tp'] does; got {mesh}")
    if mesh.size() == 1:
        return model
    check_not_split_by_transformers(model)
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("the model is distributed already; split it once, before fully_shard")
    plan = _checked_plan(model, mesh.size())
    for slot in dict.fromkeys(slots_of(model).values()):
        if isinstance(slot.tensor, CompactTensor):  # it has no memory to scatter from
            slot.put(expanded(slot.tensor.detach()).clone())
    split = set()
    for module, style in plan.layers.items():
        for layer in _split_parts(module, style):
            _split(layer, style, mesh)
            split.add(layer)
    _replicate(model, split, plan, mesh)
    for module in filter(compat.uses_attention_interface, model.modules()):
        vars(module)[HEADS] = False
    for module in plan.attention:
        vars(module)[HEADS] = True
    for module, attention in plan.shared_keys.items():
        module.register_forward_hook(partial(sum_key_gradient, attention))
    for parent, layers in plan.siblings.items():
        SharedInput().attach(parent, list(map(linear_in, layers)))
    for pretrained in families.outermost_pretrained(model):
        vars(pretrained.base_model)[MESH] = mesh
        pretrained.base_model.register_forward_pre_hook(sync_before_forward, with_kwargs=True)
    return model


def _checked_plan(model: nn.Module, size: int) -> Plan:
    plan = plan_for(model)
    if (found := next(_faults(plan, size), None)) is not None:
        module, reason = found
        name = next(name for name, other in model.named_modules() if other is module)
        raise refusal(name, size, reason, lambda n: next(_faults(plan, n), None) is None)
    return plan


def _faults(plan: Plan, size: int) -> Iterator[tuple[nn.Module, str]]:
    """Each module that cannot be split over `size` ranks, with the reason."""
    for attention in plan.attention:
        for heads in _head_counts(attention):
            if heads % size:
                yield attention, f"its heads, {heads} of them, would be cut"
        products = getattr(attention, "qat_attention", None)
        if products is not None and (reason := why_heads_inexact(products.spec)) is not None:
            yield attention, reason
    for module, style in plan.layers.items():
        layer = linear_in(module)
        length = (layer.out_features, layer.in_features)[style.dim]
        if length % size:
            yield module, f"its {length} {('outputs', 'inputs')[style.dim]} do not divide evenly"
        spec = getattr(layer, "spec", Spec())
        if (reason := why_inexact(spec, length, style.dim, False, size)) is not None:
            yield module, reason


def _head_counts(attention: Any) -> Iterator[int]:
    """The heads of queries and of keys. Some models give each layer its own numbers."""
    width = getattr(attention, "head_dim", None)
    for name, count in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        layer = linear_in(getattr(attention, name, None))
        if name == "k_proj" and width and isinstance(layer, nn.Linear):
            yield layer.out_features // width
        elif isinstance(heads := getattr(getattr(attention, "config", None), count, None), int):
            yield heads


def _split_parts(module: Any, style: Style) -> list[Any]:
    """The linear layer, and under LoRA each factor that has the dimension that is split."""
    factors = getattr(module, ("lora_B", "lora_A")[style.dim], {})
    return [linear_in(module), *factors.values()]


def _split(layer: nn.Module, style: Style, mesh: Any) -> None:
    from torch.distributed.tensor import Replicate, parallel

    outside = None if style.is_paired else Replicate()
    buffers = dict(compat.buffer_table(layer))
    if style.dim == 0:
        parallel.parallelize_module(layer, mesh, parallel.ColwiseParallel(output_layouts=outside))
    else:
        parallel.parallelize_module(layer, mesh, parallel.RowwiseParallel(input_layouts=outside))
        layer.register_forward_hook(clone_output)
    # A stored amax stays a plain tensor, as in the layers that are not split.
    for name in filter(lambda name: buffers[name] is not None, buffers):
        setattr(layer, name, getattr(layer, name).to_local())


def _replicate(model: nn.Module, split: set[nn.Module], plan: Plan, mesh: Any) -> None:
    """Make each parameter that is not split a DTensor, which its module reads as a plain one."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    replicas: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    names: dict[nn.Module, list[str]] = {}
    for module in (module for module in model.modules() if module not in split):
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, x in own.items():
            if x not in replicas:
                replica = distribute_tensor(x.detach(), mesh, [Replicate()])
                replicas[x] = nn.Parameter(replica, x.requires_grad)
            module.register_parameter(name, replicas[x])
        names[module] = list(own)
    for module, own_names in names.items():
        read = [("", name) for name in own_names]
        for path, child in module.named_children():
            # A module may read a child's weight and never call it, as those of Mamba do.
            if not (child in plan.of_local_heads or any(True for _ in child.children())):
                read += [(path, name) for name in names.get(child, ())]
        if read:
            LocalParameters(mesh, read, module in plan.of_local_heads).attach(module)
