"""Which task each recipe runs on."""

from qat_recipes.config import RunConfig
from qat_recipes.language.task import LanguageTask
from qat_recipes.recipe import Task


def task_for(config: RunConfig, with_data: bool = True) -> Task:
    return LanguageTask(config, with_data)
