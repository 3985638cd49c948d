"""The stacked experts that do not take transformers' experts interface."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qat.layers.base import QuantLayer, WeightPart
from qat.layers.huggingface.experts import ExpertsLayer
from qat.layers.quantizers import LayerQuantizers
from qat.spec import Spec


class DenseExpertsLayer(ExpertsLayer):
    """Llama 4's experts. Each is given every token, times a score that is zero unless routed."""

    has_gate, has_bias, is_transposed, is_concatenated = True, False, True, True

    def _activation(self: Any, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return up * self.act_fn(gate)

    def _routed(self: Any, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        experts, _, width = self.down_proj.shape
        x = hidden_states.reshape(experts, -1, width)
        # A row of zeros gives zeros. Left out, it shares no block with a real token.
        own = torch.arange(experts, device=x.device)[:, None]
        chosen = torch.where(x.any(-1), own, experts).view(-1, 1)
        return super()._routed(x.flatten(0, 1), chosen, x.new_ones(chosen.shape))


class ParallelExpertsLayer(QuantLayer):
    """JetMoE's one projection of every expert, on tokens that are sorted by expert."""

    def build_quantizers(self: Any, spec: Spec) -> LayerQuantizers:
        return LayerQuantizers(spec, experts=len(self.weight))

    def weight_parts(self: Any) -> list[WeightPart]:
        return [
            WeightPart(view=partial(torch.select, dim=0, index=expert), expert=expert)
            for expert in range(len(self.weight))
        ]

    def forward(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        if not self.quantizing:
            return super().forward(inputs, expert_size)
        pairs = enumerate(zip(inputs.split(expert_size), self.weight.unbind(), strict=True))
        return torch.cat([self.linear(x, w, expert=i) for i, (x, w) in pairs if len(x) or i == 0])
