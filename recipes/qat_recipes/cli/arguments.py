"""The flags of a command that runs a task. They depend on which task `--recipe` names."""

import argparse
from collections.abc import Sequence
from typing import Any

from qat.utils import read_values
from qat_recipes.run.config import (
    add_flags,
    recipe_of,
    resolve,
    settings_of_others,
    with_underscores,
)
from qat_recipes.tasks import Settings
from qat_recipes.tasks.registry import task_class


def add_task_flags(parser: Any, arguments: Sequence[str]) -> None:
    """Add `--config`, and a flag for each setting of the task that `arguments` name."""
    first_look = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first_look.add_argument("--recipe", nargs="?")
    first_look.add_argument("--config", nargs="?")
    given = vars(first_look.parse_known_args(arguments)[0])
    recipe = recipe_of(_file_settings(given["config"]), given)

    task = task_class(recipe)
    declared = task.settings_class.declared_defaults()
    parser.add_argument("--config", type=str, help="A YAML or JSON file of these settings.")
    add_flags(
        parser, task.settings_class, declared, {**declared, **task.defaults, "recipe": recipe}
    )
    if others := settings_of_others(recipe):
        group = parser.add_argument_group("Settings of the other built-in recipes")
        for name, classes in others.items():
            add_flags(group, next(iter(classes.values())), [name], {})


def task_settings(flags: dict[str, Any]) -> Settings:
    """The settings that the flags give, over `--config`, over the task's own defaults."""
    settings = resolve(_file_settings(flags.get("config")), _without_config(flags))
    rate = settings.declared_defaults()["pretrain_learning_rate"]
    if (
        given_settings(flags).get("pretrain_learning_rate", rate) != rate
        and not settings.pretrain_steps
    ):
        raise ValueError("pretrain_learning_rate has no effect without pretrain_steps")
    settings.quantization()  # reads the spec and the rules, so that a bad one is reported first
    return settings


def given_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """What the user has set, by flag or in `--config`. `task_settings` checks it."""
    file = with_underscores(_file_settings(flags.get("config")))
    trainer = {**(file.get("trainer") or {}), **flags.get("trainer", {})}
    return {**file, **_without_config(flags), "trainer": trainer}


def _without_config(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name != "config"}


def _file_settings(path: str | None) -> Any:
    return read_values(path) if path else {}
