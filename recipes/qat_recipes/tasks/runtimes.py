"""The specs that a run trains with, once it names the runtime that will serve it."""

from collections.abc import Mapping
from typing import Any

import qat
from qat.exporting import spec_for_runtime
from qat.rules import Rules, as_rules
from qat.spec import as_spec


def served_spec(given: Any, runtime: str | None, name: str = "spec") -> qat.Spec:
    """The spec with the runtime's scale rules. ValueError if `given` spells out others."""
    spec = as_spec(given, name)
    if runtime is None:
        return spec
    served = spec_for_runtime(spec, runtime)
    for role, fields in _entries(given).items():
        for field in ("scale", "scale_rounding"):
            if field not in _entries(fields) or role not in spec.casts:
                continue
            own, wanted = (getattr(x.casts[role], field) for x in (spec, served))
            if own != wanted:
                raise ValueError(
                    f"{name} gives the {role} {field}={own!r}, and {runtime} serves it with "
                    f"{wanted!r}; leave out that field, or the runtime"
                )
    return served


def served_rules(given: Any, runtime: str | None) -> Rules:
    """As `served_spec`, for each of the rules."""
    rules = as_rules(given)
    if runtime is None or not isinstance(given, Mapping):
        return rules
    spelled = {pattern.strip(): spec for pattern, spec in reversed(list(given.items()))}
    return {
        pattern: spec and served_spec(spelled[pattern], runtime, f"the rule {pattern!r}")
        for pattern, spec in rules.items()
    }


def _entries(values: Any) -> dict[str, Any]:
    values = values.to_dict() if isinstance(values, qat.Spec | qat.Cast) else values
    if not isinstance(values, Mapping):
        return {}
    return {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
