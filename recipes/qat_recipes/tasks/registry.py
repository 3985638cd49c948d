"""From the value of `--recipe` to a task's class."""

import inspect
import pkgutil
import sys
from pathlib import Path

from qat.utils import one_of
from qat_recipes.tasks.base import Task
from qat_recipes.tasks.settings import Settings

# Each is only a short name for its class.
BUILT_IN = {
    "finetune": "qat_recipes.tasks.language.task:Finetune",
    "distill": "qat_recipes.tasks.language.distill:Distill",
    "gptq": "qat_recipes.tasks.language.gptq:Gptq",
    "lora": "qat_recipes.tasks.language.lora:Lora",
    "pretrain": "qat_recipes.tasks.language.task:Pretrain",
    "image": "qat_recipes.tasks.image:ImageClassification",
    "recommender": "qat_recipes.tasks.recommender.task:Recommender",
}
_COMMAND_FLAGS = ("help", "debug", "config", "run", "format", "bits", "formats", "trials")


def recipe_name(given: object) -> str:
    """A recipe as runs store it: a built-in one's name, or package.module:Class."""
    if isinstance(given, str) and ":" in given:
        return given.strip()
    return one_of("recipe", given, BUILT_IN, also="a task of your own as package.module:Class")


def task_class(recipe: str) -> type[Task]:
    """The class that `recipe` names. Its module may be installed or in the working directory."""
    # Last, so that a file there cannot hide an installed library.
    if recipe not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        cls = pkgutil.resolve_name(BUILT_IN.get(recipe, recipe))
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        if recipe in BUILT_IN:
            raise
        raise ValueError(
            f"cannot import the recipe {recipe}: {error}. Give it as package.module:Class, with "
            "the module installed, in the working directory or on PYTHONPATH"
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise TypeError(f"the recipe {recipe} must subclass qat_recipes.tasks.Task; got {cls!r}")
    if inspect.isabstract(cls):
        raise TypeError(f"{recipe} must define {', '.join(sorted(cls.__abstractmethods__))}")
    settings = cls.settings_class
    # Without the decorator, a subclass's attributes would not be settings, and would be ignored.
    if not (issubclass(settings, Settings) and "__dataclass_fields__" in vars(settings)):
        raise TypeError(
            f"the settings_class of {recipe} must subclass qat_recipes.tasks.Settings, and be "
            "decorated with @dataclass(frozen=True)"
        )
    if taken := [name for name in settings.declared_defaults() if name in _COMMAND_FLAGS]:
        raise ValueError(f"{recipe} cannot have a setting called {taken[0]}: qat has that flag")
    return cls


def task_for(settings: Settings) -> Task:
    """The task that the settings name. It loads no data yet."""
    return task_class(settings.recipe)(settings)


def built_in_settings() -> dict[str, type[Settings]]:
    """The settings' class of each built-in recipe."""
    return {recipe: task_class(recipe).settings_class for recipe in BUILT_IN}
