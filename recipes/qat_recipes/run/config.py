"""From a task's defaults, YAML files and flags to its checked settings."""

import dataclasses
import re
import typing
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import docstring_parser
from jsonargparse import ArgumentParser, Namespace

from qat.utils import known_keys
from qat_recipes.tasks import Settings
from qat_recipes.tasks.registry import BUILT_IN, built_in_settings, recipe_name, task_class

MAPPINGS = ("spec", "rules", "attention", "trainer")
# The flags that take several words.
_LISTS = {"eval": "+", "eval_prompts": "*", "harness_tasks": "*"}
HARNESS = ("harness_tasks", "harness_limit", "harness_shots", "harness_chat", "harness_batch_size")
_OPTIMIZATION = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


class Parser(ArgumentParser):
    """Raises its errors, so that the command reports them as it does all others."""

    def error(self, message: str, *_: Any, **__: Any) -> NoReturn:
        message = message.removeprefix("Validation failed: ")
        raise ValueError(re.sub(r"Parser key \"(.*?)\":", r"\1:", message))


def recipe_of(*layers: Any) -> str:
    """The recipe that the last of these mappings to name one names."""
    given = [layer.get("recipe") for layer in layers if isinstance(layer, Mapping)]
    return recipe_name(next(filter(None, reversed(given)), Settings.recipe))


def resolve(*layers: Mapping[str, Any]) -> Settings:
    """The settings in `layers`, the last winning, over the defaults of the task that they name."""
    recipe = recipe_of(*layers)
    task = task_class(recipe)
    own, others = task.settings_class.declared_defaults(), settings_of_others(recipe)
    values: dict[str, Any] = {}
    defaults, without_data, *rest = (
        known_keys("the settings", with_underscores(layer), [*own, *others])
        for layer in (task.defaults, task.defaults_without_data, *layers, {"recipe": recipe})
    )
    has_data = ChainMap(*reversed(rest), defaults).get("train")
    for given in (defaults, {} if has_data else without_data, *rest):
        for name, value in given.items():
            if name == "eval" and value == [None]:  # as the flag gives null
                value = None
            merges = name == "trainer" and isinstance(value, Mapping)
            values[name] = _plain({**values.get(name, {}), **value} if merges else value)

    for name in others.keys() & values.keys():
        # At its default it asks for nothing. Version 1 of run.json lists every recipe's settings.
        if values.pop(name) != next(iter(others[name].values())).declared_defaults()[name]:
            raise ValueError(
                f"{name} has no effect in the recipe {recipe}, only in {', '.join(others[name])}"
            )
    # jsonargparse would take the dots in a rule's pattern for nesting, and import any class_path.
    nested = [name for name in (*MAPPINGS, "optimizer") if isinstance(values.get(name), Mapping)]
    whole = {name: values.pop(name) for name in nested}
    parsed = _parser_of(task.settings_class).parse_object(values, defaults=False, env=False)
    checked = {name: _plain(value) for name, value in parsed.as_dict().items() if name in values}
    return task.settings_class(**checked, **whole)


def idle_without_training(settings: Settings, given: Mapping[str, Any]) -> list[str]:
    """Those of the `given` settings that do nothing to a direct cast."""
    given, idle = with_underscores(given), ["control", "checkpoint_every", "diagnostics"]
    idle += ["eval_every"]
    if settings.pretrain_steps:  # that stage has its own length and rate, and shares the rest
        return [n for n in given if n in (*idle, "steps", "learning_rate", *settings.qat_only)]
    idle += [*settings.training_only, "pretrain_learning_rate"]
    trainer = [f"trainer.{name}" for name in _OPTIMIZATION if name in given.get("trainer", ())]
    return [name for name in given if name in idle] + trainer


def settings_of_others(recipe: str) -> dict[str, dict[str, type[Settings]]]:
    """The settings that a built-in recipe lacks and others have, each with those others."""
    if recipe not in BUILT_IN:
        return {}
    classes, others = built_in_settings(), dict[str, dict[str, type[Settings]]]()
    own = classes[recipe].declared_defaults()
    for other, cls in classes.items():
        for name in cls.declared_defaults():
            if name not in own:
                others.setdefault(name, {})[other] = cls
    return others


def add_flags(
    parser: Any,
    cls: type[Settings],
    names: Iterable[str],
    defaults: Mapping[str, Any],
    takes_words: bool = True,
) -> None:
    """Add a flag for each of these fields, with its help from the docstrings of `cls`.

    With `takes_words`, a list of text is given as a shell gives it, one word for each item.
    """
    types, helps = typing.get_type_hints(cls), dict[str, str]()
    for base in reversed(cls.__mro__):
        described = docstring_parser.parse(base.__doc__ or "").params
        helps |= {field.arg_name: field.description or "" for field in described}
    for name in names:
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        is_switch = types[name] in (bool, bool | None)
        options: dict[str, Any] = {"nargs": "?", "const": True} if is_switch else {}
        if name in defaults and not isinstance(defaults[name], Mapping):
            options["default"] = defaults[name]
        if takes_words and name in _LISTS:
            options["nargs"] = _LISTS[name]
            types[name] = str | None if name == "eval" else str
            if isinstance(options.get("default"), str):
                options["default"] = [options["default"]]
        text = " ".join(helps.get(name, "").split()).replace("%", "%%")
        parser.add_argument(*flags, type=types[name], help=text, **options)


def with_underscores(values: Any) -> Any:
    """A mapping with its keys spelled as fields are, so that batch-size is batch_size."""
    if not isinstance(values, Mapping):
        return values
    return {key.replace("-", "_") if isinstance(key, str) else key: v for key, v in values.items()}


def _plain(value: Any) -> Any:
    """jsonargparse turns a mapping with a class_path into an object, which no run could store."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list) else value


def _parser_of(cls: type[Settings]) -> Parser:
    parser = Parser()
    add_flags(parser, cls, [field.name for field in dataclasses.fields(cls)], {}, False)
    return parser
