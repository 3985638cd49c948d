"""The precisions in which a run trains and scores."""

import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import nn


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


def for_training(given: Precision, device: torch.device) -> Precision:
    """Never 16-bit weights, to which a step smaller than their spacing adds nothing."""
    if not isinstance(given, HalfPrecision):
        return given
    return MixedPrecision("16-mixed" if given.precision == "16-true" else "bf16-mixed", device.type)


def for_scoring(given: Precision, dtype: str | None) -> Precision:
    """That of `dtype`, or else the trainer's."""
    if dtype == "fp32":
        return _Single()
    if dtype is not None:
        return _ServedHalf("bf16-true" if dtype == "bf16" else "16-true")
    return _ServedHalf(given.precision) if isinstance(given, HalfPrecision) else given
