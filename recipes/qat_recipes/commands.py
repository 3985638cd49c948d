"""The subcommands of `qat`. Each imports what it needs once its arguments have been read."""

import argparse
from collections.abc import Callable
from functools import partial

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


def run_config(command: str, arguments: list[str], parser: Parser | None = None) -> RunConfig:
    parser = parser or parser_for(RunConfig, command)
    parser.add_argument("--config", type=str, help="A YAML or JSON file of these settings.")
    flags = given_flags(parser, arguments)
    path = flags.pop("config", None)
    return RunConfig.resolve(with_underscores(read_values(path)) if path else {}, flags)


def _train(arguments: list[str], train: bool) -> None:
    config = run_config("train" if train else "eval", arguments)
    config.quantization()

    from qat_recipes import folders, pipeline, tables, training

    training.quieten()
    result, folder = pipeline.run(config, train)
    if folders.is_main_process():
        tables.print_result(result)
        print(f"Result: {folder / 'result.json'}")


def _demo(arguments: list[str]) -> None:
    Parser(prog="qat demo", description=_COMMANDS["demo"][1]).parse_args(arguments)

    from qat_recipes import demo, training

    training.quieten()
    demo.run()


_COMMANDS: dict[str, tuple[Callable[[list[str]], None], str]] = {
    "train": (partial(_train, train=True), "Train a model with its layers quantized."),
    "eval": (partial(_train, train=False), "Compare a float model with its direct cast."),
    "demo": (_demo, "Train, cast and recover a small model, with no download."),
}
