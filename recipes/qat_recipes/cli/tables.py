"""Results as tables for the terminal."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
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
_SERVED = {"float": "its weights, with all else in float", "direct_cast": "as served"}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is text and the others are figures. Nothing is read as markup."""
    table = Table(box=box.SIMPLE_HEAD)
    for number, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if number else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=200).print(table)


def print_result(result: dict[str, Any]) -> None:
    """The result of `qat train` or `qat eval`."""
    metric, loss, config = result["metric"], result["loss"], result["config"]
    rows = [
        (label.format(steps=config["steps"]), f"{result[metric][stage]:.4g}", f"{loss[stage]:.4f}")
        for stage, label in (_SERVED if result.get("as_served") else _STAGES).items()
        if stage in loss
    ]
    if metric == "loss":  # the task has no other figure
        print_table(("held out", "loss"), [(stage, value) for stage, _, value in rows])
    else:
        print_table(("held out", metric, "loss"), rows)
    against = "a float model with the same training" if "control" in loss else "the float model"
    if "recovery_interval" in result:
        low, high = result["recovery_interval"]
        print(
            f"QAT recovered {result['recovery']:.0%} of the loss from casting {against} "
            f"(95% interval: {low:.0%} to {high:.0%})."
        )
    elif "recovery_withheld" in result:
        print(f"There is no recovery to report: {result['recovery_withheld']}.")
    elif "recovery" in result:
        print(
            "This result has no interval for its recovery. Delete result.json and run the command "
            "again, which works it out from the stored scores."
        )
    elif "qat" in loss:
        print(
            "The QAT row includes adaptation to the training data, so it does not show how much of "
            "the cast's loss was recovered. Add --control to train a float model alongside."
        )


def print_sensitivity(result: dict[str, Any]) -> None:
    """The result of `qat sensitivity`."""
    losses = result["added_loss"]
    total = sum(losses.values()) or 1
    rows = [(name, f"{loss:.5f}", f"{loss / total:.1%}") for name, loss in losses.items()]
    print_table(("layer", "estimated added loss", "share"), rows)


def print_search(result: dict[str, Any], folder: Path, trials: int) -> None:
    """The result of `qat search`."""
    rows = [["float", "", f"{result['float']:.4f}", "", ""]]
    for found in result["budgets"]:
        losses = found["random"]
        at_random = [f"{min(losses):.4f}", f"{statistics.mean(losses):.4f}"] if losses else ["", ""]
        figures = f"{found['bits']:.3f}", f"{found['loss']:.4f}"
        rows.append([str(folder / found["rules"]), *figures, *at_random])
    headers = "rules", "bits", "held-out loss", f"best of {trials} at random", "their mean"
    print_table(headers, rows)


def print_ranking(rows: Iterable[Any]) -> None:
    """The rows of an ablation study."""

    def cells(row: Any) -> list[str]:
        interval = "" if row.low is None else f"{row.low:+.4f} to {row.high:+.4f}"
        figures = [
            "" if x is None else f"{x:.4f}" for x in (row.value, row.difference, row.seed_spread)
        ]
        return [
            row.variant.name,
            f"{row.bits:.2f}",
            *figures,
            interval if row.status == "ok" else row.status,
        ]

    print_table(
        ("variant", "bits", "loss", "difference", "spread over seeds", "95% interval"),
        map(cells, rows),
    )
