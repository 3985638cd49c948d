"""Showing a module plain tensors in the place of its DTensor parameters.

Clipping and fused optimizers need all parameters on one mesh, so under tensor parallelism even
those that are not split are DTensors. The modules that hold them compute on plain tensors.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from qat._utils import compat
from qat_kernels.functional import is_dtensor


def local(x: Any) -> Tensor:
    """This rank's part of `x`, if it is a DTensor."""
    return x.to_local() if is_dtensor(x) else x


def through_whole(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """What `function` makes of all of the DTensor `x`, placed as `x` is."""
    from torch.distributed.tensor import DTensor

    result = DTensor.from_local(function(x.full_tensor()), x.device_mesh)
    return result.redistribute(placements=x.placements)


def with_summed_gradient(x: Any, mesh: Any) -> Tensor:
    """All of `x`, which each rank holds, for uses that each give a part of its gradient."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    x = x if is_dtensor(x) else DTensor.from_local(x, mesh, [Replicate()])
    return x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def factor_of_shard(factor: Any, weight: Any, dim: int) -> Tensor:
    """What this rank's shard of `weight` needs of a factor that has the weight's `dim`."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, (placement,) = weight.device_mesh, weight.placements
    if not placement.is_shard(dim):
        return with_summed_gradient(factor, mesh)
    factor = factor if is_dtensor(factor) else DTensor.from_local(factor, mesh, [Replicate()])
    return factor.redistribute(placements=[placement]).to_local()


def _local_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return local(output)


class LocalParameters:
    """The hooks by which a module, while it runs, reads plain tensors for some parameters.

    Args:
        mesh: The tensor-parallel mesh.
        names: The parameters, as the path from the module to each one's owner, and its name.
        sums_gradients: Whether the module sees only this rank's heads.
    """

    def __init__(self, mesh: Any, names: list[tuple[str, str]], sums_gradients: bool) -> None:
        self.mesh, self.names, self.sums_gradients = mesh, names, sums_gradients

    def attach(self, module: nn.Module) -> None:
        """Hook `module`. FSDP2 puts its own hook first, so it has gathered them by then."""
        module.register_forward_pre_hook(self._show)
        module.register_forward_hook(self._hide, always_call=True)

    def _show(self, module: nn.Module, _: object) -> None:
        for path, name in self.names:
            owner: Any = module.get_submodule(path)
            x: Any = compat.parameter_table(owner).get(name)
            if x is None and is_parametrized(owner, name):  # as PEFT's experts are for each pass
                compat.set_final_hook(owner.parametrizations[name], __name__, _local_output)
            # A child that FSDP2 shards by itself gets its parameters only when it is called.
            if is_dtensor(x) and x.device_mesh.ndim == 1:
                summed = self.sums_gradients
                vars(owner)[name] = with_summed_gradient(x, self.mesh) if summed else x.to_local()

    def _hide(self, module: nn.Module, *_: object) -> None:
        for path, name in self.names:
            vars(module.get_submodule(path)).pop(name, None)
