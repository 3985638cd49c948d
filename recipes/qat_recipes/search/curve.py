"""The plot of a search over several budgets."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from qat.utils import replacing
from qat_recipes.ablation.plots import STYLE


def write_curve(result: dict[str, Any], path: Path) -> None:
    """Held-out loss against bits, for the search, the best single formats and random choices."""
    found = sorted(result["budgets"], key=lambda point: point["bits"])
    at_random = [(point["bits"], loss) for point in found for loss in point["random"]]
    fitting = (point.get("single") for point in found)
    singles = {x["format"]: (x["bits"], x["loss"]) for x in fitting if isinstance(x, dict)}
    with matplotlib.rc_context(STYLE), replacing(path) as draft:
        figure = Figure((7, 3.6), layout="constrained")
        axes = figure.subplots()
        if at_random:
            axes.plot(*zip(*at_random, strict=True), "x", color="gray", label="at random")
        axes.plot([p["bits"] for p in found], [p["loss"] for p in found], "o-", label="searched")
        if singles:
            style: Any = {"markersize": 11, "fillstyle": "none", "label": "best single format"}
            axes.plot(*zip(*singles.values(), strict=True), "s", **style)
        for name, place in singles.items():
            axes.annotate(name, place, (9, 3), textcoords="offset points")
        axes.axhline(result["float"], color="black", linestyle=":", label="float")
        axes.autoscale()
        axes.set(xlabel="bits for each weight", ylabel="held-out loss")
        figure.legend(loc="outside right upper")
        figure.savefig(draft, format="svg", metadata={"Date": None})
