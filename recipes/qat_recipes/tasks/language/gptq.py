"""The task that quantizes a language model with no training."""

from dataclasses import dataclass
from typing import Any

import qat
from qat_recipes.tasks.base import shipped_defaults
from qat_recipes.tasks.language.inputs import model_inputs
from qat_recipes.tasks.language.settings import FinetuneSettings
from qat_recipes.tasks.language.task import Finetune
from qat_recipes.tasks.settings import Settings


@dataclass(frozen=True)
class GptqSettings(FinetuneSettings):
    """The settings of `Gptq`. Those of the optimizer must keep their defaults."""

    trains = False
    learns_task = False

    steps: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        defaults = self.declared_defaults()
        during_training = "control", "checkpoint_every", "diagnostics", "eval_every"
        for name in (*Settings.training_only, *during_training):
            if getattr(self, name) != defaults[name]:
                raise ValueError(
                    f"{name} has no effect in the recipe {self.recipe}, which takes no steps; "
                    "--calibration-batches sets how much it reads"
                )


class Gptq(Finetune):
    """Smooths a pretrained model, and then runs GPTQ on its calibration batches."""

    settings_class = GptqSettings
    defaults = shipped_defaults("gptq")
    pretrains = False

    @property
    def is_own_control(self) -> bool:
        return True

    def solve(self, model: Any, batches: list) -> None:
        qat.transforms.gptq(model, map(model_inputs, batches))
