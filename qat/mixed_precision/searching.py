"""`search`: choose formats by their estimates, then keep what measures best."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

from torch import nn

from qat.exporting import format_for
from qat.mixed_precision import assignment
from qat.mixed_precision.assignment import Choice, Group, Rule
from qat.mixed_precision.estimate import added_losses
from qat.mixed_precision.groups import groups_of, served_rule
from qat.mixed_precision.objective import Objective, TaskLoss
from qat.model.caching import cached_weights
from qat.model.prepare import restore
from qat.model.snapshot import borrowed
from qat.rules import Rules, RulesLike, as_rules
from qat.spec import SpecLike
from qat_kernels.checks import number

FORMATS = ("mxfp4", "nvfp4", "mxfp8")


@dataclass(frozen=True)
class Assignment:
    """A format for each layer, and what it measured.

    Attributes:
        rules: For `qat.prepare`: any rules that were given, then one for each other layer.
        bits: The average for each weight of those other layers, with the scales of its blocks.
        loss: The mean loss on the batches of the search, after `qat.calibrate` on them.
    """

    rules: dict[str, Rule] = field(repr=False)
    bits: float
    loss: float


@dataclass(frozen=True)
class SearchResult(Assignment):
    """The `Assignment` that measured best within one budget.

    Attributes:
        rules: As in `Assignment`.
        bits: As in `Assignment`.
        loss: As in `Assignment`. None of `singles` has less.
        budget: The bits that it was allowed.
        singles: Each format that fits the budget alone, by name, as `uniform_rules` assigns it.
        at_random: `at_random(seed)` gives rules that fill the budget at random, as a baseline.
    """

    budget: float
    singles: dict[str, Assignment]
    at_random: Callable[[int], dict[str, Rule]] = field(repr=False, compare=False)


@overload
def search(
    model: nn.Module, batches: Iterable[Any], forward: Any = None, *, bits: float, **options: Any
) -> SearchResult: ...
@overload
def search(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Any = None,
    *,
    bits: Sequence[float],
    **options: Any,
) -> list[SearchResult]: ...
def search(  # type: ignore[misc]
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    bits: float | Sequence[float],
    formats: Sequence[SpecLike] = FORMATS,
    rules: RulesLike = None,
    loss: str | None = None,
    task_loss: TaskLoss | None = None,
    runtime: str | None = None,
    export_format: str | None = None,
    seed: int = 0,
) -> SearchResult | list[SearchResult]:
    """Choose a format for each layer, within a budget of average weight bits.

    It estimates each layer's loss in each format, as `sensitivity` does. From the smallest
    assignment it keeps taking the upgrade that saves most loss for each bit. It then measures that
    assignment, and each single format that fits, and returns the best. Layers that runtimes fuse
    share a format. The model is left as it was, also after an error; any casts that it has are
    not used.

    Args:
        model: Any module, with no adapters.
        batches: As in `sensitivity`. Keep them apart from the data that you report on.
        forward: As in `sensitivity`.
        bits: The budget, or several, which share their passes. The scales of blocks count, and a
            tensor's one scale does not. Float counts as 16.
        formats: The presets or specs to choose among. Float is always a choice.
        rules: Layers that these match keep them, and do not count in the budget.
        loss: As in `sensitivity`.
        task_loss: As in `sensitivity`.
        runtime: As in `qat.export`. The formats take its scale rules.
        export_format: The `format` of `qat.export`. With its default, a layer of a Hugging Face
            model is offered only what compressed-tensors can hold; "packed" holds anything.
        seed: As in `sensitivity`.

    Returns:
        The result, or a list with one for each budget.

    Raises:
        ValueError: An argument is wrong, a budget is too small for the formats, or as in
            `sensitivity`.
        TypeError: An argument, or what one returns, has the wrong type.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> found = qat.mixed_precision.search(model, [torch.randn(256, 64)], bits=5, loss="kl")
        >>> found.rules, list(found.singles)
        ({'0': 'nvfp4', '1': 'mxfp8'}, ['mxfp4', 'nvfp4'])
        >>> model = qat.prepare(model, rules=found.rules)
    """
    budgets = [number("bits", x, 0) for x in (bits if isinstance(bits, Iterable) else [bits])]
    if isinstance(formats, str) or not isinstance(formats, Sequence):
        raise TypeError(f"formats must be a list of presets or specs; got {formats!r}")
    if not (budgets and formats):
        raise ValueError("neither bits nor formats may be empty")
    names = {served_rule(x, runtime): x for x in formats}
    given, export_format = as_rules(rules), format_for(export_format, runtime)
    objective = Objective(model, batches, forward, loss, task_loss, seed)
    with borrowed(model):
        groups = groups_of(model, list(names), given, export_format)
        assignment.smallest_choice(groups, min(budgets))
        trials, singles = _Trials(objective, groups, given), {}
        for rule, name in names.items():
            if (single := trials.try_format(rule, max(budgets))) is not None:
                singles[str(name if isinstance(name, str) else rule)] = single
        for budget in budgets:
            trials.try_choice(assignment.best_choice(groups, budget))
    results = [_result(groups, given, trials.measured.values(), singles, x) for x in budgets]
    return results if isinstance(bits, Iterable) else results[0]


class _Trials:
    """The assignments that have been measured, each once."""

    def __init__(self, objective: Objective, groups: list[Group], given: Rules) -> None:
        self._objective, self._groups, self._given = objective, groups, given
        self.measured: dict[tuple[Rule, ...], Assignment] = {}

    def try_format(self, rule: Rule, budget: float) -> Assignment | None:
        """Fill in the estimates of a format's options. If it fits alone, measure that too."""
        choice = assignment.uniform_choice(self._groups, rule)
        offered = [(g, x) for g, x in zip(self._groups, choice, strict=True) if x.rule == rule]
        if not offered:
            return None
        self._cast(choice)
        losses = added_losses(self._objective, [name for g, _ in offered for name in g.names])
        for group, option in offered:
            estimated = option._replace(loss=sum(losses[name] for name in group.names))
            group.options[group.options.index(option)] = estimated
        fits = assignment.average_bits(self._groups, choice) <= budget
        return self._measure(choice) if fits else None

    def try_choice(self, choice: Choice) -> None:
        """Measure a choice, unless that has been done."""
        if tuple(option.rule for option in choice) not in self.measured:
            self._cast(choice)
            self._measure(choice)

    def _cast(self, choice: Choice) -> None:
        restore(self._objective.model)
        if any((rules := _rules(self._groups, self._given, choice)).values()):
            self._objective.cast(None, rules)

    def _measure(self, choice: Choice) -> Assignment:
        with cached_weights(self._objective.model):
            loss = self._objective.measure()
        rules = _rules(self._groups, self._given, choice)
        found = Assignment(rules, assignment.average_bits(self._groups, choice), loss)
        self.measured[tuple(option.rule for option in choice)] = found
        return found


def _rules(groups: list[Group], given: Rules, choice: Choice) -> dict[str, Rule]:
    return {**given, **assignment.rules_of(groups, choice)}


def _random_rules(groups: list[Group], given: Rules, budget: float, seed: int) -> dict[str, Rule]:
    return _rules(groups, given, assignment.random_choice(groups, budget, seed))


def _result(
    groups: list[Group],
    given: Rules,
    measured: Iterable[Assignment],
    singles: dict[str, Assignment],
    budget: float,
) -> SearchResult:
    """The best of all that fits, which may have been found for another budget."""
    usable = [x for x in measured if x.bits <= budget and math.isfinite(x.loss)]
    if not usable:
        raise ValueError(f"no assignment within {budget} bits has a finite loss")
    best = min(usable, key=lambda x: (x.loss, x.bits))
    fitting = {name: x for name, x in singles.items() if x.bits <= budget}
    at_random = partial(_random_rules, groups, given, budget)
    return SearchResult(dict(best.rules), best.bits, best.loss, budget, fitting, at_random)
