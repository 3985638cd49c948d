"""The subcommands of `qat`. Each imports what it needs once its arguments have been read."""

import argparse
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import qat
from qat._utils.yaml_files import read_values
from qat_kernels.checks import integer, one_of
from qat_recipes.run.arguments import Parser, given_flags, parser_for, with_underscores
from qat_recipes.tasks.settings import RunConfig

_STUDIES = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "studies").glob("*.yaml"))
}
_FORMATS = ("mxfp4", "nvfp4", "mxfp8")


def run(arguments: list[str]) -> None:
    # Transformers imports torchao where it is installed, which torch then warns about.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    listing = "\n".join(f"  {name:12} {summary}" for name, (_, summary) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "qat",
        description=f"Quantization-aware training.\n\ncommands:\n{listing}",
        epilog="`qat COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        exit_on_error=False,
    )
    parser.add_argument("--version", action="version", version=qat.__version__)
    parser.add_argument("command", nargs="?")
    command = one_of(
        "the command", parser.parse_known_args(arguments[:1])[0].command or "", _COMMANDS
    )
    _COMMANDS[command][0](arguments[1:])


def _flags(parser: Parser, arguments: list[str]) -> dict[str, Any]:
    parser.add_argument("--config", type=str, help="A YAML or JSON file of these settings.")
    return given_flags(parser, arguments)


def _run_config(flags: dict[str, Any]) -> RunConfig:
    path = flags.pop("config", None)
    config = RunConfig.resolve(with_underscores(read_values(path)) if path else {}, flags)
    config.quantization()
    return config


def _train(arguments: list[str], train: bool) -> None:
    config = _run_config(_flags(parser_for(RunConfig, "train" if train else "eval"), arguments))

    from qat_recipes.cli import tables
    from qat_recipes.run import folder as folders
    from qat_recipes.run import stages as pipeline
    from qat_recipes.run import trainer as training

    training.quieten()
    result, folder = pipeline.run(config, train)
    if folders.is_main_process():
        tables.print_result(result)
        print(f"Result: {folder / 'result.json'}")


def _export(arguments: list[str]) -> None:
    parser = parser_for(RunConfig, "export")
    parser.description = "Export --run to --out; or, with no run, the direct cast of --model."
    parser.add_argument("--run", type=str, help="The folder of a finished qat train or qat eval.")
    parser.add_argument("--format", type=str, help="compressed-tensors (the default) or packed.")
    flags = _flags(parser, arguments)
    run, format = flags.pop("run", None), flags.pop("format", "compressed-tensors")
    if run and (others := sorted(flags.keys() - {"out"})):
        raise ValueError(f"a run has its own settings, so --run cannot be given with --{others[0]}")
    config = _run_config(flags)
    out = Path(config.required("out")).expanduser()

    from qat_recipes.run import export as exporting
    from qat_recipes.run import trainer as training

    training.quieten()
    if run:
        exporting.export_run(Path(run).expanduser(), out, format)
    else:
        exporting.export_direct_cast(config, out, format)
    print(f"Exported to {out}")


def _ablate(arguments: list[str]) -> None:
    parser = Parser(prog="qat ablate", description=_COMMANDS["ablate"][1])
    parser.add_argument(
        "study", type=str, help=f"A YAML or JSON file, or one of {', '.join(_STUDIES)}."
    )
    parser.add_argument("--out", type=str, required=True, help="The study's folder.")
    parser.add_argument("--workers", type=int, default=1, help="Processes, spread over any GPUs.")
    for name in ("model", "train", "eval"):
        parser.add_argument(f"--{name}", type=str, help=f"Overrides run.{name} in the study.")
    flags = parser.parse_args(arguments).as_dict()
    workers = integer("workers", flags["workers"], 1, 256)

    from qat_recipes.ablation import Study, ablate
    from qat_recipes.ablation.workers import run_in_processes
    from qat_recipes.cli import tables
    from qat_recipes.run import trainer as training

    training.quieten()
    path = Path(flags["study"])
    study = Study.load(path if path.is_file() else _STUDIES.get(flags["study"], path))
    given = {name: flags[name] for name in ("model", "train", "eval") if flags[name]}
    study = dataclasses.replace(study, run={**study.run, **given})
    if workers > 1:
        run_in_processes(study, flags["out"], workers)
    rows = ablate(study, flags["out"])
    tables.print_ranking(rows)
    print(f"Report: {Path(flags['out']) / 'report.html'}")
    if failed := [row for row in rows if row.status.startswith("failed")]:
        raise ValueError(
            f"{len(failed)} variants have a cell that failed; the same command tries those again"
        )


def _sensitivity(arguments: list[str]) -> None:
    config = _run_config(_flags(parser_for(RunConfig, "sensitivity"), arguments))

    from qat_recipes.run import trainer as training
    from qat_recipes.search import commands as analysis

    training.quieten()
    analysis.sensitivity(config)


def _search(arguments: list[str]) -> None:
    parser = parser_for(RunConfig, "search")
    parser.add_argument(
        "--bits", type=float, nargs="+", help="One or more budgets of average weight bits."
    )
    parser.add_argument(
        "--formats",
        type=str,
        nargs="+",
        help=f"The presets to choose among ({' '.join(_FORMATS)}).",
    )
    parser.add_argument(
        "--trials", type=int, help="Random choices of the same size to compare with (3)."
    )
    flags = _flags(parser, arguments)
    budgets, formats = flags.pop("bits", None), flags.pop("formats", _FORMATS)
    trials = integer("trials", flags.pop("trials", 3), 0)
    if not budgets or "spec" in flags:
        raise ValueError("qat search needs --bits, and takes --formats in place of --spec")
    config = _run_config(flags)

    from qat_recipes.run import trainer as training
    from qat_recipes.search import commands as analysis

    training.quieten()
    analysis.search_formats(config, budgets, [name.strip().lower() for name in formats], trials)


def _demo(arguments: list[str]) -> None:
    Parser(prog="qat demo", description=_COMMANDS["demo"][1]).parse_args(arguments)

    from qat_recipes.cli import demo
    from qat_recipes.run import trainer as training

    training.quieten()
    demo.run()


_COMMANDS: dict[str, tuple[Callable[[list[str]], None], str]] = {
    "train": (partial(_train, train=True), "Train a model with its layers quantized."),
    "eval": (partial(_train, train=False), "Compare a float model with its direct cast."),
    "export": (_export, "Write a trained or directly cast model for vLLM and transformers."),
    "ablate": (_ablate, "Run a grid of specs, and write a report."),
    "sensitivity": (_sensitivity, "Rank layers by the loss that casting each one adds."),
    "search": (_search, "Choose a format for each layer under a budget of bits."),
    "demo": (_demo, "Train, cast and recover a small model, with no download."),
}
