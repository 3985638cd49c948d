"""A study's results.csv and its self-contained report.html."""

import base64
import csv
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from qat.utils import write_text
from qat_recipes.ablation import plots
from qat_recipes.ablation.grid import Study
from qat_recipes.ablation.statistics import Row

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
)


def write_report(
    folder: Path,
    study: Study,
    metric: str,
    higher_is_better: bool,
    rows: list[Row],
) -> None:
    """Write results.csv and report.html in `folder`."""
    labels = {axis: list(values) for axis, values in study.axes().items()}
    extra = list(dict.fromkeys(name for row in rows for name in row.metrics))
    write_text(folder / "results.csv", _csv(list(labels), metric, extra, rows))
    with matplotlib.rc_context(plots.STYLE):
        figures = {
            f"{metric[:1].upper()}{metric[1:]} against bits": plots.against_bits(
                rows, metric, higher_is_better
            ),
            "Heat map": plots.heat_map(rows, labels, metric, higher_is_better),
            "Training curves": plots.training_curves(rows),
        }
        images = {
            title: _data_url(figure) for title, figure in figures.items() if figure is not None
        }
    page = _TEMPLATES.get_template("report.html").render(
        study=study,
        metric=metric,
        axes=labels,
        extra=extra,
        rows=rows,
        images=images,
    )
    write_text(folder / "report.html", page)


def _csv(axes: list[str], metric: str, extra: list[str], rows: list[Row]) -> str:
    lines: list[list[Any]] = [
        [
            "variant",
            *axes,
            "bits",
            metric,
            *extra,
            "difference",
            "low",
            "high",
            "seed_spread",
            "status",
        ]
    ]
    for row in rows:
        labels, figures = map(row.variant.labels.get, axes), map(row.metrics.get, extra)
        compared = row.difference, row.low, row.high, row.seed_spread
        lines.append(
            [row.variant.name, *labels, row.bits, row.value, *figures, *compared, row.status]
        )
    text = io.StringIO()
    csv.writer(text).writerows([_as_text(cell) for cell in line] for line in lines)
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{cell}"
        if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        else cell
    )


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
