"""How a run's ranks divide its model and its batches, and Lightning's strategy for that."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from qat_recipes.run.sharded_checkpoints import ShardedStrategy, reading_any_layout
from qat_recipes.tasks import Settings

_MODEL_PARALLEL = ModelParallelStrategy.__name__


@dataclass(frozen=True)
class Layout:
    """A run's ranks.

    Attributes:
        processes: How many there are, on all nodes.
        tensor_parallel: How many of them split each layer, and so take the same batches.
        is_sharded: Whether the model is under FSDP2.
    """

    processes: int
    tensor_parallel: int
    is_sharded: bool

    @classmethod
    def of(cls, settings: Settings, trainer: Trainer) -> "Layout":
        """That of a trainer which `make_trainer` made of these settings."""
        size = _tensor_parallel_size(settings, trainer.num_devices)
        is_sharded = isinstance(trainer.strategy, ModelParallelStrategy)
        return cls(trainer.num_devices * trainer.num_nodes, size, is_sharded)

    @property
    def data_parallel(self) -> int:
        """How many batches are taken at once."""
        return self.processes // self.tensor_parallel


class DataRank(NamedTuple):
    """This process's place among the data-parallel ranks.

    Attributes:
        number: Which of them it is.
        among: How many they are.
        is_replica: Whether a rank before it takes the same batches, under tensor parallelism.
    """

    number: int
    among: int
    is_replica: bool

    @classmethod
    def of(cls, trainer: Trainer) -> "DataRank":
        """That of a trainer that is running."""
        known: Any = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        among = known.get("num_replicas", 1)
        is_replica = trainer.global_rank % (trainer.world_size // among) != 0
        return cls(known.get("rank", 0), among, is_replica)


def strategy_for(settings: Settings, arguments: dict[str, Any]) -> Any:
    """The strategy of a trainer with these `arguments`, where fsdp2 is a name of our own."""
    given = arguments.get("strategy", "auto")
    needs = ["cpu_offload"] if settings.cpu_offload else []
    needs += ["tensor_parallel"] if settings.tensor_parallel > 1 else []
    if str(given).startswith("fsdp") and given != "fsdp2":
        raise ValueError(f"trainer.strategy for sharding must be fsdp2; got {given!r}")
    if needs and given not in ("auto", "fsdp2"):
        raise ValueError(f"{needs[0]} needs trainer.strategy to be fsdp2, or not given")
    if isinstance(given, ModelParallelStrategy):
        return reading_any_layout(given)
    if not needs and given != "fsdp2":
        return given
    # Only a trainer knows how many devices "auto" stands for.
    placement = {n: arguments[n] for n in ("accelerator", "devices", "num_nodes") if n in arguments}
    trainer = Trainer(**placement, plugins=LightningEnvironment(), logger=False)
    size = settings.tensor_parallel
    if (processes := trainer.num_devices * trainer.num_nodes) % size:
        raise ValueError(
            f"tensor_parallel must divide the number of devices, {processes}; got {size}"
        )
    # The norm of offloaded gradients is summed on the CPU, which NCCL cannot do.
    is_mixed = settings.cpu_offload and trainer.strategy.root_device.type == "cuda"
    backend = "cpu:gloo,cuda:nccl" if is_mixed else None
    return ShardedStrategy(processes // size, size, process_group_backend=backend)


def _tensor_parallel_size(settings: Settings, devices: int) -> int:
    given = settings.trainer.get("strategy")
    if not isinstance(given, dict):
        return settings.tensor_parallel
    is_lightnings = str(given.get("class_path")).rpartition(".")[2] == _MODEL_PARALLEL
    default = "auto" if is_lightnings else 1  # a subclass's is checked against its mesh
    size = (given.get("init_args") or {}).get("tensor_parallel_size", default)
    return devices if size == "auto" else int(size)
