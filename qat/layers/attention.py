"""`nn.MultiheadAttention` with its four projections cast."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart
from qat.layers.linear import QuantLinear
from qat.ops.projection import project
from qat.ops.quantizer import UNKNOWN, KnownAmax, sharing_one_scale
from qat.ops.reuse import may_reuse
from qat.ops.shared_input import SharedInput
from qat.ops.weight_cache import Sources
from qat.spec import SpecLike
from qat_kernels.functional import check_dense


class QuantOutProjection(QuantLinear, compat.OutProjection):
    """The `out_proj` of an attention layer, which torch gives a class of its own."""


class QuantMultiheadAttention(QuantLayer, nn.MultiheadAttention):
    """`nn.MultiheadAttention` with all four projections cast.

    `out_proj` is a quantized layer too, with a spec of its own. The products between
    activations stay in float.

    Args:
        *args: The arguments of `nn.MultiheadAttention`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.MultiheadAttention`.
    """

    product_names = ("q", "k", "v")

    def __init__(self, *args: Any, spec: SpecLike = None, **kwargs: Any) -> None:
        super().__init__(*args, spec=spec, **kwargs)
        self.out_proj.__class__ = QuantOutProjection
        self.out_proj.spec = spec  # type: ignore[assignment]

    def weight_parts(self) -> list[WeightPart]:
        if self.in_proj_weight is None:
            return [WeightPart(f"{name}_proj_weight", product=name) for name in self.product_names]
        return [
            WeightPart(
                "in_proj_weight",
                itemgetter(slice(i * self.embed_dim, (i + 1) * self.embed_dim)),
                name,
            )
            for i, name in enumerate(self.product_names)
        ]

    def scale_group(self) -> list[tuple[QuantLayer, WeightPart]]:
        return [] if self.in_proj_weight is None else [(self, p) for p in self.weight_parts()]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        # Torch's forward reads `out_proj.weight` itself, which would skip that layer's casts.
        if not (self.quantizing or getattr(self.out_proj, "quantizing", False)):
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)
        check_dense(query)
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is a hint about attn_mask, so it needs an attn_mask")
        if (
            query.dim() not in (2, 3)
            or key.shape[:-1] != value.shape[:-1]
            or key.dim() != query.dim()
        ):
            shapes = [tuple(x.shape) for x in (query, key, value)]
            raise ValueError(f"query, key and value do not fit one another; got shapes {shapes}")

        batched = query.dim() == 3
        q, k, v = self._project(query, key, value)
        if not batched:
            q, k, v = q[None], k[None], v[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        mask = self._merged_mask(attn_mask, key_padding_mask, q, k)
        attended, weights = self._attend(q, k, v, mask, need_weights)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        if not batched:
            attended = attended[0]
        elif not self.batch_first:
            attended = attended.transpose(0, 1)
        return self.out_proj(attended), weights

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        if not self.quantizing:
            return [
                functional.linear(*parts) for parts in zip(inputs, weights, biases, strict=True)
            ]
        for_weight = self.quantizers.products["q", 0].weight_unless_precast
        amaxes: list[KnownAmax] = []

        def matrix(index: int, afresh: bool) -> tuple[Tensor, KnownAmax]:
            if self.in_proj_weight is None or for_weight is None or not for_weight.measures:
                return weights[index], UNKNOWN
            if not amaxes:  # a packed weight is one tensor, with one tensor-level scale
                amaxes.extend(sharing_one_scale([for_weight.measure(x) for x in weights]))
            return weights[index], amaxes[index]

        results, shared, cache = [], None, self.weight_cache
        for i, (name, x) in enumerate(zip(self.product_names, inputs, strict=True)):
            # Self-attention passes one tensor three times, and it is cast once.
            if may_reuse() and (i == 0 or x is not inputs[i - 1]):
                shared = SharedInput()
            quantizers = self.quantizers.products[name, 0]
            weight = partial(matrix, i), self._add_sources
            results.append(project(self, cache, quantizers, x, biases[i], shared, *weight))
        return results

    def _add_sources(self, sources: Sources) -> None:
        for name in {part.name for part in self.weight_parts()}:
            sources.parameter(self, name)

    def _merged_mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
        """Both masks as one, to add to scores of shape [batch, heads, queries, keys]."""
        (batch, queries, _), keys = q.shape, k.shape[1]
        mask = None
        if attn_mask is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            if attn_mask.shape != shapes[attn_mask.dim() != 2]:
                raise ValueError(
                    f"attn_mask must have a shape in {shapes}; got {tuple(attn_mask.shape)}"
                )
            mask = _additive(attn_mask, q)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, self.num_heads))
        if padding is not None:
            if padding.shape[-1] != keys or padding.numel() != batch * keys:
                raise ValueError(
                    f"key_padding_mask must be {(batch, keys)}; got {tuple(padding.shape)}"
                )
            padding = _additive(padding, q).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        keys = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, self.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], 1)
        if self.add_zero_attn:
            k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        if mask is not None:
            mask = functional.pad(mask, (0, k.shape[1] - keys))
        q, k, v = [
            x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v)
        ]
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = functional.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout
            )
            attended = weights @ v
        else:
            attended = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        return attended.transpose(1, 2).flatten(2), weights


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"a mask must be bool or floating-point; got {mask.dtype}")
    return mask.to(like.dtype)
