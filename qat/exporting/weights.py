"""A model's tensors as training saw them: whole, in the dtype that was cast, and packed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qat.layers.base import QuantLayer, WeightPart
from qat.model.calibrate import evaluating
from qat.model.prepare import check_model
from qat_kernels import Packed, pack


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP's and the compiler's wrappers."""
    check_model(model)
    inner = (
        model.module
        if isinstance(model, DistributedDataParallel)
        else model._modules.get("_orig_mod")
    )
    return model if inner is None else unwrapped(inner)


class Weights:
    """Reads tensors one at a time. Under FSDP2 each read is a collective."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype; got {dtype!r}")
        self._dtypes: dict[nn.Module, torch.dtype | None] = dict.fromkeys(model.modules(), dtype)
        for module in model.modules():
            if hasattr(module, "_get_fsdp_state"):
                sharded: Any = module
                sharded.reshard()
                policy = sharded._get_fsdp_state()._mp_policy
                self._dtypes |= dict.fromkeys(module.modules(), dtype or policy.param_dtype)
        self.is_sharded = any(hasattr(weight, "full_tensor") for weight in model.parameters())
        self.state = model.state_dict(keep_vars=True)
        if on_meta := [name for name, x in self.state.items() if getattr(x, "is_meta", False)]:
            raise ValueError(
                f"{on_meta[0]} is on the meta device or offloaded, so it has no values to write"
            )

    def stored(self, key: str) -> Tensor:
        """An entry of the state dict, whole and in memory of its own."""
        if not isinstance(self.state[key], Tensor):
            raise TypeError(
                f"{key} in the state dict is not a tensor, so safetensors cannot hold it"
            )
        return _whole(self.state[key]).to("cpu", copy=True, memory_format=torch.contiguous_format)

    def packed(self, layer: QuantLayer) -> Iterator[tuple[WeightPart, Packed]]:
        """Each of the layer's weights, cast as the layer casts it in evaluation."""
        group = layer.amax_group()
        shared = layer.joint_amax(*map(self._matrix, group)) if group else None
        name, whole = None, torch.empty(0)
        for part in layer.weight_parts():
            if part.name != name:
                name, whole = part.name, self._as_cast(layer, part.name)
            matrix = part.matrix(whole)
            with evaluating(layer):
                caster = layer.casters(part.site, part.member, shared)("weight", 0)
            assert caster.cast is not None
            seed, amax = caster.draw(matrix)
            yield part, pack(matrix, caster.cast, seed=seed, amax=amax).to("cpu")

    def _matrix(self, peer: tuple[QuantLayer, WeightPart]) -> Tensor:
        layer, part = peer
        return part.matrix(self._as_cast(layer, part.name))

    def _as_cast(self, layer: QuantLayer, name: str) -> Tensor:
        whole = _whole(getattr(layer, name))
        return whole.to(self._dtypes[layer] or whole.dtype)


def _whole(x: Any) -> Tensor:
    return x.detach().full_tensor() if hasattr(x, "full_tensor") else x.detach()
