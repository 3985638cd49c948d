"""Argument checks whose errors name the field, the value and the valid choices."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any


def one_of(field: str, value: object, names: Collection[str], also: str = "") -> str:
    """Return the name that `value` spells, ignoring case and surrounding space."""
    if isinstance(value, str) and value.strip().lower() in names:
        return value.strip().lower()
    choices = ", ".join(names) + (f", or {also}" if also else "")
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{field} must be one of {choices}; got {value!r}")


def integer(field: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int in [low, high]."""
    wanted = f"an integer of at least {low}" if high is None else f"an integer from {low} to {high}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{field} must be {wanted}; got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        raise ValueError(f"{field} must be {wanted}; got {value!r}")
    return int(value)


def known_keys(owner: str, values: object, keys: Collection[str]) -> dict[str, Any]:
    """Return the mapping `values` with each key spelled as in `keys`."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} must be a mapping with keys {', '.join(keys)}; got {values!r}")
    spelled: dict[str, Any] = {}
    for key, value in values.items():
        name = one_of(f"a key of {owner}", key, keys)
        if name in spelled:
            raise ValueError(f"{owner} sets {name} twice")
        spelled[name] = value
    return spelled
