"""The report's figures."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

from qat_recipes.ablation.grid import Variant
from qat_recipes.ablation.statistics import Row

# Names from the user are drawn as they are, never read as formulas.
STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "qat",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_CURVES = 20


def against_bits(rows: list[Row], metric: str, higher_is_better: bool) -> Figure | None:
    """Every variant, with those named that nothing as small beats."""
    scored = [(row.bits, row.value, row.variant) for row in rows if row.value is not None]
    if not scored:
        return None
    figure = Figure((8, 4), layout="constrained")
    axes, sign, front = figure.subplots(), -1 if higher_is_better else 1, list[Any]()
    for point in sorted(scored, key=lambda point: (point[0], sign * point[1])):
        if not front or sign * point[1] < sign * front[-1][1]:
            front.append(point)
    others = axes.scatter([p[0] for p in scored], [p[1] for p in scored], color="silver")
    axes.plot([p[0] for p in front], [p[1] for p in front], color="gray", linewidth=1, zorder=0)
    marks = [axes.scatter(bits, value) for bits, value, _ in front]
    names = [_short(variant) for *_, variant in front]
    figure.legend([*marks, others], [*names, "the others"], loc="outside right upper", fontsize=8)
    axes.set(xlabel="bits for each weight", ylabel=metric)
    return figure


def heat_map(
    rows: list[Row], axes_labels: dict[str, list[str]], metric: str, higher_is_better: bool
) -> Figure | None:
    """Format by scale rule, or else the first two axes, averaged over any others."""
    preferred = sorted(
        axes_labels,
        key=lambda axis: (not axis.endswith("format"), not axis.endswith("scale_rounding")),
    )
    if len(preferred) < 2:
        return None
    down, along = preferred[:2]
    values = np.full((len(axes_labels[down]), len(axes_labels[along])), np.nan)
    for i, j in np.ndindex(values.shape):
        wanted = {down: axes_labels[down][i], along: axes_labels[along][j]}.items()
        found = [
            row.difference
            for row in rows
            if row.variant.spec and wanted <= row.variant.labels.items()
        ]
        if found and None not in found:
            values[i, j] = np.mean(np.array(found))
    if np.isnan(values).all():
        return None

    figure = Figure((8, 1.5 + 0.45 * len(values)), layout="constrained")
    axes, reach = figure.subplots(), float(np.nanmax(np.abs(values))) or 1.0
    norm = SymLogNorm(reach / 100, vmin=-reach, vmax=reach)
    axes.imshow(
        values,
        cmap=matplotlib.colormaps["RdBu" if higher_is_better else "RdBu_r"],
        norm=norm,
        aspect="auto",
    )
    for (i, j), value in np.ndenumerate(values):
        dark = abs(value) > reach / 8
        axes.text(
            j,
            i,
            "" if np.isnan(value) else f"{value:+.3f}",
            ha="center",
            va="center",
            color="white" if dark else "black",
        )
    axes.set_yticks(range(values.shape[0]), [label[:40] for label in axes_labels[down]])
    axes.set_xticks(range(values.shape[1]), [label[:20] for label in axes_labels[along]])
    axes.set(ylabel=down, xlabel=along, title=f"{metric}, less the baseline's")
    return figure


def training_curves(rows: list[Row]) -> Figure | None:
    trained = [row for row in rows if row.curve][:_MOST_CURVES]
    if not trained:
        return None
    figure = Figure((8, 4.5), layout="constrained")
    axes, lines = figure.subplots(), []
    for row, color in zip(
        trained, matplotlib.colormaps["tab20"](range(_MOST_CURVES)), strict=False
    ):
        window = max(1, len(row.curve) // 30)
        means = np.convolve(row.curve, np.ones(window) / window, "valid")
        lines += axes.plot(np.arange(window, len(row.curve) + 1), means, color=color, linewidth=1.2)
    names = [_short(row.variant) for row in trained]
    figure.legend(lines, names, loc="outside right upper", fontsize=8)
    axes.set(xlabel="batch", ylabel="training loss")
    return figure


def _short(variant: Variant) -> str:
    return (variant.name if variant.spec is None else ", ".join(variant.labels.values()))[:50]
