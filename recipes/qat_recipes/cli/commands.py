"""The subcommands of `qat`. Each imports what it needs once its arguments have been read."""

import argparse
import dataclasses
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import qat
from qat import mixed_precision
from qat.exporting import FORMATS
from qat.utils import integer, one_of
from qat_recipes import ranks
from qat_recipes.cli import tables
from qat_recipes.cli.arguments import add_task_flags, given_settings, task_settings
from qat_recipes.run.config import HARNESS, Parser
from qat_recipes.tasks import Settings

STUDIES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("studies/*.yaml"))}
_DRY_RUN, _MEMORY = "qat_dry_run", "qat_device_memory"
_RANKING = ("rank_by", "rank_on")


class _Command(NamedTuple):
    summary: str
    add_flags: Callable[[Parser, list[str]], None]
    run: Callable[[dict[str, Any]], None]


def run(arguments: list[str]) -> None:
    """Read the arguments, and run the command that the first one names."""
    with ranks.together():
        _run(arguments)


def _run(arguments: list[str]) -> None:
    # Transformers imports torchao where it is installed, which torch then warns about.
    logging.getLogger("torch.utils").setLevel(logging.ERROR)
    first = arguments[0] if arguments else ""
    chosen = None if first.startswith("-") else one_of("the command", first, _COMMANDS)
    parser = Parser(prog="qat", description="Quantization-aware training.", version=qat.__version__)
    subcommands = parser.add_subcommands(title="commands", dest="command")
    for name, command in _COMMANDS.items():
        subparser = Parser(description=command.summary, allow_abbrev=False)
        subparser.epilog = "--debug shows the traceback of an error."
        if name == chosen:
            command.add_flags(subparser, arguments[1:])
        subcommands.add_subcommand(name, subparser, help=command.summary)
    # Only the flags that are given, since the others come from --config and from the task.
    parsed = parser.parse_args([chosen or first, *arguments[1:]], defaults=False, env=False)

    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    from qat_recipes.run.stopping import Stopped, on_signal, stop_now
    from qat_recipes.run.trainer import quieten

    flags = parsed.as_dict().get(parsed.command, {})
    casts_directly = parsed.command == "export" and flags and not flags.get("run")
    if ranks.are_several() and parsed.command not in ("train", "eval") and not casts_directly:
        raise ValueError(f"qat {parsed.command} runs as one process; start it with no launcher")
    quieten()
    _refuse_idle(parsed.command, flags)
    earlier = on_signal(signal.SIGTERM, stop_now)
    try:
        _COMMANDS[parsed.command].run(flags)
    except Stopped as stop:
        if ranks.is_main_process():
            print(f"qat: {stop.message}; the same command resumes", file=sys.stderr, flush=True)
        raise
    except MisconfigurationException as error:
        raise ValueError(f"trainer: {error}") from error
    finally:
        on_signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _refuse_idle(command: str, flags: dict[str, Any]) -> None:
    """A config file may be shared with qat train, but a flag asks for something now."""
    idle = {} if command == "train" else dict.fromkeys(("control", "eval_every"), "does not train")
    if command in ("search", "sensitivity"):
        idle |= dict.fromkeys(("eval_prompts", *HARNESS), "measures only the loss")
    for name, why in idle.items():
        if flags.get(name):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} has no effect in qat {command}, which {why}")


def _settings_for_model(flags: dict[str, Any]) -> tuple[Settings, bool]:
    """The settings, over any that a quantized `--model` gives, and whether it is one."""
    from qat_recipes.tasks.language import released

    if not released.starts_quantized(settings := task_settings(flags)):
        return settings, False
    return released.as_checkpoint_says(settings, given_settings(flags)), True


def _train_flags(parser: Parser, arguments: list[str]) -> None:
    add_task_flags(parser, arguments)
    plan = "Print what will be cast, the export's size and each device's memory, and do nothing."
    memory = "Plan for GPUs with so many GB each, and not for this machine's devices."
    with suppress(argparse.ArgumentError):  # a task's own setting of that name comes first
        parser.add_argument("--dry-run", dest=_DRY_RUN, action="store_true", help=plan)
        parser.add_argument("--device-memory", dest=_MEMORY, type=str, metavar="GB", help=memory)


def _dry_run(flags: dict[str, Any], device_memory: str | None) -> None:
    from qat_recipes.cli.plan import print_plan
    from qat_recipes.planning.plan import plan_for
    from qat_recipes.tasks.language import released

    settings = task_settings(flags)
    reads_casts = released.starts_quantized(settings) and "spec" not in given_settings(flags)
    if reads_casts and not any(Path(str(settings.model)).expanduser().glob("*.safetensors")):
        raise ValueError(
            f"the casts of {settings.model} are read from its weights, which a dry run does not "
            "download; give --spec, or a folder that has them"
        )
    plan = plan_for(_settings_for_model(flags)[0], device_memory)
    if ranks.is_main_process():
        print_plan(plan)


def _train(flags: dict[str, Any], train: bool) -> None:
    from qat_recipes.run import stages

    device_memory = flags.pop(_MEMORY, None)
    if flags.pop(_DRY_RUN, False):
        return _dry_run(flags, device_memory)
    if device_memory is not None:
        raise ValueError("--device-memory has no effect without --dry-run")
    settings, is_quantized = _settings_for_model(flags)
    names_casts = given_settings(flags).keys() & {"spec", "rules", "attention", "kv_cache"}
    as_served = is_quantized and not (train or names_casts or settings.pretrain_steps)
    result, path = stages.run(settings, train, as_served)
    if ranks.is_main_process():
        tables.print_result(result)
        print(f"Result: {path / 'result.json'}")


