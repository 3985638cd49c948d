"""Results as tables for the terminal."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qat_recipes.run.folder import printable

_STAGES = {
    "float": "float",
    "direct_cast": "direct cast",
    "control": "float, trained {steps} steps",
    "control_cast": "the same, then cast directly",
    "qat": "QAT, trained {steps} steps",
}
_SERVED = {"float": "its weights, with all else in float", "direct_cast": "as served"}
# The characters of a generation that are printed. result.json has them all.
_LONGEST = 90
_FIDELITY = {
    "added_loss": ("added loss", "+.3f"),
    "kl": ("KL", ".3g"),
    "agreement": ("top-1 agreement", ".1%"),
    "worst_window": ("worst window", "+.3f"),
    "worse_windows": ("windows worse than the cast", ".0%"),
}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is text and the others are figures. Nothing is read as markup."""
    table = Table(box=box.SIMPLE_HEAD)
    for number, header in enumerate(headers):
        side: Any = "right" if number else "left"
        table.add_column(Text(printable(header)), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=200).print(table)


def print_result(result: dict[str, Any]) -> None:
    """The result of `qat train` or `qat eval`."""
    metric, sets = result["metric"], result.get("sets", {"": result})
    labels = {
        stage: label.format(steps=result["config"]["steps"])
        for stage, label in (_SERVED if result.get("as_served") else _STAGES).items()
        if stage in result["loss"]
    }
    if "qat" in labels and not result["config"]["steps"]:
        method = "GPTQ" if result["config"]["recipe"] == "gptq" else "solved"
        labels["qat"] = f"{method}, with no training"
    _print_generations(result.get("generations", {}), labels)
    styles = {metric: ".4g", "loss": ".4f"}  # one entry, if the task has no other figure
    if "sets" in result:
        rows = [
            [f"{name}: {label}", *(_number(x[name][stage], style) for x in sets.values())]
            for name, style in styles.items()
            for stage, label in labels.items()
        ]
    else:
        rows = [
            [label, *(_number(result[name][stage], style) for name, style in styles.items())]
            for stage, label in labels.items()
        ]
    print_table(("held out", *result.get("sets", styles)), rows)
    _print_fidelity(sets, labels)
    if "harness" in result:
        _print_harness(result["harness"], labels)
    if "sets" in result and "recovery" in result:
        _print_recoveries(result)
    else:
        _print_recovery(result)


def _print_generations(generations: dict[str, dict[str, str]], labels: dict[str, str]) -> None:
    def brief(text: str) -> str:
        line = printable(text)
        return line if len(line) <= _LONGEST else line[:_LONGEST] + "..."

    width = max(map(len, labels.values()))
    for prompt, texts in generations.items():
        print(f"\n> {brief(prompt)}")
        for stage in filter(texts.__contains__, labels):
            print(f"  {labels[stage]:<{width}}  {brief(texts[stage])}")


def _number(value: float | None, style: str) -> str:
    return "nan" if value is None else format(value, style)


def _with_interval(figure: dict[str, Any] | None, style: str) -> str:
    if figure is None:
        return ""
    text = _number(figure["value"], style)
    if "count" in figure:
        text = f"{figure['count']} of {figure['of']}"
    if "interval" in figure:
        text += " ({} to {})".format(*(_number(end, style) for end in figure["interval"]))
    return text


def _print_fidelity(sets: dict[str, Any], labels: dict[str, str]) -> None:
    columns = [figures.get("fidelity", {}) for figures in sets.values()]
    rows = [
        [f"{title}: {label}", *(_with_interval(x[stage].get(name), style) for x in columns)]
        for name, (title, style) in _FIDELITY.items()
        for stage, label in labels.items()
        if name in columns[0].get(stage, ())
    ]
    if rows:
        print_table(("against float (95% interval)", *sets), rows)
    if columns[0].get("qat", {}).get("against") == "control":
        print("QAT and the control's cast are measured against the control, and not its start.")


def _print_harness(harness: dict[str, Any], labels: dict[str, str]) -> None:
    def cell(figure: dict[str, Any] | None) -> str:
        if figure is None:
            return ""
        error = f" ± {_number(figure['stderr'], '.4f')}" if "stderr" in figure else ""
        return _number(figure["value"], ".4f") + error

    scores = {labels[x]: harness["scores"][x] for x in labels if x in harness["scores"]}
    rows = [
        [name, str(first.get("shots", "")), str(first["examples"])]
        + [cell(figures.get(name)) for figures in scores.values()]
        for name, first in harness["scores"]["float"].items()
    ]
    title = "harness, as chat" if harness["chat"] else "harness"
    print_table((f"{title} (± standard error)", "shots", "examples", *scores), rows)


def _print_recoveries(result: dict[str, Any]) -> None:
    sets = result["sets"]
    shares = [
        {"value": x["recovery"], "interval": x["recovery_interval"]}
        if "recovery_interval" in x
        else None
        for x in sets.values()
    ]
    cells = [_with_interval(x, ".0%") or "none" for x in (*shares, result.get("mean_recovery"))]
    print_table(("(95% interval)", *sets, "mean"), [["recovery", *cells]])
    for name, figures in sets.items():
        if "recovery_withheld" in figures:
            print(f"There is no recovery for {printable(name)}: {figures['recovery_withheld']}.")


def _print_recovery(result: dict[str, Any]) -> None:
    loss = result["loss"]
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
    rows = [["float", "", f"{result['float']:.4f}"]]
    for found in result["budgets"]:
        losses, single = found["random"], found.get("single")
        figures = f"{found['bits']:.3f}", f"{found['loss']:.4f}"
        alone = ["", "", ""]
        if isinstance(single, dict):
            alone = [single["format"], f"{single['bits']:.3f}", f"{single['loss']:.4f}"]
        at_random = [f"{min(losses):.4f}", f"{statistics.mean(losses):.4f}"] if losses else []
        rows.append([str(folder / found["rules"]), *figures, *alone, *at_random])
    headers = "rules", "bits", "held-out loss", "best single format", "its bits", "its loss"
    print_table((*headers, f"best of {trials} at random", "their mean"), rows)
    if "searched_on" not in result:
        print(
            "An earlier release made this result. It tried no single format, and with no --train "
            "it searched on --eval. Use another --out to search again."
        )


def print_ranking(rows: Sequence[Any], figure: str) -> None:
    """The rows of an ablation study, with their `figure` on each set, or its standard error."""
    beside = f"{figure} on ", f"{rows[0].figure} stderr"
    sets = list(dict.fromkeys(x for row in rows for x in row.metrics if x.startswith(beside)))

    def cells(row: Any) -> list[str]:
        interval = "" if row.low is None else f"{row.low:+.4f} to {row.high:+.4f}"
        figures = [
            "" if x is None else f"{x:.4f}"
            for x in (row.value, *map(row.metrics.get, sets), row.difference, row.seed_spread)
        ]
        return [
            row.variant.name,
            f"{row.bits:.2f}",
            *figures,
            interval if row.status == "ok" else row.status,
        ]

    print_table(
        (
            "variant",
            "bits",
            rows[0].figure,
            *sets,
            "difference",
            "spread over seeds",
            "95% interval",
        ),
        map(cells, rows),
    )
