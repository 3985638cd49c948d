"""Choosing a format for each layer under a budget of average weight bits."""

import glob
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch import nn

from qat.exporting import format_for, supports_layer
from qat.model import fused_groups, pretrained_models
from qat.model.bits import FLOAT_BITS, layer_size
from qat.spec import Spec


class Option(NamedTuple):
    """One way to store a group: a preset or None for float, its bits, and the loss that it adds."""

    preset: str | None
    bits: int
    loss: float


class Group(NamedTuple):
    """Layers that must share a format, because runtimes fuse them."""

    names: tuple[str, ...]
    elements: int
    options: list[Option]


Choice: TypeAlias = list[Option]


def groups_of(model: nn.Module, names: Sequence[str]) -> list[Group]:
    """The named layers in groups, each with float as its one option so far."""
    name_of = {model.get_submodule(name): name for name in names}
    together: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for siblings in fused_groups(model):
        fused = tuple(name_of[layer] for layer in siblings if layer in name_of)
        together |= dict.fromkeys(fused, fused)
    groups = []
    for layer_names in dict.fromkeys(together.values()):
        elements = sum(layer_size(model.get_submodule(name))[0] for name in layer_names)
        groups.append(Group(layer_names, elements, [Option(None, FLOAT_BITS * elements, 0.0)]))
    return groups


def can_take(group: Group, model: nn.Module, preset: str, runtime: str | None) -> bool:
    """Whether the format that the model ships in can hold `preset` at this group's widths."""
    if not pretrained_models(model) or format_for(None, runtime) != "compressed-tensors":
        return True
    layers = map(model.get_submodule, group.names)
    return all(supports_layer(layer, Spec.preset(preset)) for layer in layers)


def add_option(
    groups: list[Group],
    model: nn.Module,
    preset: str,
    losses: dict[str, float],
    runtime: str | None = None,
) -> None:
    """Offer `preset`, with which `model` is prepared, to each group that can ship in it."""
    for group in groups:
        layers = [model.get_submodule(name) for name in group.names]
        if can_take(group, model, preset, runtime):
            bits, loss = (
                sum(layer_size(layer)[1] for layer in layers),
                sum(losses[name] for name in group.names),
            )
            group.options.append(Option(preset, bits, loss))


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


def rules_of(groups: list[Group], choice: Choice) -> dict[str, str | None]:
    """A choice as rules, one for each layer."""
    return {
        glob.escape(name): option.preset
        for group, option in zip(groups, choice, strict=True)
        for name in group.names
    }


def _climb(
    groups: list[Group],
    budget: float,
    pick: Callable[[list[tuple[int, Option]], Choice], tuple[int, Option] | None],
) -> Choice:
    choice = [min(group.options, key=lambda option: (option.bits, option.loss)) for group in groups]
    if average_bits(groups, choice) > budget:
        raise ValueError(
            f"bits must be at least {average_bits(groups, choice):.3f} with these formats; "
            f"got {budget}"
        )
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
