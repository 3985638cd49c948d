"""Telling a frozen teacher, which stays in float, from a frozen part of the model that ships."""

import glob
import re
from collections.abc import Iterator, Sequence

from torch import nn

from qat.layers.base import QuantLayer
from qat.model.prepare import prepare
from qat.model.registry import FLOAT_REASON, replacement_for
from qat.model.swap import unwrapped
from qat.rules import Rules, covered_modules
from qat.spec import Spec

# Only the name tells: a backbone is as frozen as a teacher, and a first block as like the next.
# An averaged copy is not among them, as it is often what is served.
_TEACHER_NAME = re.compile(r"(.*_)?teachers?\d*(_.*)?|ref(erence)?(_(model|net|policy))?")
_REASON = "frozen teacher, in float unless a rule or target names it"


def is_frozen(module: nn.Module) -> bool:
    """Whether `module` has parameters, and trains none of them."""
    return {weight.requires_grad for weight in module.parameters()} == {False}


def find_teachers(model: nn.Module) -> list[str]:
    """The names of the outermost frozen submodules that are named like a teacher."""
    found: list[str] = []
    for name, module in model.named_modules(remove_duplicate=False):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower()
        if _TEACHER_NAME.fullmatch(words) and is_frozen(module) and not _within(name, found):
            found.append(name)
    # With nothing else to quantize, it is the model: a teacher may be tested alone.
    rest = set(model.modules()) - _held_only_by(model, found)
    return found if any(map(replacement_for, rest)) else []


def refuse_unclear_parts(
    model: nn.Module, teachers: Sequence[str], by_default: Spec | str | None, rules: Rules
) -> None:
    """Raise ValueError if a frozen model beside the trained one would be converted unasked.

    `by_default` is whatever quantizes the parts that no rule matches, or None.
    """
    if is_frozen(model):
        return
    parts = [name for name in _frozen_models(model) if not _within(name, teachers)]
    if not parts:
        return
    covered = covered_modules(model, rules)
    settled = _named_by_rules(model, [*teachers, *parts], rules) | _held_only_by(model, teachers)
    unclear = _held_only_by(model, parts) - settled
    for name in parts:
        for layer in filter(replacement_for, unclear.intersection(_at(model, name))):
            matching = (rules[pattern] for pattern in rules if layer in covered[pattern])
            if next(matching, by_default) is not None:
                raise ValueError(
                    f"{name} is frozen, and QATCallback cannot tell whether it is a teacher or a "
                    "part of the model that will be served. Name the model with target=, or leave "
                    f'{name} in float with rules={{{name!r}: None}}, or pass target="" to '
                    "quantize the whole module"
                )


def prepare_beside(
    model: nn.Module,
    teachers: Sequence[str],
    spec: Spec | None,
    rules: Rules,
    attention: Spec | None,
    kv_cache: str | None,
) -> None:
    """`qat.prepare`, but for what only the `teachers` hold and no rule names."""
    in_float = _held_only_by(model, teachers) - _named_by_rules(model, teachers, rules)
    names: list[str] = []
    for name, module in model.named_modules():
        if module in in_float and not _within(name, names) and in_float >= set(module.modules()):
            names.append(name)
    first: Rules = dict.fromkeys(map(glob.escape, names))
    prepare(model, spec, first | rules, attention=attention, kv_cache=kv_cache)
    for module in in_float:
        if FLOAT_REASON in vars(module) and not isinstance(module, QuantLayer):
            vars(module)[FLOAT_REASON] = _REASON


def _frozen_models(holder: nn.Module, prefix: str = "") -> Iterator[str]:
    """The frozen children that are more than one layer. A ModuleDict only holds its own."""
    for name, child in holder.named_children():
        if not is_frozen(child):
            if isinstance(child, nn.ModuleDict):
                yield from _frozen_models(child, f"{prefix}{name}.")
        elif replacement_for(unwrapped(child)) is None:
            yield prefix + name


def _named_by_rules(model: nn.Module, parts: Sequence[str], rules: Rules) -> set[nn.Module]:
    """What the rules cover that match only in these parts. "*.q_proj" is meant for the student."""
    inside = {module for name in parts for module in _at(model, name)}
    covered = covered_modules(model, rules).values() if inside else ()
    return {module for modules in covered if modules <= inside for module in modules}


def _held_only_by(model: nn.Module, parts: Sequence[str]) -> set[nn.Module]:
    """The modules in these parts, less those that the rest of the model shares."""
    named = list(model.named_modules(remove_duplicate=False))
    return {m for _, m in named} - {m for name, m in named if not _within(name, parts)}


def _at(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """The modules in a part, if it is there: a module may be built again without its teacher."""
    return (m for held, m in model.named_modules(remove_duplicate=False) if _within(held, [name]))


def _within(name: str, parts: Sequence[str]) -> bool:
    return any(name == part or name.startswith(f"{part}.") for part in parts)
