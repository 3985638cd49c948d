"""From flags and YAML files to a checked dataclass, by way of jsonargparse."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from jsonargparse import ArgumentParser

from qat_kernels.checks import known_keys

Settings = TypeVar("Settings")


class Parser(ArgumentParser):
    """Raises its errors, so that the command reports them as it does all others."""

    def error(self, message: str, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            re.sub(r"Parser key \"(.*?)\":", r"\1:", message.removeprefix("Validation failed: "))
        )


def parser_for(settings: type, command: str = "") -> Parser:
    """One flag for each field of a dataclass, with help from the `Attributes` of its docstring."""
    description, _, attributes = (inspect.getdoc(settings) or "").partition("Attributes:")
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", attributes, re.MULTILINE))
    parser = Parser(prog=f"qat {command}", description=description, allow_abbrev=False)
    for field in dataclasses.fields(settings):
        flags = dict.fromkeys([f"--{field.name.replace('_', '-')}", f"--{field.name}"])
        options: dict[str, Any] = {"nargs": "?", "const": True} if field.type is bool else {}
        if field.default is not dataclasses.MISSING:
            options["default"] = field.default
        parser.add_argument(
            *flags, type=field.type, help=" ".join(helps[field.name].split()), **options
        )
    return parser


def given_flags(parser: Parser, arguments: Sequence[str]) -> dict[str, Any]:
    """Only the settings that the command line gives."""
    return parser.parse_args(list(arguments), defaults=False, env=False).as_dict()


def build(settings: type[Settings], *layers: Mapping[str, Any]) -> Settings:
    """The dataclass with the values of each layer over those of the layers before it."""
    names = [field.name for field in dataclasses.fields(settings)]  # type: ignore[arg-type]
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in known_keys("the settings", with_underscores(layer), names).items():
            merges = name == "trainer" and isinstance(value, Mapping)
            values[name] = {**values.get(name, {}), **value} if merges else value
    # jsonargparse would take the dots in a rule's pattern for nesting.
    kept = {name: values.pop(name) for name in ("rules",) if isinstance(values.get(name), Mapping)}
    checked = parser_for(settings).parse_object(values, defaults=False, env=False).as_dict()
    return settings(**{name: value for name, value in checked.items() if name in values}, **kept)


def with_underscores(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {key.replace("-", "_") if isinstance(key, str) else key: v for key, v in values.items()}
