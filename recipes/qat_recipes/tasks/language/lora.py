"""The task that trains low-rank adapters on Q(W + BA)."""

import fnmatch
import glob
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn

import qat
from qat.model import rounded_weights
from qat.rules import Rules
from qat.utils import integer, one_of
from qat_recipes.tasks.base import shipped_defaults
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.task import PretrainedSettings, PretrainedTask

# What PEFT puts before the name of each of the model's layers.
_PREFIX = "base_model.model."
# Each cast that the base can be stored in, with the preset whose weights have it.
BASES = {
    **{name: name for name in ("nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8_row", "fp8_block")},
    **{name: f"{name}_weights" for name in ("int4", "int8")},
}


def base_cast(name: str | None) -> qat.Cast | None:
    """The cast that `--lora-base` names."""
    return None if name is None else qat.Spec.preset(BASES[name]).weight


@dataclass(frozen=True)
class LoraSettings(PretrainedSettings):
    """The settings of `Lora`.

    Attributes:
        lora_rank: The rank of LoRA's adapters.
        lora_base: Round the frozen weights to this cast, such as nvfp4, mxfp4, int4 or mxfp8, and
            keep them as codes. The run's float model is then that rounded one.
        activation_checkpointing: Keep only each block's input, and run the block again in the
            backward pass. It changes no result. By default, only with --lora-base.
    """

    training_only = (*PretrainedSettings.training_only, "lora_rank")

    lora_rank: int = 16
    lora_base: str | None = field(default=None, kw_only=True)
    activation_checkpointing: bool | None = field(default=None, kw_only=True)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        integer("lora_rank", self.lora_rank, 1)
        if self.lora_base is not None:
            object.__setattr__(self, "lora_base", one_of("lora_base", self.lora_base, BASES))
        if self.activation_checkpointing is None:  # beside codes, activations take the most
            object.__setattr__(self, "activation_checkpointing", self.lora_base is not None)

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

    def __init__(self, settings: LoraSettings) -> None:
        super().__init__(settings)
        if settings.lora_base:
            rank_zero_only(print)(
                f"note: the base is rounded to {settings.lora_base}, and is the float model here; "
                "qat eval without --lora-base scores the checkpoint itself",
                file=sys.stderr,
            )

    def build_model(self) -> nn.Module:
        return self.adapted(super().build_model())

    def load_model(self) -> nn.Module:
        cast, rules = self._rounding_of_base()
        if self.weights:
            return loading.load_frozen(self.weights, cast, rules, self.as_served)
        return qat.compact(self.random_model().requires_grad_(False), cast, rules)

    def open_model(self) -> tuple[nn.Module, Mapping[str, Tensor]] | None:
        opened, (cast, rules) = super().open_model(), self._rounding_of_base()
        if opened is None or cast is None or not self.weights:
            return opened
        model = opened[0].requires_grad_(False)
        return model, rounded_weights(model, opened[1], cast, rules)

    def frozen_teacher(self) -> nn.Module:
        return self.load_model() if self.settings.lora_base else super().frozen_teacher()

    def rebuilt_keys(self, model: Any) -> set[str]:
        # A subclass may change the base, and no run keeps a copy for it.
        if type(self) is not Lora or not self.weights:
            return set()
        weights = model.named_parameters(remove_duplicate=False)
        return {key for key, weight in weights if not weight.requires_grad}

    def skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self.adapted(self.random_model())

    def model_to_export(self, model: Any) -> nn.Module:
        return model.merge_and_unload()

    def adapted(self, model: Any) -> nn.Module:
        from peft import LoraConfig, get_peft_model

        if self.settings.lora_base and self.shard is not None:
            raise ValueError(
                "a packed base cannot be sharded or offloaded; leave out --lora-base, or give each "
                "device a whole one with --trainer.strategy ddp"
            )
        rank = self.settings.lora_rank
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        return get_peft_model(model, config)

    def _rounding_of_base(self) -> tuple[qat.Cast | None, Rules | None]:
        if (base := self.settings.lora_base) is None:
            return None, None
        return base_cast(base), self._rules_for_base()

    def _rules_for_base(self) -> Rules:
        """The run's rules over the model's own names, so that no float layer is rounded."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model: Any = self.random_model()
        modules, (spec, rules) = dict(model.named_modules()), self.settings.quantization()
        # These have no adapter to make up for it.
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        own: Rules = {glob.escape(name): None for name, x in modules.items() if x in ends}
        for pattern, rule in rules.items():
            inner = pattern.removeprefix(_PREFIX).removesuffix(".base_layer")
            for spelling in (inner, inner.removeprefix("*.")):
                if fnmatch.filter(modules, spelling):
                    own.setdefault(spelling, rule)
        return own | {"*": own.get("*")} if rules and spec is None else own
