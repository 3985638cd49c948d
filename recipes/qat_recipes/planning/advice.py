"""The cheapest flags that make a run fit, each tried through the same estimate."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from qat_recipes.planning.machine import Machine
from qat_recipes.planning.memory import Estimate, Setup, estimate
from qat_recipes.planning.workload import Workload
from qat_recipes.tasks.base import has_built_in
from qat_recipes.tasks.language.lora import BASES, Lora, LoraSettings

_DEVICES_IN_NODE, _MOST_DEVICES = 8, 1024


class Advice(NamedTuple):
    """Flags to add to the command, and what it then takes."""

    flags: str
    estimate: Estimate


def advise(work: Workload, given: Setup, machine: Machine) -> list[Advice]:
    """What fits on these devices. If nothing does without offloading: more of them, and LoRA."""

    def first(work: Workload, setups: Iterator[Setup], *more: str) -> list[Advice]:
        for setup in setups:
            if (found := estimate(work, setup, machine)).fits(machine):
                return [Advice(" ".join([*more, *flags_for(setup, given)]), found)]
        return []

    size = given.devices, given.nodes
    advice = first(work, _setups(work, given, size, machine.is_gpu))
    if advice and not advice[0].estimate.host:
        return advice
    if machine.is_gpu:
        larger = (_setups(work, given, more, False) for more in _larger(given))
        advice += first(work, itertools.chain.from_iterable(larger))
    if isinstance(work.task, Lora):
        advice += first(work, _packed(work, given))
    elif (lora := _as_lora(work)) is not None:
        setups = _setups(lora, given, size, False), _packed(lora, given)
        advice += first(lora, itertools.chain(*setups), "--recipe lora")
    return advice


def flags_for(setup: Setup, given: Setup) -> list[str]:
    """Those that turn the `given` setup into this one."""
    strategy = "fsdp2" if setup.is_sharded else "ddp" if setup.data_parallel > 1 else "auto"
    flags = {
        "lora_base": f"--lora-base {setup.lora_base}",
        "devices": f"--trainer.devices {setup.devices}",
        "nodes": f"--trainer.num_nodes {setup.nodes}",
        "is_sharded": f"--trainer.strategy {strategy}",
        "tensor_parallel": f"--tensor-parallel {setup.tensor_parallel}",
        "checkpointing": "--activation-checkpointing",
        "batch_size": f"--batch-size {setup.batch_size}",
        "accumulation": f"--trainer.accumulate_grad_batches {setup.accumulation}",
        "in_8_bits": "--optimizer adamw8bit",
        "offload": "--cpu-offload",
    }
    return [flag for name, flag in flags.items() if getattr(setup, name) != getattr(given, name)]


def _packed(work: Workload, given: Setup) -> Iterator[Setup]:
    """Those with LoRA's base as codes, which each device holds whole."""
    if not (given.lora_base or given.offload or given.tensor_parallel > 1):
        base = str(work.settings.spec) if str(work.settings.spec) in BASES else "nvfp4"
        packed = dataclasses.replace(given, lora_base=base, is_sharded=False, checkpointing=True)
        yield from _setups(work, packed, (given.devices, given.nodes), False)


def _setups(
    work: Workload, given: Setup, size: tuple[int, int], may_offload: bool
) -> Iterator[Setup]:
    """Those on these devices and nodes that only add to `given`, the cheapest first."""
    settings, processes = work.settings, math.prod(size)
    examples = given.batch_size * given.accumulation * given.data_parallel
    may_shard = not (given.lora_base or settings.pretrain_steps)
    has_adamw = settings.optimizer == "adamw" and has_built_in(work.task, "build_optimizer")

    def either(is_given: bool, is_possible: object) -> list[bool]:
        return [is_given, True] if is_possible and not is_given else [is_given]

    # The dearest choice comes first, and so changes last.
    for offload, ranks, in_8_bits, batch_size, checkpointing, is_sharded in itertools.product(
        either(given.offload, may_offload and may_shard),
        _splits(work, given, size[0]) if may_shard else [given.tensor_parallel],
        either(given.in_8_bits, settings.trains and has_adamw),
        _halvings(given.batch_size),
        either(given.checkpointing, settings.trains and work.blocks),
        either(given.is_sharded, may_shard and (processes > 1 or may_offload)),
    ):
        needs_shards = offload or ranks > 1 or (processes > 1 and not settings.trains)
        if is_sharded or not needs_shards:
            # A step keeps its examples, unless there are now more places than those.
            accumulation = math.ceil(examples / (batch_size * processes // ranks))
            yield Setup(
                devices=size[0],
                nodes=size[1],
                is_sharded=is_sharded,
                tensor_parallel=ranks,
                batch_size=batch_size,
                accumulation=accumulation,
                checkpointing=checkpointing,
                offload=offload,
                in_8_bits=in_8_bits,
                lora_base=given.lora_base,
            )


def _splits(work: Workload, given: Setup, devices: int) -> list[int]:
    """The tensor-parallel sizes that the model takes, within a node."""
    sizes = [given.tensor_parallel]
    for size in (size for size in (2, 4, 8) if size > sizes[0] and devices % size == 0):
        with suppress(ValueError):
            work.split(size)
            sizes.append(size)
    return sizes


def _halvings(size: int) -> list[int]:
    """Batch sizes that divide this one, each at most half of the one before."""
    smaller = next((n for n in range(size // 2, 0, -1) if size % n == 0), None)
    return [size, *(_halvings(smaller) if smaller else ())]


def _larger(given: Setup) -> Iterator[tuple[int, int]]:
    """Devices and nodes, twice as many each time."""
    devices, nodes = given.devices, given.nodes
    while 2 * devices * nodes <= _MOST_DEVICES:
        fills_node = nodes == 1 and 2 * devices <= _DEVICES_IN_NODE
        devices, nodes = (2 * devices, 1) if fills_node else (devices, 2 * nodes)
        yield devices, nodes


def _as_lora(work: Workload) -> Workload | None:
    if work.settings.recipe not in ("finetune", "distill"):
        return None
    shared = LoraSettings.declared_defaults().keys() & vars(work.settings).keys()
    values: dict[str, Any] = {name: getattr(work.settings, name) for name in shared}
    values["recipe"] = "lora"
    with suppress(ValueError):  # a setting, a rule or the split does not suit adapters
        lora = Workload(Lora(LoraSettings(**values)), work.is_mixed)
        lora.split(work.settings.tensor_parallel)
        return lora
    return None
