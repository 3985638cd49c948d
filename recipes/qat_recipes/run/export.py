"""`qat export`: write a run's trained model, or a direct cast, in a format that ships."""

import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import qat
from qat.exporting import RUNTIMES, check_destination, format_for
from qat.utils import remove
from qat_recipes import ranks
from qat_recipes.run import earlier_defaults, precision, restoring, trained_with
from qat_recipes.run.checkpoints import newest_checkpoint, saved_steps
from qat_recipes.run.config import HARNESS, MAPPINGS, idle_without_training, recipe_of, resolve
from qat_recipes.run.exportable import check_runtime
from qat_recipes.run.folder import DamagedFileError, differences, read_json
from qat_recipes.run.identity import MODEL_FILES, code_of, fingerprint_of
from qat_recipes.run.module import TaskModule
from qat_recipes.run.runner import Runner
from qat_recipes.run.stages import check_finite
from qat_recipes.run.streaming import Streamed
from qat_recipes.tasks import Settings
from qat_recipes.tasks.fingerprints import earlier_stamps, model_digest
from qat_recipes.tasks.optimizers import OPTIMIZERS
from qat_recipes.tasks.registry import BUILT_IN, recipe_name, task_for

# The formats that store a graph, and so need example inputs.
_TRACED = ("onnx",)


def export_run(
    run: Path, out: Path, format: str | None, recipe: str | None = None, runtime: str | None = None
) -> None:
    """Export the model that a finished `qat train` or `qat eval` last scored.

    A task that is not built in is imported only if `recipe` names it too. The runtime is by
    default the run's own, unless that does not load `format`.
    """
    check_destination(out, format_for(format, runtime))
    stored = read_json(run / "run.json", "identity", "config") or {"identity": {}}
    identity = stored["identity"]
    is_run = identity.get("command") in ("train", "eval")
    if not is_run or (result := read_json(run / "result.json", "loss")) is None:
        raise ValueError(f"{run} does not hold a finished run of qat train or qat eval")
    if identity.get("as_served"):
        raise ValueError(f"{run} scored an export; to write that in another format, give --model")
    check_finite(result["loss"], run)
    settings = _stored_settings(run / "run.json", stored, recipe)
    if _is_version_1(run / "result.json"):
        settings = settings.as_in_version_1()
    if runtime is None and settings.runtime is not None:
        is_loaded = format is None or format_for(format, None) == RUNTIMES[settings.runtime]
        runtime = settings.runtime if is_loaded else None
    format = format_for(format, runtime)
    if identity["command"] == "eval":
        runner = _evaluated(run, settings, identity, "default_rules" in result)
        model = _streamed_cast(runner, format) or _direct_cast(runner, run)
    else:
        runner, model = _trained(run, settings, identity, result["loss"], format)
    _export(runner, model, out, format, runtime)


def export_direct_cast(
    settings: Settings, given: dict[str, Any], out: Path, format: str | None
) -> None:
    """Export the model that the settings name, cast with no training. The user set `given`."""

    def refuse(idle: list[str]) -> None:
        if idle:
            raise ValueError(
                f"{idle[0]} has no effect here: without --run, qat export writes the untrained "
                "direct cast. To export a trained model, give --run the folder of qat train"
            )

    scoring = [name for name in given if name in ("eval_batches", "eval_prompts", *HARNESS)]
    refuse(idle_without_training(settings, given) + scoring)
    check_destination(out, format := format_for(format, settings.runtime))
    with _with_ranks(settings, out) as runner:
        model: TaskModule | Streamed | None = _streamed_cast(runner, format)
        if model is None:
            check_runtime(runner.task, format)
            if settings.pretrain_steps:  # in the precision in which `qat eval` would take them
                settled = precision.settled(settings, runner.device, lambda _: False)
                runner = runner.with_settings(settled)
            model = _direct_cast(runner, None)
        # Otherwise only calibration, or building the model, reads data.
        if not settings.pretrain_steps and format not in _TRACED:
            data, loaded = {"train": "training_data", "eval": "held_out_data"}, vars(runner.task)
            refuse([n for n, held in data.items() if given.get(n) and held not in loaded])
        _export(runner, model, out, format, settings.runtime)


