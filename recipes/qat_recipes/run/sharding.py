"""Splitting a run's models among its ranks, on one device mesh."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

import qat
from qat.model import pretrained_models
from qat_recipes.run.layout import Layout
from qat_recipes.run.trainer import make_trainer
from qat_recipes.tasks import Settings


@dataclass(frozen=True)
class Sharding:
    """What a sharded run gives its task as `shard`.

    Attributes:
        dtype: That of a model which is only to be scored, in 16 bits.
    """

    settings: Settings
    layout: Layout
    dtype: torch.dtype | None = None

    def join(self) -> Any:
        """Lightning's mesh of all the ranks. The first call starts them."""
        return _join(make_trainer(self.settings, logger=False), self.layout)

    def __call__(self, model: nn.Module, param_dtype: torch.dtype | None = None) -> nn.Module:
        """Shard a model, unless it is sharded. Each block is gathered in any `param_dtype`."""
        if is_sharded(model):
            return model
        mesh = self.join()
        if self.layout.tensor_parallel > 1:
            qat.distributed.parallelize(model, mesh["tensor_parallel"])
        policy = MixedPrecisionPolicy(self.dtype or param_dtype, cast_forward_inputs=False)
        options: dict[str, Any] = {"mp_policy": policy}
        if self.settings.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
        qat.distributed.shard(model, mesh["data_parallel"], **options)
        inner = next(iter(pretrained_models(model)), model)
        if inner is not model and hasattr(model, "generate"):
            _generate_as_root(model, inner, torch.device(mesh.device_type))
        return model


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 decides where the model's weights lie."""
    return isinstance(model, FSDPModule)


def state_on_cpu(model: nn.Module) -> dict[str, Any]:
    """The state dict of a model that is no longer needed, in plain tensors."""
    if not is_sharded(model):
        return model.cpu().state_dict()
    state = model.state_dict()
    for key, x in state.items():
        if isinstance(x, Tensor):
            state[key] = (x.full_tensor() if isinstance(x, DTensor) else x).cpu()
    return state


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """All that a sharded model needs of `to`, which would bring offloaded weights back too."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.device != device:
                setattr(module, name, buffer.to(device))


def _generate_as_root(wrapper: nn.Module, inner: nn.Module, device: torch.device) -> None:
    """PEFT's `generate` passes by the root, which gathers the head and moves the inputs.

    Transformers puts those where the first weight is, which for an offloaded one is the CPU.
    """
    register_fsdp_forward_method(wrapper, "generate")
    inner.register_forward_pre_hook(
        lambda _, *inputs: move_data_to_device(inputs, device), with_kwargs=True
    )


def _join(trainer: Trainer, layout: Layout) -> Any:
    """Start the other ranks, unless a launcher has, and return their mesh.

    Lightning would do so only once it has a model, which is too late to build that in parts.
    """
    meshes = _meshes(torch.distributed.group.WORLD)
    if layout not in meshes or not torch.distributed.is_initialized():
        strategy: Any = trainer.strategy
        strategy.connect(LightningModule())
        if strategy.launcher is None:
            strategy.setup_environment()
        else:
            strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
        if (size := strategy.device_mesh["tensor_parallel"].size()) != layout.tensor_parallel:
            raise ValueError(
                f"trainer.strategy splits each layer among {size} devices, and its settings say "
                f"{layout.tensor_parallel}; give tensor_parallel_size in its init_args"
            )
        meshes = _meshes(torch.distributed.group.WORLD)
        meshes[layout] = strategy.device_mesh
    return meshes[layout]


@functools.lru_cache(1)
def _meshes(world: object) -> dict[Layout, Any]:
    """A run's models share one mesh, since each new mesh would open more process groups."""
    return {}
