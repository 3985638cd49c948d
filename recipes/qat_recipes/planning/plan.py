"""Checking a run as `qat train` would, and estimating what it will take."""

from collections import defaultdict
from typing import NamedTuple

import torch

import qat
from qat.exporting import export_size, format_for
from qat.model import pretrained_models
from qat_recipes.planning.advice import Advice, advise
from qat_recipes.planning.machine import Machine, machine_for
from qat_recipes.planning.memory import Estimate, Setup, estimate
from qat_recipes.planning.workload import Workload, stored_dtype
from qat_recipes.run.evaluation import harness_for
from qat_recipes.run.exportable import check_runtime, export_note
from qat_recipes.run.recomputation import checkpointed_blocks
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import casts_of, check_task, some
from qat_recipes.tasks import Settings, Task
from qat_recipes.tasks.base import has_built_in
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.task import LanguageTask, Pretrain
from qat_recipes.tasks.registry import task_for


class Export(NamedTuple):
    """What `qat export` would write, with a `note` if it needs a flag to."""

    format: str
    size: int
    note: str | None


class Plan(NamedTuple):
    """What a dry run finds.

    Attributes:
        casts: Lines on what is cast, and what stays in float.
        advice: Ways to fit, if the run does not.
        left_out: What was not checked or counted.
    """

    casts: list[str]
    export: Export
    machine: Machine
    setup: Setup
    estimate: Estimate
    advice: list[Advice]
    left_out: list[str]


def plan_for(settings: Settings, device_memory: str | None = None) -> Plan:
    """The plan on devices of that memory, or else on these. It raises what the run would."""
    machine, settings = machine_for(settings, device_memory)
    with loading.tokenizer_optional():
        runner = Runner(task := task_for(settings))
        check_task(runner, train=True)
        left_out = _check(runner)
        work = Workload(task, machine.is_mixed)
        work.split(runner.layout.tensor_parallel)
        casts, export = _casts(work), _export(task, machine)
        if settings.activation_checkpointing:
            checkpointed_blocks(work.model)
        setup = _setup(runner)
        found = estimate(work, setup, machine)
        advice = [] if found.fits(machine) else advise(work, setup, machine)
    return Plan(casts, export, machine, setup, found, advice, left_out + _uncounted(work, setup))


def _check(runner: Runner) -> list[str]:
    """Make the checks that need no data, and say which could not be made."""
    task, settings, left_out = runner.task, runner.settings, []
    if lacks_tokenizer := isinstance(task, LanguageTask) and task.tokenizer is None:
        left_out.append("the tokenizer, as the model has none that loads; a run needs one")
    if not (lacks_tokenizer and settings.runtime == "llama.cpp"):  # `_export` checks its layers
        check_runtime(task)
    if runner.processes == 1 and getattr(settings, "harness_tasks", None):
        left_out.append("--harness-tasks, which are not read")
    else:
        harness_for(runner)
    if isinstance(task, LanguageTask):
        task.check_context()
    return left_out


def _casts(work: Workload) -> list[str]:
    (total, *in_float), layers = casts_of(work.model), defaultdict(list)
    for row in qat.summary(work.model).rows:
        if row.reason is None:
            layers[row.spec].append(row.name)
    return [total, *(f"  {spec}: {some(names)}" for spec, names in layers.items()), *in_float]


def _setup(runner: Runner) -> Setup:
    settings, layout = runner.settings, runner.layout
    devices = settings.trainer["devices"]
    return Setup(
        devices=devices,
        nodes=layout.processes // devices,
        is_sharded=layout.is_sharded,
        tensor_parallel=layout.tensor_parallel,
        batch_size=settings.batch_size,
        accumulation=runner.batches_in_step
        // (layout.data_parallel if runner.settings.trains else 1),
        checkpointing=settings.activation_checkpointing,
        offload=settings.cpu_offload,
        in_8_bits=settings.optimizer == "adamw8bit",
        lora_base=getattr(settings, "lora_base", None),
    )


def _export(task: Task, machine: Machine) -> Export:
    runtime = task.settings.runtime
    model = task.model_to_export(task.settings.prepare(task.skeleton()))
    note = None if runtime else export_note(task, model)
    takes_default = runtime or (pretrained_models(model) and not note)
    format = format_for(None, runtime) if takes_default else "packed"
    model.to(_dtype(task, machine, format))
    return Export(format, export_size(model, format, runtime=runtime), note)


def _dtype(task: Task, machine: Machine, format: str) -> torch.dtype:
    """That of the export's float tensors, or one of its size."""
    given = task.settings.eval_dtype
    if given in ("bf16", "fp16") or (given is None and machine.precision.endswith("16-true")):
        return torch.bfloat16
    has_source = isinstance(task, LanguageTask) and not isinstance(task, Pretrain)
    keeps_source = has_source and format in ("compressed-tensors", "gguf")
    return stored_dtype(task.weights) if keeps_source else torch.float32  # type: ignore[attr-defined]


def _uncounted(work: Workload, setup: Setup) -> list[str]:
    task, found = work.task, list(work.left_out)
    name = type(task).__name__
    found += [f"{name}.{x}" for x in ("before_qat", "solve") if not has_built_in(work.task, x)]
    if setup.is_sharded and type(task).build_sharded is Task.build_sharded:
        found.append("the whole model, which each rank builds on the host before it is sharded")
    if isinstance(task, LanguageTask) and has_built_in(work.task, "load_data"):
        found.append("the data, which is not read: each row is taken to be --seq-len tokens long")
    return found