@contextmanager
def _with_ranks(settings: Settings, out: Path) -> Iterator[Runner]:
    """A runner, with any other ranks started. Only a sharded model has a use for them."""
    # Ranks share their tokens in the run's folder, and `out` must hold nothing but an export.
    shared = out.resolve().with_name(f".{out.resolve().name}.shared")
    runner = Runner(task_for(replace(settings, out=str(shared))))
    if not runner.layout.is_sharded:
        if ranks.are_several():
            raise ValueError(
                "qat export runs as one process unless the model is sharded; start it with no "
                "launcher, or add --trainer.strategy fsdp2"
            )
        yield runner
        return
    try:
        runner.start_ranks()
        yield runner
    finally:
        if ranks.is_main_process():
            remove(shared)


def _stored_settings(path: Path, stored: dict[str, Any], recipe: str | None) -> Settings:
    """A run may come from anyone, so nothing that it names is imported on its word alone."""
    if not isinstance(stored.get("locations"), dict):
        raise DamagedFileError(path)
    config = stored["config"] | stored["locations"]
    if not all(isinstance(config.get(name), dict | None) for name in MAPPINGS):
        raise DamagedFileError(path)
    named = recipe_of(config)
    if recipe is not None and recipe_name(recipe) != named:
        raise ValueError(f"{path} names the recipe {named}, not {recipe}")
    if recipe is None and named not in BUILT_IN:
        raise ValueError(
            f"{path} names the task {named}, and importing it runs its code; if you trust it, add "
            f"--recipe {named}"
        )
    # An export is made on one device, in the run's precision, and calibrated on steps of its size.
    trainer = _precision(config.get("trainer") or {})
    trainer["accumulate_grad_batches"] = stored.get("batches_in_step", 1)
    config |= {"diagnostics": None, "trainer": trainer, "tensor_parallel": 1, "cpu_offload": False}
    if config.get("optimizer", "adamw") not in list(OPTIMIZERS):
        del config["optimizer"]
        steps = stored["identity"]["command"] == "eval" and config.get("pretrain_steps")
        if steps and steps not in saved_steps(path.with_name("pretraining")):
            raise ValueError(
                f"{path.parent} has lost its pretrained weights, and an export imports no "
                "optimizer to make them again; run qat eval with another --out"
            )
    if "class_path" in json.dumps([v for name, v in config.items() if name not in MAPPINGS]):
        raise ValueError(f"{path} has a setting with a class_path, and importing that runs code")
    try:
        return resolve(config)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _precision(trainer: dict[str, Any]) -> dict[str, Any]:
    """The precision by its name, whether the trainer or one of its plugins was given it."""
    plugins = trainer.get("plugins")
    plugins = plugins if isinstance(plugins, list) else [plugins]
    holders = [
        trainer,
        *(plugin.get("init_args") for plugin in plugins if isinstance(plugin, dict)),
    ]
    names = [holder.get("precision") for holder in holders if isinstance(holder, dict)]
    found = [name for name in names if re.fullmatch(r"(bf)?\d+[\w-]*", str(name))]
    return {"precision": found[0]} if found else {}


def _evaluated(
    run: Path, settings: Settings, identity: dict[str, Any], has_todays_defaults: bool
) -> Runner:
    runner = Runner(task_for(settings))
    now = fingerprint_of(runner.task)
    if identity.get(MODEL_FILES) in earlier_stamps(*settings.model_paths()):
        now.pop(MODEL_FILES, None)
    for changed in differences({name: identity.get(name) for name in now}, now):
        if not _is_only_read_differently(changed, settings, run / "result.json"):
            raise ValueError(f"the {changed} changed after {run} was scored; run qat eval again")
        print(
            f"note: the {changed} is not read as when {run} was scored; any calibration uses it "
            "as it is read now",
            file=sys.stderr,
        )
    if not has_todays_defaults:
        runner = runner.with_settings(earlier_defaults.settings_of(runner.task))
    return runner


def _is_only_read_differently(what: str, settings: Settings, result: Path) -> bool:
    """The digests in format version 1 are of data as that release read it, which has changed."""
    flag = {"train data": "train", "eval data": "eval"}.get(what)
    if flag is None or not _is_version_1(result):
        return False
    source = Path(settings.required(flag)).expanduser()
    files = [path for path in (source, *source.rglob("*")) if path.exists()]
    return all(path.stat().st_mtime <= result.stat().st_mtime for path in files)


def _is_version_1(path: Path) -> bool:
    return json.loads(path.read_bytes())["format_version"] == 1


