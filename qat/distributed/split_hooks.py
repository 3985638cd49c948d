"""The hooks that `parallelize` adds to those of torch's styles."""

from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.distributed.peers import Peers
from qat.layers.split_rules import split_mesh
from qat.model.batches import mesh_device
from qat.ops.local import with_summed_gradient
from qat_kernels.functional import is_dtensor

# The attribute in which `sync_before_forward` finds its module's mesh.
MESH = "_qat_tensor_parallel_mesh"


def sync_before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Check that the ranks have the same tokens, and give them the first rank's generator.

    Otherwise dropout, sampling and the stochastic casts of whole layers would differ among them.
    """
    torch.compiler.disable(_sync_before_forward)(model, kwargs.get("input_ids", args[:1]))


def _sync_before_forward(model: nn.Module, tokens: object) -> None:
    device: Any = mesh_device(model)
    peers = Peers([vars(model)[MESH]], device)
    peers.agree(tokens, "the ranks of a tensor-parallel group were given different tokens")
    generator = torch if device.type == "cpu" else torch.get_device_module(device)
    peers.take_first(state := generator.get_rng_state().to(device))
    generator.set_rng_state(state.cpu())


class SharedInput:
    """Gives sibling layers one DTensor for an input, so that its gradient is summed only once."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Tensor, Tensor]] | None = None

    def attach(self, parent: nn.Module, layers: list[nn.Module]) -> None:
        """Hook the `layers` whose outputs are split, and the `parent` that calls them."""
        parent.register_forward_pre_hook(self._start)
        parent.register_forward_hook(self._end, always_call=True)
        for layer in layers:
            layer.register_forward_pre_hook(self._enter, prepend=True)

    # Inside activation checkpointing, the compiler refuses to change this state.
    def _start(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._kept = {} if torch.is_grad_enabled() else None

    def _end(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._kept = None

    def _enter(self, layer: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        from torch.distributed.tensor import DTensor

        if torch.compiler.is_compiling() or self._kept is None or not is_dtensor(layer.weight):
            return None
        (x,) = args
        if (key := (id(x), compat.write_count(x))) not in self._kept:
            # While `x` is held, no other tensor can get its id.
            self._kept[key] = x, DTensor.from_local(x, layer.weight.device_mesh)
        return self._kept[key][1:]


def clone_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
    """Autograd forbids changing a DTensor's part in place, which Llama 4 does to a layer's sum."""
    return output.clone() if output.requires_grad else output


def sum_key_gradient(attention: Any, _: nn.Module, __: object, output: Tensor) -> Tensor:
    """Each rank's heads give a part of the gradient of the rotary key, which they all read."""
    if (mesh := split_mesh(attention)) is None:
        return output
    width = attention.config.qk_rope_head_dim
    latent, key = output.split([output.shape[-1] - width, width], -1)
    return torch.cat([latent, with_summed_gradient(key, mesh)], -1)
