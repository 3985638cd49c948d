"""Which task each recipe runs on. Each imports its own libraries."""

from qat_recipes.tasks.base import Task
from qat_recipes.tasks.settings import RunConfig


def task_for(config: RunConfig, with_data: bool = True) -> Task:
    """Without data, a task can only build its model; some need the data even for that."""
    if config.recipe == "image":
        from qat_recipes.tasks.image import ImageTask

        return ImageTask(config)
    if config.recipe == "recommender":
        from qat_recipes.tasks.recommender.task import RecommenderTask

        return RecommenderTask(config)
    from qat_recipes.tasks.language.task import LanguageTask

    return LanguageTask(config, with_data)
