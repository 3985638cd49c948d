"""Results as tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_STAGES = {
    "float": "float",
    "direct_cast": "direct cast",
    "control": "float, trained {steps} steps",
    "control_cast": "the same, then cast directly",
    "qat": "QAT, trained {steps} steps",
}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is text and the others are figures. Nothing is read as markup."""
    table = Table(box=box.SIMPLE_HEAD)
    for number, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if number else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=200).print(table)


def print_result(result: dict[str, Any]) -> None:
    metric, loss, config = result["metric"], result["loss"], result["config"]
    rows = [
        (label.format(steps=config["steps"]), f"{result[metric][stage]:.4g}", f"{loss[stage]:.4f}")
        for stage, label in _STAGES.items()
        if stage in loss
    ]
    print_table(("held out", metric, "loss"), rows)
    if "control" in loss and result["recovery"] is None:
        print(
            "Casting the float model that had the same training lost nothing, so there was nothing to recover."
        )
    elif "control" in loss:
        print(
            f"QAT recovered {result['recovery']:.0%} of the loss from casting a float model with the same training."
        )
    elif "qat" in loss:
        print(
            "The QAT row includes adaptation to the training data, so it does not show how much of "
            "the cast's loss was recovered. Add --control to train a float model alongside."
        )
