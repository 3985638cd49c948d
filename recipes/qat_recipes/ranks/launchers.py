"""What torchrun and Slurm's srun say of a job in the environment."""

import os
from typing import Any, NamedTuple

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)


class Launch(NamedTuple):
    """A job whose processes were all started for it, one for each device."""

    launcher: str
    rank: int
    nodes: int
    devices: int  # on each node

    def placement(self, given: dict[str, Any]) -> dict[str, Any]:
        """The trainer's `devices` and `num_nodes`, with which any that are `given` must agree."""
        devices = given.get("devices", "auto")
        if isinstance(devices, str) and "," in devices:
            devices = [int(index) for index in devices.split(",") if index.strip()]
        devices = self.devices if str(devices) in ("auto", "-1") else devices
        count = len(devices) if isinstance(devices, list) else devices
        nodes = given.get("num_nodes", self.nodes)
        for name, stated, started in (
            ("devices", count, self.devices),
            ("num_nodes", nodes, self.nodes),
        ):
            if str(stated) != str(started):
                raise ValueError(
                    f"trainer.{name} is {given[name]}, but {self.launcher} started {self.devices} "
                    f"process(es) on each of {self.nodes} node(s); leave it out, and start one "
                    "process for each device"
                )
        return {"devices": devices, "num_nodes": nodes}


def launched() -> Launch | None:
    """The job, if torchrun or srun started this process. srun may have started torchrun."""
    if TorchElasticEnvironment.detect():
        launcher, size, nodes = "torchrun", _number("WORLD_SIZE"), _number("GROUP_WORLD_SIZE")
        rank, node, local = map(_number, ("RANK", "GROUP_RANK", "LOCAL_RANK"))
        is_even = _number("LOCAL_WORLD_SIZE") * nodes == size
    elif _is_slurm_task() and (size := _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")) > 1:
        launcher, nodes = "srun", _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
        rank, node, local = map(_number, ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"))
        is_even = size % nodes == 0
    else:
        return None
    if not is_even or (node, local) != divmod(rank, size // nodes):
        flag = "--ntasks-per-node" if launcher == "srun" else "--nproc-per-node"
        raise ValueError(
            f"{launcher} made rank {rank} of {size} process {local} of node {node}, but each of "
            f"the {nodes} nodes must have as many ranks, in a row; give them all one {flag}"
        )
    return Launch(launcher, rank, nodes, size // nodes)


def cluster_environment() -> ClusterEnvironment | None:
    """What Lightning is to use under Slurm. Elsewhere it finds its own.

    Its Slurm plugin would take a batch script for one of the job's ranks, and answer SIGUSR1 with
    a checkpoint of its own outside the run.
    """
    if TorchElasticEnvironment.detect() or "SLURM_NTASKS" not in os.environ:
        return None
    if launched():
        name_first_node()
        os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    return LightningEnvironment()


def name_first_node() -> tuple[str, int]:
    """Where a launched job's ranks meet. Under srun, this sets the variables that torch reads."""
    if "MASTER_ADDR" not in os.environ:
        nodes = _variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
        os.environ["MASTER_ADDR"] = SLURMEnvironment.resolve_root_node_address(nodes)
    if "MASTER_PORT" not in os.environ:  # other jobs, and other steps of this one, may share a node
        number = _number("SLURM_JOB_ID") + 101 * int(os.environ.get("SLURM_STEP_ID", 0))
        os.environ["MASTER_PORT"] = str(15000 + number % 10000)
    return os.environ["MASTER_ADDR"], _number("MASTER_PORT")


def is_main_process() -> bool:
    """False in the other ranks, which are all started with the same command."""
    if launch := launched():
        return launch.rank == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell have the variables of the job's first task too."""
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    is_shell = "SLURM_PTY_PORT" in os.environ
    return {"SLURM_PROCID", "SLURM_NTASKS"} <= os.environ.keys() and not (is_script or is_shell)


def _number(*names: str) -> int:
    return int(_variable(*names))


def _variable(*names: str) -> str:
    for name in names:
        if name in os.environ:
            return os.environ[name]
    raise ValueError(f"the job's launcher has not set the environment variable {names[-1]}")
