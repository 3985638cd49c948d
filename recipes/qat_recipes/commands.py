"""The subcommands of `qat`. Each imports what it needs once its arguments have been read."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import qat
from qat.files import read_values
from qat_kernels.checks import one_of
from qat_recipes.arguments import Parser, given_flags, parser_for, with_underscores
from qat_recipes.config import RunConfig


def run(arguments: list[str]) -> None:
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

    from qat_recipes import folders, pipeline, tables, training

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

    from qat_recipes import exporting, training

    training.quieten()
    if run:
        exporting.export_run(Path(run).expanduser(), out, format)
    else:
        exporting.export_direct_cast(config, out, format)
    print(f"Exported to {out}")


def _demo(arguments: list[str]) -> None:
    Parser(prog="qat demo", description=_COMMANDS["demo"][1]).parse_args(arguments)

    from qat_recipes import demo, training

    training.quieten()
    demo.run()


_COMMANDS: dict[str, tuple[Callable[[list[str]], None], str]] = {
    "train": (partial(_train, train=True), "Train a model with its layers quantized."),
    "eval": (partial(_train, train=False), "Compare a float model with its direct cast."),
    "export": (_export, "Write a trained or directly cast model for vLLM and transformers."),
    "demo": (_demo, "Train, cast and recover a small model, with no download."),
}
