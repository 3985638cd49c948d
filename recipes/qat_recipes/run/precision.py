"""The precisions in which a run trains and scores."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn

from qat_recipes.run.folder import say
from qat_recipes.run.trainer import states_precision
from qat_recipes.tasks import Settings


class _ServedHalf(HalfPrecision):
    """Leaves rotary frequencies in fp32, as runtimes do: rounded, they shift far positions."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        frequencies = [
            (layer, name, buffer)
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if name.endswith("inv_freq")
        ]
        super().convert_module(module)
        for layer, name, buffer in frequencies:
            setattr(layer, name, buffer)
        return module


class _Single(Precision):
    def convert_module(self, module: nn.Module) -> nn.Module:
        return module.float()


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU with bf16 arithmetic of its own."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def settled(
    settings: Settings, device: torch.device, is_stored: Callable[[Settings], bool]
) -> Settings:
    """The settings with the device's default precision spelled out, so that identities hold it.

    Stored work whose settings name no precision is in fp32, and goes on so on any device.
    """
    others = {name: value for name, value in settings.trainer.items() if name != "precision"}
    if str(settings.trainer.get("precision")) in ("32", "32-true"):
        unnamed = dataclasses.replace(settings, trainer=others)
        return unnamed if is_stored(unnamed) and not is_stored(settings) else settings
    if not has_bf16(device) or states_precision(settings.trainer):
        return settings
    if is_stored(settings):
        say("precision: 32-true, as in the work that is stored")
        return settings
    say("precision: bf16-mixed, the default on this GPU")
    return dataclasses.replace(settings, trainer=others | {"precision": "bf16-mixed"})


def for_training(given: Precision, device: torch.device) -> Precision:
    """Never 16-bit weights, to which a step smaller than their spacing adds nothing."""
    if not isinstance(given, HalfPrecision):
        return given
    return MixedPrecision("16-mixed" if given.precision == "16-true" else "bf16-mixed", device.type)


def half_dtype(given: Any) -> torch.dtype:
    """The dtype of the weights under a `HalfPrecision`."""
    return torch.float16 if given.precision == "16-true" else torch.bfloat16


def without_conversion(given: Precision) -> Precision:
    """A copy of the plugin that leaves the weights alone, for a model converted already."""
    plugin: Any = copy.copy(given)
    plugin.convert_module = lambda module: module
    return plugin


def for_scoring(given: Precision, dtype: str | None) -> Precision:
    """That of `dtype`, or else the trainer's."""
    if dtype == "fp32":
        return _Single()
    if dtype is not None:
        return _ServedHalf("bf16-true" if dtype == "bf16" else "16-true")
    return _ServedHalf(given.precision) if isinstance(given, HalfPrecision) else given
