"""Choosing a format for each layer under a budget of average weight bits."""

import glob
import math
import random
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from qat.spec import Spec

# A value of the rules that `prepare` takes: a preset's name, a spec, or None for float.
Rule: TypeAlias = str | Spec | None


class Option(NamedTuple):
    """One way to store a group: its rule, its bits, and the loss that it is estimated to add."""

    rule: Rule
    bits: int
    loss: float = 0.0


class Group(NamedTuple):
    """Layers that must share a format, because runtimes fuse them. The first option is float."""

    names: tuple[str, ...]
    elements: int
    options: list[Option]


Choice: TypeAlias = list[Option]


def smallest_choice(groups: list[Group], budget: float) -> Choice:
    """The choice with the fewest bits. ValueError if even that does not fit."""
    choice = [min(group.options, key=lambda option: (option.bits, option.loss)) for group in groups]
    if (bits := average_bits(groups, choice)) > budget:
        least = math.ceil(bits * 1000) / 1000
        raise ValueError(f"bits must be at least {least:g} with these formats; got {budget}")
    return choice


def uniform_choice(groups: list[Group], rule: Rule) -> Choice:
    """One format for each group that is offered it, and float for the others."""
    return [next((x for x in g.options if x.rule == rule), g.options[0]) for g in groups]


def best_choice(groups: list[Group], budget: float) -> Choice:
    """From the smallest choice, keep taking the upgrade that saves most loss for each bit."""

    def steepest(upgrades: list[tuple[int, Option]], choice: Choice) -> tuple[int, Option] | None:
        gains = {
            (i, option): (choice[i].loss - option.loss) / (option.bits - choice[i].bits)
            for i, option in upgrades
        }
        best = max(gains, key=gains.__getitem__)
        return best if gains[best] > 0 else None

    return _climb(groups, budget, steepest)


def random_choice(groups: list[Group], budget: float, seed: int) -> Choice:
    """From the smallest choice, take upgrades at random while any fits."""
    generator = random.Random(seed)
    return _climb(groups, budget, lambda upgrades, _: generator.choice(upgrades))


def average_bits(groups: list[Group], choice: Choice) -> float:
    """The bits that a choice spends on each weight, with the scales."""
    return sum(option.bits for option in choice) / sum(group.elements for group in groups)


def rules_of(groups: list[Group], choice: Choice) -> dict[str, Rule]:
    """A choice as rules, one for each layer."""
    return {
        glob.escape(name): option.rule
        for group, option in zip(groups, choice, strict=True)
        for name in group.names
    }


def _climb(
    groups: list[Group],
    budget: float,
    pick: Callable[[list[tuple[int, Option]], Choice], tuple[int, Option] | None],
) -> Choice:
    choice = smallest_choice(groups, budget)
    spare = budget * sum(group.elements for group in groups) - sum(option.bits for option in choice)
    while True:
        upgrades = [
            (i, o)
            for i, group in enumerate(groups)
            for o in group.options
            if 0 < o.bits - choice[i].bits <= spare
        ]
        if not upgrades or (picked := pick(upgrades, choice)) is None:
            return choice
        number, option = picked
        spare -= option.bits - choice[number].bits
        choice[number] = option