def _trained(
    run: Path, settings: Settings, identity: dict[str, Any], losses: dict[str, float], format: str
) -> tuple[Runner, TaskModule | Streamed]:
    checkpoint = newest_checkpoint(run / "checkpoints")
    if checkpoint is None or checkpoint.stem != f"step-{settings.steps}":
        raise ValueError(
            f"{run / 'checkpoints'} lacks a whole step-{settings.steps}.ckpt to export; the run's "
            "command trains again"
        )
    paths, then = settings.model_paths(), identity.get(MODEL_FILES)
    same_files = then is None or then in earlier_stamps(*paths) or then == model_digest(*paths)
    # A model on the Hub can change unseen.
    is_local = "model" in settings.locations()
    use_kept = (run / trained_with.FOLDER).is_dir() and not (same_files and is_local)
    task = trained_with.kept_task(settings, run, same_files) if use_kept else task_for(settings)
    runner, changed = Runner(task), None
    if identity.get("task code") != code_of(task):
        changed = "the task's code"
    elif not (same_files or use_kept):
        changed = f"the model {settings.model}"
    streamed = None if changed or format in _TRACED else Streamed.of(runner)
    module = streamed.module if streamed else runner.in_precision(runner.build())
    state = restoring.read_weights(checkpoint)
    if (earlier := earlier_defaults.callback_in(checkpoint)) is None:
        settings.prepare(module.model)
    else:
        earlier.convert(module)
        # It also converted some layers whose weight their parent reads, so that no cast ran.
        known = module.state_dict().keys()
        extra = [key for key in state if key not in known and key.endswith("_amax")]
        for key in (key for key in extra if not restoring.whole(state[key]).any()):
            del state[key]
    try:
        if streamed:
            streamed.load(state)
        else:
            module.load_state_dict({key: restoring.whole(x) for key, x in state.items()})
    except RuntimeError as error:
        raise ValueError(
            f"{checkpoint} does not fit the model that is built now: {error}"
        ) from None
    _check_ties(module, state, checkpoint)
    for part in runner.task.idle_parts(module.model) if earlier else ():
        qat.restore(part)  # that release converted them, though no cast of theirs ever ran
    if changed:
        _check_score(runner, module, losses["qat"], changed, run)
    return runner, streamed or module


def _check_ties(module: TaskModule, state: dict[str, Any], checkpoint: Path) -> None:
    """Loading two weights into one that is tied keeps only the second, and says nothing."""
    first: dict[int, str] = {}
    for key, parameter in module.named_parameters(remove_duplicate=False):
        other = first.setdefault(id(parameter), key)
        if other == key or key not in state:
            continue
        if not torch.equal(restoring.whole(state[other]), restoring.whole(state[key])):
            raise ValueError(f"{key} and {other} differ in {checkpoint}, but the model ties them")


def _check_score(runner: Runner, module: TaskModule, then: float, what: str, run: Path) -> None:
    """Other code or files may build another model from the same weights, which its loss shows."""
    now = runner.score(module).loss
    if not math.isclose(now, then, rel_tol=0.01):  # other hardware rounds a little differently
        raise ValueError(
            f"{what} has changed since {run} was trained or scored, and the model's held-out loss "
            f"is now {now:.4f} where it was {then:.4f}; put back what the run had"
        )


def _streamed_cast(runner: Runner, format: str) -> Streamed | None:
    """The direct cast, unless the model has to run: to be pretrained, calibrated or traced."""
    if runner.settings.pretrain_steps or format in _TRACED or runner.layout.is_sharded:
        return None
    if (streamed := Streamed.of(runner)) is None or not streamed.has_weights:
        return None
    layers = qat.quantized_layers(runner.settings.prepare(streamed.module.model))
    return None if any(layer.amax_buffers for layer in layers.values()) else streamed


def _direct_cast(runner: Runner, run: Path | None) -> TaskModule:
    module = runner.in_precision(runner.start(run))
    runner.cast_directly(module)
    return module


def _export(
    runner: Runner, held: TaskModule | Streamed, out: Path, format: str, runtime: str | None
) -> None:
    options: dict[str, Any] = {"runtime": runtime, "tokenizer": runner.task.tokenizer}
    if isinstance(held, Streamed):
        model, options["read"] = held.to_export()
    else:
        model = runner.task.model_to_export(held.model)
    is_traced = format in _TRACED and not runner.layout.is_sharded  # or it is refused
    inputs = runner.example_inputs(model) if is_traced else None
    qat.export(model, out, format, example_inputs=inputs, **options)
