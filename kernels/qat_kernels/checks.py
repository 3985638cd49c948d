"""Argument checks whose errors name the field, the value and the valid choices."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any


def one_of(field: str, value: object, names: Collection[str], also: str = "") -> str:
    """Check that a value is one of some names, ignoring case and surrounding space.

    Args:
        field: What the error calls the value.
        value: The value.
        names: The choices, in lower case.
        also: Other choices for the error to mention, which the caller handles.

    Returns:
        The name that it spells.

    Raises:
        ValueError: It is another string.
        TypeError: It is not a string.
    """
    if isinstance(value, str) and value.strip().lower() in names:
        return value.strip().lower()
    choices = ", ".join(names) + (f", or {also}" if also else "")
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{field} must be one of {choices}; got {value!r}")


def integer(field: str, value: object, low: int, high: int | None = None) -> int:
    """Check that a value is an integer in a range.

    Args:
        field: What the error calls the value.
        value: The value.
        low: The least that it may be.
        high: The most that it may be, or None for no limit.

    Returns:
        The value as an int.

    Raises:
        ValueError: It is out of range.
        TypeError: It is not an integer.
    """
    wanted = f"an integer of at least {low}" if high is None else f"an integer from {low} to {high}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{field} must be {wanted}; got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        raise ValueError(f"{field} must be {wanted}; got {value!r}")
    return int(value)


def number(field: str, value: object, low: float, high: float = math.inf) -> float:
    """Check that a value is a finite number in a range.

    Args:
        field: What the error calls the value.
        value: The value.
        low: The least that it may be.
        high: The most that it may be.

    Returns:
        The value as a float.

    Raises:
        ValueError: It is anything else.
    """
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{field} must be a finite number from {low} to {high}; got {value!r}")
    return float(value)


def known_keys(owner: str, values: object, keys: Collection[str]) -> dict[str, Any]:
    """Check that a mapping has only known keys, ignoring case and surrounding space.

    Args:
        owner: What the error calls the mapping.
        values: The mapping.
        keys: The keys that it may have.

    Returns:
        A copy, with each key spelled as in `keys`.

    Raises:
        ValueError: A key is unknown, or given twice.
        TypeError: `values` is not a mapping.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} must be a mapping with keys {', '.join(keys)}; got {values!r}")
    spelled: dict[str, Any] = {}
    for key, value in values.items():
        name = one_of(f"a key of {owner}", key, keys)
        if name in spelled:
            raise ValueError(f"{owner} sets {name} twice")
        spelled[name] = value
    return spelled
