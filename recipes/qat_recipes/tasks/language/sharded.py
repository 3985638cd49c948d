"""Language models that are built empty and sharded, so that no rank ever holds a whole one."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.module import register_module_parameter_registration_hook

from qat.distributed import load_weights
from qat_recipes.tasks.language import loading

Shard = Callable[..., nn.Module]


def load(
    name: str, shard: Shard, adapt: Callable[[Any], nn.Module], frozen: bool = False
) -> nn.Module | None:
    """The checkpoint's model after `adapt`, computing in fp32. What is frozen stays as stored.

    None if it cannot be read in parts. `frozen` is as in `loading.load_weights`.
    """
    if (opened := loading.open_model(name, frozen)) is None:
        return None
    model, tensors = opened
    made: list[tuple[nn.Module, str, Any]] = []
    with register_module_parameter_registration_hook(lambda *new: made.append(new)):
        model = adapt(model)
    # PEFT draws each adapter's values, and then moves it to its layer's device, which drops them.
    for module, key, parameter in made:
        if not parameter.is_meta:
            setattr(module, key, parameter.requires_grad_(getattr(module, key).requires_grad))
    return load_weights(shard(model, torch.float32), tensors.items(), narrow_frozen=True)


def with_random_weights(build: Callable[[], nn.Module], shard: Shard, device: torch.device) -> Any:
    """The model that `build` gives one process, with the same values.

    Every rank draws all the random numbers, and keeps those of a share of the parameters. The
    others are drawn into one scratch tensor. Then each rank sends its own to all.
    """
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = shard(build())
    numbers, owners, scratch = count(), dict[int, int](), torch.empty(0, dtype=torch.uint8)

    def place(_: nn.Module, __: str, x: Any) -> None:
        nonlocal scratch
        if x.dim() < 2 or id(x) in owners:
            return
        kept.append(x)  # so that its id is not used again
        owners[id(x)] = next(numbers) % dist.get_world_size()
        if owners[id(x)] != dist.get_rank():
            if len(scratch) < x.nbytes:
                scratch = scratch.new_empty(x.nbytes)
            x.data = scratch[: x.nbytes].view(x.dtype).view_as(x)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for key, x in (*drawn.named_parameters(), *drawn.named_buffers()):
            values = x.detach().to(device, copy=True)
            dist.broadcast(values, owners.get(id(x), 0))
            yield key, values

    kept: list[Tensor] = []
    with register_module_parameter_registration_hook(place):
        drawn = build()
    return load_weights(model, tensors())
