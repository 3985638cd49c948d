"""From each stage's score to a run's figures, and how much of the cast's loss was won back."""

import math
from typing import Any

from qat_recipes.run.module import Score


def summarise(scores: dict[str, Score], is_own_control: bool) -> dict[str, Any]:
    """Each figure by stage, and the share of the direct cast's loss that training won back."""
    names = list(scores["float"].metrics)
    figures: dict[str, Any] = {
        name: {stage: s.metrics[name] for stage, s in scores.items()} for name in names
    }
    loss = figures["loss"] = {stage: score.loss for stage, score in scores.items()}
    if "control" in scores:
        figures["recovery"] = recovery(loss["control"], loss["control_cast"], loss["qat"])
    elif "qat" in scores and is_own_control:
        figures["recovery"] = recovery(loss["float"], loss["direct_cast"], loss["qat"])
    return {"metric": names[0] if names else "loss", **figures}


def recovery(in_float: float, direct_cast: float, trained: float) -> float | None:
    """None where the cast lost nothing to win back."""
    share = (
        (direct_cast - trained) / (direct_cast - in_float) if direct_cast > in_float else math.nan
    )
    return share if math.isfinite(share) else None
