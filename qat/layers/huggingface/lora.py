"""PEFT's LoRA layers, trained on Q(W + BA) so that the merged model is the one that was trained."""

from typing import Any

import torch
from torch import Tensor, nn


class MergedLora(nn.Module):
    """Hands the adapters' update to the quantized base layer, which keeps the spec."""

    @staticmethod
    def check(layer: Any) -> None:
        if layer.lora_variant or any(layer.lora_bias.values()):
            raise ValueError(
                "only plain LoRA can be merged before the cast: no variant or lora_bias"
            )

    def matrix(self: Any) -> Tensor:
        return self.base_layer.matrix(self._delta())

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (getattr(self.base_layer, "quantizing", False) and self._adapters()):
            return super().forward(x, *args, **kwargs)
        if kwargs.get("adapter_names") is not None:
            raise ValueError(
                "adapter_names mixes adapters in a batch, so no one weight can be cast"
            )
        MergedLora.check(self)
        result = self.base_layer(x, self._delta())
        for name in self._adapters():
            dropout = self.lora_dropout[name]
            if dropout.training and not isinstance(dropout, nn.Identity):
                # Dropout cannot be merged, so its zero-mean noise goes round the cast.
                down, up = self.lora_A[name], self.lora_B[name]
                noise = up(down((dropout(x) - x).to(down.weight.dtype))) * self.scaling[name]
                result = result + noise.to(result.dtype)
        return result

    def _adapters(self: Any) -> list[str]:
        if self.disable_adapters or self.merged:
            return []
        return [name for name in self.active_adapters if name in self.lora_A]

    def _delta(self: Any) -> Tensor | None:
        names = self._adapters()
        if not names:
            return None
        # Merging is done without autocast, and the sum must match it to the bit.
        with torch.autocast(self.lora_A[names[0]].weight.device.type, enabled=False):
            deltas = [self.get_delta_weight(name) for name in names]
        return sum(deltas[1:], deltas[0])
