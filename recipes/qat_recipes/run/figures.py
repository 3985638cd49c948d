"""From each stage's evaluation to the figures in result.json."""

import math
from typing import Any

import numpy as np

from qat_recipes.run.evaluation import Evaluation
from qat_recipes.run.module import Score
from qat_recipes.run.recovery import (
    FEWEST_BATCHES,
    mean_recovery,
    paired_interval,
    resamples,
    summarise,
)

_Z = 1.96


def figures_of(
    stages: dict[str, Evaluation], names: list[str], is_own_control: bool
) -> dict[str, Any]:
    """The first set's figures, and under "sets" those of each, if there are several."""
    sets = [{stage: x.sets[n] for stage, x in stages.items()} for n in range(len(names))]
    against = {"direct_cast": "float", "control_cast": "control"}
    if "qat" in stages:
        against["qat"] = stages["qat"].against or (
            "control" if "control_cast" in stages else "float"
        )
    each = [
        summarise(scores, is_own_control) | {"fidelity": _fidelity(scores, against)}
        for scores in sets
    ]
    figures = dict(each[0])
    if len(sets) > 1:
        figures["sets"] = dict(zip(names, each, strict=True))
        if all(one.get("recovery") is not None for one in each):
            figures["mean_recovery"] = mean_recovery(sets, is_own_control)
    if prompts := stages["float"].generations:
        figures["generations"] = {
            prompt: {s: x.generations[prompt] for s, x in stages.items() if prompt in x.generations}
            for prompt in prompts
        }
    if about := stages["float"].harness:
        same = [s for s, x in stages.items() if x.harness.get("digest") == about["digest"]]
        figures["harness"] = about | {"scores": {s: stages[s].harness["scores"] for s in same}}
    if "qat" in stages and stages["qat"].history:
        figures["history"] = [
            {"step": look["step"], "loss": dict(zip(names, look["losses"], strict=True))}
            for look in stages["qat"].history
        ]
    return figures


def _fidelity(scores: dict[str, Score], against: dict[str, str]) -> dict[str, Any]:
    """For each quantized stage, how far it is from its float model."""
    figures = {}
    for stage in filter(against.__contains__, scores):
        own, exact = scores[stage], scores[against[stage]]
        added = np.subtract(own.batch_losses, exact.batch_losses)
        found = {"against": against[stage], "added_loss": _mean(added, own)}
        if own.batch_kl:
            found |= {"kl": _mean(own.batch_kl, own), "agreement": _mean(own.batch_agreement, own)}
        if own.window_losses and exact.window_losses:
            found["worst_window"] = _worst(np.subtract(own.window_losses, exact.window_losses))
            cast = scores["control_cast" if against[stage] == "control" else "direct_cast"]
            if stage == "qat" and cast.window_losses:
                found["worse_windows"] = _count(
                    ~np.less_equal(own.window_losses, cast.window_losses)
                )
        figures[stage] = found
    return figures


def _mean(by_batch: Any, score: Score) -> dict[str, Any]:
    weights = np.array(score.batch_weights)
    values, weights = np.array(by_batch)[weights > 0], weights[weights > 0]
    figure: dict[str, Any] = {"value": float(np.average(values, weights=weights))}
    if len(values) >= FEWEST_BATCHES and np.isfinite(values).all():
        figure["interval"] = list(paired_interval(values, weights))
    return figure


def _worst(added: np.ndarray) -> dict[str, Any]:
    figure: dict[str, Any] = {"value": float(added.max()), "window": int(added.argmax())}
    if len(added) >= FEWEST_BATCHES and np.isfinite(added).all():
        maxima = [added[pick].max() for pick in resamples(len(added))]
        figure["interval"] = np.percentile(maxima, [2.5, 97.5]).tolist()
    return figure


def _count(flags: np.ndarray) -> dict[str, Any]:
    """With Wilson's interval of the share, since a bootstrap of no cases would have no width."""
    count, total = int(flags.sum()), len(flags)
    centre, reach = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    interval = [min(max((centre + x) / (total + _Z**2), 0), 1) for x in (-reach, reach)]
    return {"value": count / total, "interval": interval, "count": count, "of": total}
