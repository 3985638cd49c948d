"""Jobs of several ranks on loopback, forked from one process that has done their imports."""

import multiprocessing
import os
import signal
import socket
from unittest import mock

from lightning.pytorch import Callback

from qat_recipes.run import restoring
from support import environment

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "qat_recipes.run.stages", "transformers.models.llama.modeling_llama"]
)


class Fault(Callback):
    """With FAULT set to "rank step kind", that rank dies before the step that follows."""

    def on_train_batch_start(self, trainer, *_, **__):
        *where, kind = os.environ.get("FAULT", "none").split()
        if where == [str(trainer.global_rank), str(trainer.global_step)]:
            if kind == "kill":
                signal.raise_signal(signal.SIGKILL)
            raise MemoryError


def stored_state(checkpoint):
    """The state dict in a checkpoint, sharded or not."""
    return {key: restoring.whole(x) for key, x in restoring.read_weights(checkpoint).items()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def srun(arguments, folder, nodes, tasks=1, before=None, **variables):
    """Each rank's exit status and stderr, from `qat` with the variables that srun would set.

    `before` is called with the rank, in its process. No launcher ends a rank that hangs.
    """
    variables |= {
        "SLURM_NTASKS": nodes * tasks,
        "SLURM_NNODES": nodes,
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    logs, ranks = [folder / f"rank-{rank}.log" for rank in range(nodes * tasks)], []
    for rank, log in enumerate(logs):
        own = {"SLURM_PROCID": rank, "SLURM_NODEID": rank // tasks, "SLURM_LOCALID": rank % tasks}
        given = arguments, environment(**variables, **own), log, before
        ranks.append(_CONTEXT.Process(target=_rank, args=given))
    try:
        with mock.patch.dict(os.environ, environment(OMP_NUM_THREADS=1)):
            for process in ranks:
                process.start()
        for process in ranks:
            process.join(600)
            assert process.exitcode is not None, "a rank hangs"
        return [process.exitcode for process in ranks], [log.read_text() for log in logs]
    finally:
        for process in ranks:
            process.kill()


def _rank(arguments, variables, log, before):
    from qat_recipes.cli import main

    os.environ.update(variables)
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    if before:
        before(int(variables["SLURM_PROCID"]))
    main(arguments)
