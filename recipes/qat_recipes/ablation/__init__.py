"""Ablation studies: a grid of specs, each cast or trained, compared over the same batches."""

from qat_recipes.ablation.grid import Study
from qat_recipes.ablation.runner import ablate

__all__ = ["Study", "ablate"]
