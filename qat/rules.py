"""Rules: patterns over module names, each with the spec of the layers that it matches."""

import difflib
import fnmatch
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import nn

from qat._utils.yaml_files import read_values
from qat.spec import Spec, SpecLike, as_spec

__all__ = ["Rules", "as_rules", "load_rules", "rules_to_dict"]

Rules: TypeAlias = dict[str, Spec | None]
RulesLike: TypeAlias = Mapping[str, SpecLike] | os.PathLike[str] | None


def as_rules(value: RulesLike) -> Rules:
    """Check rules, and turn each one's spec into a `Spec`.

    Args:
        value: A mapping from patterns to specs or None; a `Path` to a file of them; or None.

    Returns:
        The rules, in their order.

    Raises:
        ValueError: A spec is wrong. The message names its pattern.
        TypeError: `value`, a pattern or a spec has the wrong type.
    """
    if isinstance(value, os.PathLike):
        return load_rules(value)
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"rules must map patterns to a spec or None; got {value!r}")
    rules: Rules = {}
    for pattern, spec in (value or {}).items():
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern in rules must be a string, so quote it; got {pattern!r}")
        try:
            rules.setdefault(pattern.strip(), None if spec is None else as_spec(spec))
        except (TypeError, ValueError) as error:
            raise type(error)(f"rule {pattern!r}: {error}") from None
    return rules


def load_rules(path: str | os.PathLike[str]) -> Rules:
    """Read rules for `qat.prepare` from a file.

    Args:
        path: A YAML or JSON file that maps patterns to specs, or to null for float.

    Returns:
        The rules, in their order.

    Raises:
        ValueError: The file is malformed, or a spec in it is wrong.
        OSError: The file cannot be read.
    """
    values = read_values(path)
    try:
        return as_rules(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def rules_to_dict(rules: Rules) -> dict[str, Any]:
    """Spell rules out as plain values.

    Args:
        rules: What `as_rules` returns.

    Returns:
        A mapping that JSON and YAML can hold.
    """
    return {pattern: None if spec is None else spec.to_dict() for pattern, spec in rules.items()}


def covered_modules(model: nn.Module, rules: Rules) -> dict[str, set[nn.Module]]:
    """For each pattern, the modules that it matches under any of their names, and all they hold."""
    modules = dict(model.named_modules(remove_duplicate=False))
    covered = {}
    for pattern in rules:
        names = fnmatch.filter(modules, pattern)
        if not names:
            endings = [name for name in modules if name.endswith(f".{pattern}")]
            close = endings[:3] or difflib.get_close_matches(pattern, modules, cutoff=0.3)
            hint = f"; the closest names are {', '.join(map(repr, close))}" if close else ""
            raise ValueError(f"the pattern {pattern!r} in rules matches no module{hint}")
        covered[pattern] = {held for name in names for held in modules[name].modules()}
    return covered
