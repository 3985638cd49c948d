"""Tasks: data, a model and a loss. The built-in ones use the interface that yours does."""

from qat_recipes.tasks.base import Prediction, Task
from qat_recipes.tasks.settings import Settings

__all__ = ["Prediction", "Settings", "Task"]
