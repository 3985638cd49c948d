"""Lightning's strategy for FSDP2, with checkpoints that take no second copy of a rank's share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.futures import Future

from qat_recipes.run import restoring

_FILE_BYTES = 2**30


class _AnyLayout(ModelParallelStrategy):
    """It reads the checkpoints of any layout, or a single file, which may leave weights out."""

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        _check_state(optimizer)
        return super().optimizer_state(optimizer)

    def load_checkpoint(self, checkpoint_path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return restoring.read_checkpoint(Path(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        restoring.restore_weights(self.lightning_module, checkpoint["state_dict"], strict)


class ShardedStrategy(_AnyLayout):
    """It writes Lightning's sharded checkpoints, from where the tensors lie.

    Lightning's own first copies the weights and the optimizer's state to the host.
    """

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return get_model_state_dict(self.model)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        assert self.model is not None
        _check_state(optimizer)
        return get_optimizer_state_dict(self.model, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        write_shards(checkpoint, Path(filepath))


def reading_any_layout(strategy: ModelParallelStrategy) -> ModelParallelStrategy:
    """A user's own strategy, which now reads checkpoints as `ShardedStrategy` does."""
    if (own := type(strategy)) is ModelParallelStrategy:
        strategy.__class__ = _AnyLayout
    elif not isinstance(strategy, _AnyLayout):
        strategy.__class__ = type(own.__name__, (own, _AnyLayout), {})
    return strategy


def write_shards(checkpoint: dict[str, Any], folder: Path) -> None:
    """Write a checkpoint as Lightning lays a sharded one out. Every rank must call this."""
    shards = {"state_dict": checkpoint.pop("state_dict")}
    for number, state in enumerate(checkpoint.pop("optimizer_states", [])):
        shards[f"optimizer_{number}"] = state
    dcp.save(shards, storage_writer=_Writer(folder))
    if torch.distributed.get_rank() == 0:
        torch.save(checkpoint, folder / "meta.pt")


class _Writer(dcp.FileSystemWriter):
    """Several files for each rank, as torch keeps a file's tensors on the host until it ends."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        files, size = [list[Any]()], 0
        for item in plan.items:
            if size > _FILE_BYTES:
                files, size = [*files, []], 0
            files[-1].append(item)
            if data := item.tensor_data:
                size += data.chunk.sizes.numel() * data.properties.dtype.itemsize
        results = []
        for number, items in enumerate(files):
            name = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            part = replace(plan, items=items, storage_data=name)
            results += super().write_data(part, planner).wait()
        done: Future[Any] = Future()
        done.set_result(results)
        return done


def _check_state(optimizer: torch.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        for name, x in state.items():
            # Torch would take it to be the same on all ranks, and save one rank's.
            if isinstance(x, Tensor) and not isinstance(x, DTensor) and x.numel() > 1:
                raise ValueError(
                    f"{type(optimizer).__name__} does not keep {name} in a DTensor, so a "
                    "sharded run cannot save it; use another --optimizer"
                )
