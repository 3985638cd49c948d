"""Which task each recipe runs on."""

from qat_recipes.config import RunConfig
from qat_recipes.language.task import LanguageTask
from qat_recipes.recipe import Task


def task_for(config: RunConfig) -> Task:
    return LanguageTask(config)
