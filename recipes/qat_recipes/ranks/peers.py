"""What the ranks tell each other outside training.

They use a gloo group of their own. It needs no device, so it is there before any setting is read,
and it has no timeout to speak of, so one rank can work for hours while the others wait.
"""

import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import distributed as dist

from qat_recipes.ranks.launchers import launched, name_first_node
from qat_recipes.ranks.watch import Ring, end_with

T = TypeVar("T")

# The process that has Lightning start the others of its node.
_PARENT = "QAT_PARENT_PID"
_TO_MEET, _TO_WAIT = timedelta(minutes=15), timedelta(days=365)

_group: Any = None  # None in a single process, and while the first rank works alone
_store: Any = None  # the first rank serves it for as long as it is held
_ring: Ring | None = None
_in_command = False
_meetings = itertools.count()


@contextmanager
def together() -> Iterator[None]:
    """A command's block. If it fails or is killed on one rank, every rank ends with an error."""
    global _group, _ring, _in_command
    launch, done, _in_command = launched(), threading.Event(), True
    if launch and launch.launcher == "torchrun":
        end_with(os.getppid(), done)
    elif parent := os.environ.pop(_PARENT, None):
        end_with(int(parent), done)
    try:
        if launch:
            _meet(launch.rank, launch.nodes * launch.devices, *name_first_node())
        yield
    except BaseException as error:
        if _ring:
            _ring.fail(error)
        raise
    else:
        done.set()
        if _ring:
            _ring.finish()
    finally:
        done.set()
        _group, _ring, _in_command = None, None, False


def start(trainer: Trainer) -> None:
    """Have Lightning start the other ranks, unless a launcher has, and meet them."""
    if trainer.world_size == 1:
        return
    strategy: Any = trainer.strategy
    cluster = strategy.cluster_environment
    if not cluster.creates_processes_externally:
        os.environ[_PARENT] = str(os.getpid())
        strategy.launcher.launch(lambda: os.environ.pop(_PARENT), trainer=trainer)
    _meet(trainer.global_rank, trainer.world_size, cluster.main_address, cluster.main_port)


def _meet(rank: int, size: int, address: str, port: int) -> None:
    """Connect with the other ranks, unless that is done. Torch's own group can share the port."""
    global _group, _store, _ring
    if size == 1 or _group is not None:
        return
    url = f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
    try:
        _store = _store or next(dist.rendezvous(url, rank, size, timeout=_TO_MEET))[0]
        # The store still has the addresses of any earlier command, or of torchrun's last attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        keys = dist.PrefixStore(f"qat/{attempt}/{next(_meetings)}", _store)
        _group = dist.ProcessGroupGloo(keys, rank, size, _TO_WAIT)
    except RuntimeError as error:
        raise ConnectionError(
            f"rank {rank} of {size} could not meet the others at {address}:{port}; check "
            f"MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME ({str(error).splitlines()[0]})"
        ) from None
    _ring = Ring(_group) if _in_command else None


def are_several() -> bool:
    """Whether other ranks run this code too."""
    return _group is not None


def on_first(work: Callable[[], T]) -> T:
    """Have the first rank alone do `work`, and give all its result, which JSON must hold.

    Every rank must call this. Within `work`, this module acts as it does in a single process.
    """
    global _group
    if (group := _group) is None:
        return work()
    data = bytearray()
    if group.rank() == 0:
        _group = None
        try:
            data = bytearray(json.dumps(work()).encode())
        finally:
            _group = group
    group.broadcast(length := torch.tensor([len(data)], device="cpu"), 0).wait()
    data = data or bytearray(int(length))
    group.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0).wait()
    return json.loads(data)


def share_of(items: Sequence[T]) -> Sequence[T]:
    """This rank's, so that each item goes to one rank."""
    return items if _group is None else items[_group.rank() :: _group.size()]


def wait_for_all() -> None:
    """Return when every rank has called this."""
    if _group is not None:
        _group.barrier().wait()
