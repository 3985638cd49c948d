"""The task that trains low-rank adapters on Q(W + BA)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import qat
from qat.rules import Rules
from qat.utils import integer
from qat_recipes.tasks.base import shipped_defaults
from qat_recipes.tasks.language.task import PretrainedSettings, PretrainedTask

# What PEFT puts before the name of each of the model's layers.
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoraSettings(PretrainedSettings):
    """The settings of `Lora`.

    Attributes:
        lora_rank: The rank of LoRA's adapters.
    """

    training_only = (*PretrainedSettings.training_only, "lora_rank")

    lora_rank: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        integer("lora_rank", self.lora_rank, 1)

    def quantization(self) -> tuple[qat.Spec | None, Rules]:
        """The rules name the model's own layers, and here get the names that PEFT gives those."""
        spec, rules = super().quantization()
        return spec, {
            pattern if pattern.startswith(("*", _PREFIX)) else _PREFIX + pattern: rule
            for pattern, rule in rules.items()
        }


class Lora(PretrainedTask):
    """Trains an adapter on every linear layer, and exports the merged model."""

    settings_class = LoraSettings
    defaults = shipped_defaults("lora")
    has_adapters = True

    def build_model(self) -> nn.Module:
        return self.adapted(super().build_model())

    def skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self.adapted(self.random_model())

    def model_to_export(self, model: Any) -> nn.Module:
        return model.merge_and_unload()

    def adapted(self, model: Any) -> nn.Module:
        from peft import LoraConfig, get_peft_model

        rank = self.settings.lora_rank
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        return get_peft_model(model, config)
