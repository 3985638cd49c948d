"""What tensor parallelism splits of a layer's tensors, and which splits keep its casts exact."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from qat._utils import compat
from qat.spec import FORWARD_ROLES, Spec
from qat_kernels.functional import is_dtensor
from qat_kernels.shards import Shard, Split

# On an attention layer that `parallelize` has seen: whether its heads are split.
HEADS = "_qat_heads"
SPLIT_BY_TRANSFORMERS = (
    "transformers' own tensor parallelism (tp_plan=) hides from a layer that its weight is a "
    "shard, so its casts would differ from one device's; load the model without it, and call "
    "qat.distributed.parallelize"
)
# For each role's matrix: which of its dimensions are the weight's rows and the weight's columns,
# and along which its blocks run.
_DIMS = {
    "input": (None, 1, 1),
    "weight": (0, 1, 1),
    "output": (1, None, 1),
    "grad_output": (1, None, 1),
    "input_for_grad_weight": (None, 1, 0),
    "weight_for_grad_input": (0, 1, 0),
    "grad_output_for_grad_weight": (1, None, 0),
}


def split_dim(role: str, weight_dim: int, is_table: bool = False) -> int | None:
    """Which dimension of a role's matrix is split along with `weight_dim`, if any is."""
    # An embedding's output has the columns of its weight, as an input does.
    return _DIMS["input" if is_table and role == "output" else role][weight_dim]


@lru_cache(maxsize=1024)
def why_inexact(spec: Spec, length: int, weight_dim: int, is_table: bool, size: int) -> str | None:
    """Why a layer's casts would change if `weight_dim`, of this `length`, were split; or None."""
    for role, cast in spec.casts.items():
        split = Split(split_dim(role, weight_dim, is_table), length, size)
        if (reason := split.why_inexact(cast, (length, length), _DIMS[role][2])) is not None:
            return f"for {role}={cast}, {reason}"
    return None


def why_heads_inexact(spec: Spec) -> str | None:
    """Why the casts of the attention products would change if the heads were split; or None."""
    for role, cast in spec.casts.items():
        if role in FORWARD_ROLES:
            continue  # those stay within a row
        if isinstance(cast.block, tuple) and cast.block[0] > 1:
            return f"for {role}={cast}, a tile may lie across two heads"
        if (reason := Split(1, 2, 2).why_inexact(cast, (1, 2, 1, 1), 3)) is not None:
            return f"for {role}={cast}, {reason}"
    return None


def refusal(name: str, size: int, reason: str, works: Callable[[int], bool]) -> ValueError:
    """The error for a split over `size` ranks, with the nearest sizes for which `works` holds."""
    below = next((n for n in range(size - 1, 1, -1) if works(n)), None)
    above = next((n for n in range(size + 1, 2 * size + 1) if works(n)), None)
    sizes = " or ".join(str(n) for n in (below, above) if n is not None)
    advice = f"a size of {sizes} would work" if sizes else "only a size of 1 would work"
    return ValueError(f"cannot split {name} over {size} tensor-parallel ranks: {reason}; {advice}")


def check_split(name: str, layer: Any, spec: Spec) -> int:
    """The dimension of the layer's weight that is split. ValueError if `spec` cannot follow it."""
    weight, is_table = layer.weight, isinstance(layer, nn.Embedding)
    # Under FSDP2, the tensor-parallel dimension of the mesh is the last.
    placement = weight.placements[-1] if is_dtensor(weight) else None
    if placement is None or not placement.is_shard():
        raise ValueError(
            f"{name} takes a DTensor, but its weight is not split. Give it ColwiseParallel or "
            "RowwiseParallel, which also take sequence-parallel inputs"
        )
    dim, size = placement.dim % 2, weight.device_mesh.size(weight.device_mesh.ndim - 1)
    facts = spec, weight.shape[dim], dim, is_table
    if (reason := why_inexact(*facts, size)) is not None:
        raise refusal(name, size, reason, lambda n: why_inexact(*facts, n) is None)
    return dim


def check_existing_splits(
    model: nn.Module, specs: Mapping[nn.Module, Spec], attention: Mapping[nn.Module, Spec]
) -> None:
    """Raise ValueError if layers that are split already cannot take these specs."""
    for name, module in model.named_modules():
        is_distributed = module in specs and any(map(is_dtensor, module.parameters(False)))
        if is_distributed and compat.is_tensor_parallel(module):
            if not isinstance(module, nn.Linear | nn.Embedding):
                raise ValueError(f"cannot convert {name}: it is split, and no linear layer")
            check_split(name or "the model", module, specs[module])
        is_split = module in attention and vars(module).get(HEADS)
        if is_split and (reason := why_heads_inexact(attention[module])) is not None:
            raise ValueError(f"cannot split the heads of {name}: {reason}")


def check_not_split_by_transformers(model: nn.Module) -> None:
    """Raise ValueError if transformers has split the model."""
    if any(map(compat.is_split_by_transformers, model.modules())):
        raise ValueError(SPLIT_BY_TRANSFORMERS)


def shard_of_heads(attention: Any, x: Tensor, count: str) -> Shard | None:
    """This rank's shard of `x`, [batch, heads, ...], or None if it has all the heads.

    Args:
        attention: The layer in which `x` is cast.
        x: Queries, keys, values or probabilities.
        count: The field of the layer's config that says how many heads `x` has in all.
    """
    if (mesh := split_mesh(attention)) is None:
        return None
    heads, size, is_split = x.shape[1], mesh.size(), vars(attention).get(HEADS)
    if is_split is None:  # torch's styles, given by hand, may or may not gather the heads
        total = getattr(attention.config, count, None) or attention.config.num_attention_heads
        if total not in (heads, heads * size):
            raise ValueError(
                f"{type(attention).__name__} has {heads} of {total} heads on each of {size} "
                "ranks, so it cannot be told which; split it with qat.distributed.parallelize"
            )
        is_split = heads != total
    return Shard((Split.on(mesh, 1, heads * size),)) if is_split else None


def split_mesh(parent: nn.Module) -> Any:
    """The mesh over which the linear children of `parent` are split now, or None."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    layers = (getattr(child, "base_layer", child) for child in parent.children())
    layer: Any = next(filter(compat.is_tensor_parallel, layers), None)
    # Smoothing and GPTQ give a layer its whole weight for a while.
    if layer is None or (mesh := getattr(layer.weight, "device_mesh", None)) is None:
        return None
    return mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]
