"""Hugging Face's fused mixture-of-experts modules, whose experts are stacked in 3-D weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart
from qat.layers.quantizers import LayerQuantizers
from qat.ops import writes
from qat.ops.autograd import Pass, quantized_product
from qat.ops.grouped_product import GroupedMatmul
from qat.ops.grouped_quantizer import GroupedQuantizer
from qat.ops.groups import Groups, page_sizes
from qat.ops.products import as_tokens
from qat.ops.projection import settings_of
from qat.ops.quantizer import ProductQuantizers, Quantizer, phase_of
from qat.ops.weight_cache import Sources
from qat.spec import Spec
from qat_kernels.functional import default_backend


class _ExpertQuantizers(LayerQuantizers):
    """Each expert's quantizers, and what it takes to run them all at once.

    Attributes:
        page_sizes: See `qat.ops.groups.page_sizes`.
        by_role: For each product and role, the quantizer of each expert.
    """

    def __init__(self, spec: Spec, names: Sequence[str], experts: int) -> None:
        super().__init__(spec, names, experts=experts)
        self.casts, self.page_sizes = spec.casts, page_sizes(spec)
        self.by_role: dict[str, dict[str, list[Quantizer]]] = {name: {} for name in names}
        for (name, _), product in self.products.items():
            for quantizer in product:
                self.by_role[name].setdefault(quantizer.role, []).append(quantizer)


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
        return _ExpertQuantizers(spec, self.product_names, len(self.down_proj))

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

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if compat.is_exporting_onnx() and self.quantizing:
            raise ValueError("ONNX cannot hold quantized experts; qat.export has formats that can")
        return (self._routed if self.quantizing else super().forward)(*args, **kwargs)

    def _activation(self, x: Tensor) -> Tensor:
        return compat.expert_activation(self, x)

    def _routed(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        experts = len(self.down_proj)
        # One past the last expert marks a token that goes to none.
        chosen, order = top_k_index.reshape(-1).clamp(max=experts).sort(stable=True)
        tokens = order // top_k_index.shape[-1]
        x = hidden_states[tokens]
        results = (self._at_once if self._is_grouped(x) else self._one_by_one)(x, chosen)
        results = compat.expert_output_norm(self, results, chosen.clamp(max=experts - 1))
        results = (results * top_k_weights.reshape(-1, 1)[order]).to(hidden_states.dtype)
        return torch.zeros_like(hidden_states).index_add(0, tokens, results)

    def _is_grouped(self: Any, x: Tensor) -> bool:
        is_looped = default_backend(x) == "reference" and not x.is_meta  # over a stack's slices
        if self.quantizers.page_sizes is None or is_looped:
            return False
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not x.is_cpu:
            return True
        # The CPU has no device to wait for, and a few tokens leave most weights with no use.
        return 2 * len(x) >= len(self.down_proj) or self._keeps_stacks(x)

    def _keeps_stacks(self: Any, x: Tensor) -> bool:
        """Whether `qat.cached_weights` holds whole stacks, and using them changes no result."""
        cache, casts = self.weight_cache, (self.spec.input, self.spec.weight)
        if cache is None or self.spec.weight is None or any(c and c.is_random for c in casts):
            return False
        for name, product in zip(self._names(), self.product_names, strict=True):
            if cache.find(name, settings_of(self, x)) is None:
                sources = self._sources(name, self.quantizers.by_role[product]["weight"])
                weights = [each for each in sources.tensors if isinstance(each, nn.Parameter)]
                if not (sources.can_keep and all(map(writes.can_mark, weights))):
                    return False
        return True

    def _at_once(self: Any, x: Tensor, chosen: Tensor) -> Tensor:
        groups = Groups(chosen, len(self.down_proj), self.quantizers.page_sizes)
        # A grouped product leaves these rows undefined, in its result and in its gradient.
        unrouted = (chosen == groups.count)[:, None]
        up, down = self._names()
        x = self._grouped_linear(x.masked_fill(unrouted, 0), groups, "up", up)
        x = self._grouped_linear(self._activation(x), groups, "down", down)
        return x.masked_fill(unrouted, 0)

    def _grouped_linear(self: Any, x: Tensor, groups: Groups, product: str, name: str) -> Tensor:
        each = self.quantizers.by_role[product]
        quantizers = ProductQuantizers(
            self.spec, lambda role, *_: GroupedQuantizer(each[role], groups)
        )
        matmul = GroupedMatmul(groups, self.quantizers.casts)
        if (weights := self._kept_cast(each.get("weight"), quantizers, matmul, x, name)) is None:
            weights = self._matrices(name)
            x = as_tokens(x, weights.shape[-1])
        else:
            quantizers.weight = None
        bias = self._effective(f"{name}_bias") if self.has_bias else None
        return quantized_product(matmul, quantizers, self, (x,), weights, bias)

    def _kept_cast(
        self,
        each: list[Quantizer] | None,
        quantizers: ProductQuantizers,
        matmul: GroupedMatmul,
        x: Tensor,
        name: str,
    ) -> Tensor | None:
        """The cast stack of weights, if `qat.cached_weights` can keep it."""
        if (cache := self.weight_cache) is None or each is None:
            return None
        settings = settings_of(self, x)
        if (kept := cache.find(name, settings)) is not None:
            return kept

        def cast() -> Tensor:
            weights = self._matrices(name)
            call = Pass(matmul, quantizers, self, (x,), weights, False)
            return call.cast(quantizers.weight_unless_precast, weights)[0]

        return cache.fill(name, settings, self._sources(name, each), cast)

    def _sources(self, name: str, each: list[Quantizer]) -> Sources:
        sources = Sources()
        sources.parameter(self, name)
        sources.entry(vars(self), "quantizers")
        sources.entry(vars(self), "lora_links")
        if name in self.lora_links:
            self.lora_links[name].add_sources(sources)
        for own in each:
            sources.quantizer(own, self, phase_of(self))
        return sources

    def _one_by_one(self: Any, x: Tensor, chosen: Tensor) -> Tensor:
        counts = chosen.new_zeros(len(self.down_proj) + 1)
        *groups, unrouted = x.split(counts.scatter_add(0, chosen, torch.ones_like(chosen)).tolist())
        up, down = (self._projections(name) for name in self._names())
        outputs = []
        for expert, x in enumerate(groups):
            # The compiler cannot branch on a count, so it runs idle experts on no tokens.
            if torch.compiler.is_compiling() or len(x) > 0 or expert == 0:
                x = self.linear(x, *up[expert], product="up", expert=expert)
                x = self._activation(x)
                outputs.append(self.linear(x, *down[expert], product="down", expert=expert))
        return torch.cat([*outputs, torch.zeros_like(unrouted, dtype=outputs[0].dtype)])

    def _names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def _effective(self, name: str) -> Tensor:
        return self.effective_weight(getattr(self, name), name)

    def _matrices(self, name: str) -> Tensor:
        stacked = self._effective(name)
        return stacked.mT if self.is_transposed else stacked

    def _projections(self: Any, name: str) -> list[tuple[Tensor, Tensor | None]]:
        # One unbind has one gradient, where indexing would make a full-size one for each expert.
        weights = self._matrices(name).unbind()
        biases = (
            self._effective(f"{name}_bias").unbind() if self.has_bias else [None] * len(weights)
        )
        return list(zip(weights, biases, strict=True))
