"""The plot of a search over several budgets."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from qat.utils import replacing
from qat_recipes.ablation.plots import STYLE


def write_curve(result: dict[str, Any], path: Path) -> None:
    """Held-out loss against bits, for the searched choices and the random ones."""
    found = sorted(result["budgets"], key=lambda point: point["bits"])
    at_random = [(point["bits"], loss) for point in found for loss in point["random"]]
    with matplotlib.rc_context(STYLE), replacing(path) as draft:
        figure = Figure((7, 3.6), layout="constrained")
        axes = figure.subplots()
        if at_random:
            axes.plot(*zip(*at_random, strict=True), "x", color="gray", label="at random")
        axes.plot([p["bits"] for p in found], [p["loss"] for p in found], "o-", label="searched")
        axes.axhline(result["float"], color="black", linestyle=":", label="float")
        axes.autoscale()
        axes.set(xlabel="bits for each weight", ylabel="held-out loss")
        figure.legend(loc="outside right upper")
        figure.savefig(draft, format="svg", metadata={"Date": None})
