"""Hugging Face's fused mixture-of-experts modules, whose experts are stacked in 3-D weights."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart
from qat.layers.quantizers import LayerQuantizers
from qat.spec import Spec


class ExpertsLayer(QuantLayer):
    """Each expert as a `QuantLinear`, for any class that takes transformers' experts interface."""

    product_names = ("up", "down")
    lora_links: Mapping[str, Any] = MappingProxyType({})  # by the name of the adapted parameter

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        if compat.is_expert_parallel(layer):
            raise ValueError("expert-parallel layers are not supported; use DDP or FSDP2")
        return spec

    def build_quantizers(self: Any, spec: Spec) -> LayerQuantizers:
        return LayerQuantizers(spec, self.product_names, experts=len(self.down_proj))

    def weight_parts(self: Any) -> list[WeightPart]:
        def view(expert: int, stacked: Tensor) -> Tensor:
            return stacked[expert].T if self.is_transposed else stacked[expert]

        return [
            WeightPart(name, partial(view, expert), product, expert)
            for name, product in zip(self._names(), self.product_names, strict=True)
            for expert in range(len(self.down_proj))
        ]

    def effective_weight(self, stored: Tensor, name: str = "weight") -> Tensor:
        return self.lora_links[name].merged(stored) if name in self.lora_links else stored

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if not self.quantizing:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        experts = len(self.down_proj)
        # One past the last expert marks a token that goes to none.
        chosen, order = top_k_index.reshape(-1).clamp(max=experts).sort(stable=True)
        counts = chosen.new_zeros(experts + 1).scatter_add(0, chosen, torch.ones_like(chosen))
        tokens = order // top_k_index.shape[-1]
        *groups, unrouted = hidden_states[tokens].split(counts.tolist())

        up, down = (self._projections(name) for name in self._names())
        outputs = []
        for expert, x in enumerate(groups):
            # The compiler cannot branch on a count, so it runs idle experts on no tokens.
            if torch.compiler.is_compiling() or len(x) > 0 or expert == 0:
                x = self.linear(x, *up[expert], product="up", expert=expert)
                x = compat.expert_activation(self, x)
                outputs.append(self.linear(x, *down[expert], product="down", expert=expert))
        results = torch.cat([*outputs, torch.zeros_like(unrouted, dtype=outputs[0].dtype)])
        results = compat.expert_output_norm(self, results, chosen.clamp(max=experts - 1))
        results = (results * top_k_weights.reshape(-1, 1)[order]).to(hidden_states.dtype)
        return torch.zeros_like(hidden_states).index_add(0, tokens, results)

    def _names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def _effective(self, name: str) -> Tensor:
        return self.effective_weight(getattr(self, name), name)

    def _projections(self: Any, name: str) -> list[tuple[Tensor, Tensor | None]]:
        # One unbind has one gradient, where indexing would make a full-size one for each expert.
        stacked = self._effective(name)
        weights = (stacked.mT if self.is_transposed else stacked).unbind()
        biases = (
            self._effective(f"{name}_bias").unbind() if self.has_bias else [None] * len(weights)
        )
        return list(zip(weights, biases, strict=True))