def _export_flags(parser: Parser, arguments: list[str]) -> None:
    parser.description = "Export --run to --out; or, with no run, the direct cast of --model."
    parser.add_argument("--run", type=str, help="The folder of a finished qat train or qat eval.")
    formats = f"One of {', '.join(FORMATS)}. By default the runtime's, or else the first."
    parser.add_argument("--format", type=str, help=formats)
    add_task_flags(parser, arguments)


def _export(flags: dict[str, Any]) -> None:
    from qat_recipes.run import export

    run, format = flags.pop("run", None), flags.pop("format", None)
    if run and (others := sorted(flags.keys() - {"out", "recipe", "runtime"})):
        raise ValueError(f"a run has its own settings, so --run cannot be given with --{others[0]}")
    settings = _settings_for_model(flags)[0]
    out = Path(settings.required("out")).expanduser()
    if run:
        export.export_run(
            Path(run).expanduser(), out, format, flags.get("recipe"), settings.runtime
        )
    else:
        export.export_direct_cast(settings, given_settings(flags), out, format)
    if ranks.is_main_process():
        print(f"Exported to {out}" if run else f"Exported the direct cast, with no QAT, to {out}")


def _ablate_flags(parser: Parser, _: list[str]) -> None:
    shipped = ", ".join(STUDIES)
    study = f"A YAML or JSON file, or one of {shipped}."
    parser.add_argument("study", type=str, nargs="?", help=study)
    parser.add_argument("--out", type=str, required=True, help="The study's folder.")
    parser.add_argument("--workers", type=int, default=1, help="Processes, spread over any GPUs.")
    for name in ("recipe", "model", "train", "eval", "runtime"):
        options: dict[str, Any] = {"nargs": "+"} if name == "eval" else {}
        text = f"Overrides run.{name} in the study."
        parser.add_argument(f"--{name}", type=str, help=text, **options)
    for name in _RANKING:
        text = f"Overrides {name} in the study."
        parser.add_argument(f"--{name.replace('_', '-')}", type=str, dest=name, help=text)


def _ablate(flags: dict[str, Any]) -> None:
    from qat_recipes.ablation import Study, ablate
    from qat_recipes.ablation.workers import run_in_processes

    name, out = flags.pop("study", None), flags.pop("out")
    if name is None and len(flags.get("eval", ())) < 2:
        raise ValueError(f"qat ablate needs a study: a file, or one of {', '.join(STUDIES)}")
    name = name or flags["eval"].pop()  # --eval has taken every word that follows it
    workers = integer("workers", flags.pop("workers", 1), 1, 256)
    study = Study.load(name if Path(name).is_file() else STUDIES.get(name, name))
    ranking = {name: flags.pop(name) for name in _RANKING if name in flags}
    study = dataclasses.replace(study, run={**study.run, **flags}, **ranking)
    if workers > 1:
        run_in_processes(study, out, workers)
    rows = ablate(study, out)
    tables.print_ranking(rows, study.rank_by.strip().lower())
    print(f"Report: {Path(out) / 'report.html'}")
    if failed := [row for row in rows if row.status.startswith("failed")]:
        raise ValueError(
            f"{len(failed)} variants have a cell that failed; the same command tries those again"
        )


def _sensitivity(flags: dict[str, Any]) -> None:
    from qat_recipes.search.commands import sensitivity

    result, folder = sensitivity(_settings_for_model(flags)[0])
    tables.print_sensitivity(result)
    print(f"Result: {folder / 'result.json'}")


def _search_flags(parser: Parser, arguments: list[str]) -> None:
    formats = f"The presets to choose among ({' '.join(mixed_precision.FORMATS)})."
    parser.add_argument("--bits", type=float, nargs="+", help="Budgets of average weight bits.")
    parser.add_argument("--formats", type=str, nargs="+", help=formats)
    parser.add_argument("--trials", type=int, help="Random choices to compare with (3).")
    add_task_flags(parser, arguments)


def _search(flags: dict[str, Any]) -> None:
    from qat_recipes.search.commands import CURVE, search_formats

    budgets, trials = flags.pop("bits", None), integer("trials", flags.pop("trials", 3), 0)
    formats = [name.strip().lower() for name in flags.pop("formats", mixed_precision.FORMATS)]
    if not budgets or "spec" in flags:
        raise ValueError("qat search needs --bits, and takes --formats in place of --spec")
    result, folder = search_formats(task_settings(flags), budgets, formats, trials)
    tables.print_search(result, folder, trials)
    if len(result["budgets"]) > 1:
        from qat_recipes.search.curve import write_curve  # loads the plotting stack

        write_curve(result, folder / CURVE)
        print(f"Curve: {folder / CURVE}")


def _demo_flags(parser: Parser, _: list[str]) -> None:
    parser.add_argument("--seed", type=int, help="Seeds the model's weights and its batches.")


def _demo(flags: dict[str, Any]) -> None:
    from qat_recipes.cli import demo

    demo.run(integer("seed", flags.get("seed", 0), 0, 2**32 - 1))


_COMMANDS = {
    "train": _Command(
        "Train a model with its layers quantized.", _train_flags, partial(_train, train=True)
    ),
    "eval": _Command(
        "Score a float model and its direct cast, or an export.",
        add_task_flags,
        partial(_train, train=False),
    ),
    "export": _Command(
        "Write a trained or directly cast model for a runtime.", _export_flags, _export
    ),
    "ablate": _Command("Run a grid of specs, and write a report.", _ablate_flags, _ablate),
    "sensitivity": _Command(
        "Rank layers by the loss that casting each one adds.", add_task_flags, _sensitivity
    ),
    "search": _Command(
        "Choose a format for each layer under a budget of bits.", _search_flags, _search
    ),
    "demo": _Command(
        "Train, cast and recover a small model, with no download.", _demo_flags, _demo
    ),
}
