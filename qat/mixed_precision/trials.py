"""Measuring assignments on the batches of a search, and picking among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from qat.layers.base import quantized_layers
from qat.mixed_precision import assignment
from qat.mixed_precision.assignment import Choice, Group, Rule
from qat.mixed_precision.estimate import added_losses
from qat.mixed_precision.objective import Objective
from qat.model.prepare import restore
from qat.rules import Rules


@dataclass(frozen=True)
class Assignment:
    """A format for each layer, and what it measured.

    Attributes:
        rules: For `qat.prepare`: any rules that were given, then one for each other layer.
        bits: The average for each weight of those other layers, with the scales of its blocks.
        loss: The mean loss on the batches of the search, after `qat.calibrate` on them.
        amax: What that calibration stored. `load_state_dict(amax, strict=False)` gives it to the
            prepared model, with no pass.
    """

    rules: dict[str, Rule] = field(repr=False)
    bits: float
    loss: float
    amax: dict[str, Tensor] = field(repr=False, compare=False)


@dataclass(frozen=True)
class SearchResult(Assignment):
    """The `Assignment` that is chosen for one budget.

    Attributes:
        rules: As in `Assignment`.
        bits: As in `Assignment`.
        loss: As in `Assignment`. None of `singles` has less.
        amax: As in `Assignment`.
        budget: The bits that it was allowed.
        singles: Each format that fits the budget alone, by name, as `uniform_rules` assigns it.
        at_random: `at_random(seed)` gives rules that fill the budget at random, as a baseline.
    """

    budget: float
    singles: dict[str, Assignment]
    at_random: Callable[[int], dict[str, Rule]] = field(repr=False, compare=False)


class _Trial(NamedTuple):
    """An assignment, with each batch's mean loss and its share of the terms."""

    found: Assignment
    losses: Tensor
    shares: Tensor

    def beats(self, other: "_Trial") -> bool:
        """Whether it gains more than one standard error, paired over the batches."""
        gains, count = other.losses - self.losses, len(self.losses)
        gain = self.shares @ gains
        variance = (self.shares * (gains - gain)).square().sum() * count / max(count - 1, 1)
        return bool(gain > variance.sqrt())


class Trials:
    """The assignments of one search, each measured once. It prepares the objective's model."""

    def __init__(self, objective: Objective, groups: list[Group], given: Rules) -> None:
        self._objective, self._groups, self._given = objective, groups, given
        self._measured: dict[tuple[Rule, ...], _Trial] = {}
        self._singles: dict[str, _Trial] = {}

    def try_format(self, name: str, rule: Rule, budget: float) -> None:
        """Fill in the estimates of a format's options. If it fits alone, measure that too."""
        choice = assignment.uniform_choice(self._groups, rule)
        offered = [(g, x) for g, x in zip(self._groups, choice, strict=True) if x.rule == rule]
        if not offered:
            return
        self._cast(choice)
        losses = added_losses(self._objective, [layer for g, _ in offered for layer in g.names])
        for group, option in offered:
            estimated = option._replace(loss=sum(losses[layer] for layer in group.names))
            group.options[group.options.index(option)] = estimated
        if assignment.average_bits(self._groups, choice) <= budget:
            self._singles[name] = self._measure(choice)

    def try_choice(self, choice: Choice) -> None:
        """Measure a choice, unless that has been done."""
        if tuple(option.rule for option in choice) not in self._measured:
            self._cast(choice)
            self._measure(choice)

    def best_within(self, budget: float) -> SearchResult:
        """The best of all that fits, which may have been found for another budget."""
        fitting = [x for x in self._measured.values() if x.found.bits <= budget]
        singles = {name: x for name, x in self._singles.items() if x.found.bits <= budget}
        best, single = _least(fitting), _least(list(singles.values()))
        if best is None:
            raise ValueError(f"no assignment within {budget} bits has a finite loss")
        # A mixture was fitted to these batches, so a narrow win is unlikely to hold on others.
        found = (best if single is None or best.beats(single) else single).found
        return SearchResult(
            *(dict(found.rules), found.bits, found.loss, found.amax, budget),
            singles={name: x.found for name, x in singles.items()},
            at_random=partial(_random_rules, self._groups, self._given, budget),
        )

    def _cast(self, choice: Choice) -> None:
        restore(self._objective.model)
        if any((rules := _rules(self._groups, self._given, choice)).values()):
            self._objective.cast(None, rules)

    def _measure(self, choice: Choice) -> _Trial:
        losses, shares = self._objective.measure()
        found = Assignment(
            _rules(self._groups, self._given, choice),
            assignment.average_bits(self._groups, choice),
            float(shares @ losses),
            _stored_amax(self._objective.model),
        )
        trial = self._measured[tuple(x.rule for x in choice)] = _Trial(found, losses, shares)
        return trial


def _least(trials: list[_Trial]) -> _Trial | None:
    finite = (x for x in trials if math.isfinite(x.found.loss))
    return min(finite, key=lambda x: (x.found.loss, x.found.bits), default=None)


def _stored_amax(model: nn.Module) -> dict[str, Tensor]:
    own = {id(x) for layer in quantized_layers(model).values() for x in layer.amax_buffers.values()}
    return {key: x for key, x in model.state_dict(keep_vars=True).items() if id(x) in own}


def _rules(groups: list[Group], given: Rules, choice: Choice) -> dict[str, Rule]:
    return {**given, **assignment.rules_of(groups, choice)}


def _random_rules(groups: list[Group], given: Rules, budget: float, seed: int) -> dict[str, Rule]:
    return _rules(groups, given, assignment.random_choice(groups, budget, seed))
