"""The learning rate over a run: a linear warm-up, and then one of these shapes."""

import math
from collections.abc import Callable

# Each takes the share of the decay that is still to come.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda left: left,
    "cosine": lambda left: math.sin(left * math.pi / 2) ** 2,
    "trapezoid": lambda left: min(1.0, 5 * left),
    "constant": lambda left: 1.0,
}


def share_of_peak(schedule: str, steps: int, warmup: float) -> Callable[[int], float]:
    """The rate at each step, over the peak. It is never zero, so no step is wasted."""
    rising = max(1, math.ceil(warmup * steps))

    def share(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return SCHEDULES[schedule]((steps - step) / (steps - rising + 1))

    return share
