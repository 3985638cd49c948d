"""PEFT's LoRA layers, trained on Q(W + BA) so that the merged model is the one that was trained."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.compact import codes_of
from qat.ops.local import factor_of_shard, local
from qat.ops.rematerializing import made_by
from qat.ops.weight_cache import Sources
from qat_kernels.functional import is_dtensor


class LoraLink:
    """Links a quantized layer to the LoRA layer that wraps it, so that it can cast W + BA.

    PEFT's `unload` takes the wrapper out of the model and tells the wrapped layer nothing. So
    the adapters count only while `parent` still holds the wrapper.
    """

    def __init__(self, wrapper: Any, parent: nn.Module) -> None:
        self.wrapper, self.parent = wrapper, parent

    def active(self) -> list[str]:
        """The names of the adapters whose update is not in the stored weight, and should be."""
        names = self.wrapper.unmerged_adapters()
        # It is a child, unless something has since wrapped it in turn.
        held = (self.parent.children(), self.parent.modules())
        return names if names and any(m is self.wrapper for ms in held for m in ms) else []

    def add_sources(self, sources: Sources) -> None:
        """Add to `sources` all that BA is made from."""
        sources.probe(self._factors)
        for _, *factors in self._factors():
            for factor in factors:
                sources.parameter(factor, "weight")

    def merged(self, weight: Tensor) -> Tensor:
        """W + BA, for the values `weight` of W. For a DTensor, this rank's shard of that."""
        if weight.is_meta or not (names := self.active()):
            return weight
        lora = self.wrapper
        factors = [held[name].weight for held in (lora.lora_A, lora.lora_B) for name in names]
        make = partial(_merged_again, lora, {name: lora.scaling[name] for name in names})
        if is_dtensor(weight):
            # Each A has the columns of the weight, and each B its rows.
            factors = [
                factor_of_shard(x, weight, int(i < len(names))) for i, x in enumerate(factors)
            ]
            merged = make(weight := local(weight), *factors)
        elif any(map(is_dtensor, factors)):  # as when read from outside the forward pass
            moved = (x.to(weight.device) for x in factors)  # NCCL sends no offloaded shard
            return make(weight, *(x.full_tensor() if is_dtensor(x) else x for x in moved))
        else:
            merged = _merged(lora, names, weight)
        if merged.requires_grad:
            made_by(merged, make, (weight, *factors))
        return merged

    def _factors(self) -> list[tuple[float, nn.Module, nn.Module]]:
        lora = self.wrapper
        return [(lora.scaling[x], lora.lora_A[x], lora.lora_B[x]) for x in self.active()]


def _merged(lora: Any, names: list[str], weight: Tensor) -> Tensor:
    # PEFT merges without autocast, and the sum must match its merge to the bit.
    with torch.autocast(weight.device.type, enabled=False):
        deltas = [lora.get_delta_weight(name) for name in names]
    delta = sum(deltas[1:], deltas[0])
    merged, codes = (weight + delta.to(weight.device)).to(weight.dtype), codes_of(weight)
    if codes is not None and codes.share_grid_with(lora.get_base_layer().spec.weight):
        # Rounding to nearest would undo any update of less than half a step. This way the share of
        # codes that move follows the update's size, and the gradient passes straight through.
        merged = merged.contiguous()
        codes.round_stochastically(merged.detach())
    return merged


def _merged_again(lora: Any, scaling: dict[str, float], weight: Tensor, *factors: Tensor) -> Tensor:
    """W + BA from each A and then each B, whatever has been done to the layer since."""
    names, held = list(scaling), [SimpleNamespace(weight=factor) for factor in factors]
    down, up = (dict(zip(names, x, strict=False)) for x in (held, held[len(names) :]))
    as_it_was = copy.copy(lora)
    vars(as_it_was).update(lora_A=down, lora_B=up, scaling=scaling)
    return _merged(as_it_was, names, weight)


class MergedLora(nn.Module):
    """Leaves the product to the quantized base layer, which adds the update to its weight."""

    @staticmethod
    def check(layer: Any) -> None:
        """Raise ValueError if the adapters of `layer` do more than add BA to the weight."""
        if not compat.is_plain_lora(layer):
            raise ValueError(
                "only plain LoRA can be merged before the cast: no variant or lora_bias"
            )

    def unmerged_adapters(self: Any) -> list[str]:
        """The names of the adapters that are on, and that PEFT has not merged."""
        if self.disable_adapters or self.merged:
            return []
        return [name for name in self.active_adapters if name in self.lora_A]

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        """PEFT's `merge`, but rounded as in training, which in 16 bits is not always the same."""
        layer, names = self.get_base_layer(), self.unmerged_adapters()
        weight = getattr(layer, getattr(self, "parameter_name", "weight"))
        is_cast = getattr(layer, "quantizing", False) and not is_dtensor(weight)
        with torch.no_grad():
            trained = self.lora_link.merged(weight) if is_cast else weight
            super().merge(*args, **kwargs)  # type: ignore[misc]
            if trained is not weight and self.merged_adapters == names:
                weight.copy_(trained)

    def check_link(self: Any, link: LoraLink | None) -> None:
        """Raise RuntimeError unless the base layer, which has `link`, will add the update."""
        if link is not self.lora_link or not self.lora_link.active():  # type: ignore[union-attr]
            raise RuntimeError(
                "this LoRA layer or its base layer has been replaced or moved since qat.prepare, "
                "so its adapters would be left out; prepare the whole PEFT model again"
            )

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = self.unmerged_adapters()
        if not (names and getattr(self.base_layer, "quantizing", False)):
            return super().forward(x, *args, **kwargs)
        if kwargs.get("adapter_names") is not None:
            raise ValueError(
                "adapter_names mixes adapters in a batch, so no one weight can be cast"
            )
        MergedLora.check(self)
        self.check_link(self.base_layer.lora_link)
        result = self.base_layer(x)
        for name in names:
            dropout = self.lora_dropout[name]
            if dropout.training and not isinstance(dropout, nn.Identity):
                # Dropout cannot be merged, so its zero-mean noise is added after the product.
                down, up = self.lora_A[name], self.lora_B[name]
                noise = up(down((dropout(x) - x).to(down.weight.dtype))) * self.scaling[name]
                result = result + noise.to(result.dtype)
        return result


class MergedParameterLora(MergedLora):
    """The same for LoRA on one parameter of stacked experts. PEFT nests one for each parameter."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.get_base_layer()
        is_merging = self.unmerged_adapters() and getattr(layer, "quantizing", False)
        if not is_merging or "adapter_names" in kwargs:  # PEFT refuses that itself
            return super(MergedLora, self).forward(x, *args, **kwargs)
        self.check_link(layer.lora_links.get(self.parameter_name))
        return self.base_layer(x, *args, **kwargs)
