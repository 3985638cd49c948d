"""Embeddings: rows of the cast table, at a cost that follows the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers.base import QuantLayer, WeightPart, refuse_rotation
from qat.layers.split import split_embedding
from qat.ops.quantizer import Quantizer, phase_of
from qat.spec import Spec
from qat_kernels import Cast
from qat_kernels.functional import CastState, clip_gradient, default_backend, is_dtensor


class _Lookup(torch.autograd.Function):
    """Gathers and casts in one kernel. The gradient is a plain embedding's, sparse if that is."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        rows: Tensor,
        quantizer: Quantizer,
        state: CastState,
        options: tuple[int, bool, bool],
        for_clipping: Tensor | None,
    ) -> Tensor:
        ctx.cast, ctx.state = quantizer.cast, state
        ctx.options, ctx.table_rows = options, len(table)
        ctx.save_for_backward(rows, for_clipping)
        return quantizer.apply(table, 1, state, default_backend(table), rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, table = ctx.saved_tensors
        if table is not None:
            grad = clip_gradient(grad, table, ctx.cast, 1, ctx.state, rows)
        grad = torch.ops.aten.embedding_backward(grad, rows, ctx.table_rows, *ctx.options)
        return grad, *[None] * 5


class _QuantTable(QuantLayer):
    weight: Tensor
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        """A lookup has no input and no product, so only `weight` and `output` apply."""
        refuse_rotation(spec, ("weight",), "an embedding has no other operand to rotate")
        cast = spec.weight
        if layer.sparse and cast is not None and (cast.measures_amax or _casts_table(cast)):
            raise ValueError(
                f"a sparse table cannot take weight={cast}, whose scale needs more than the rows "
                "looked up; use block='row' or n with scale='fp32' or 'e8m0', or a fixed amax"
            )
        return Spec(weight=cast, output=spec.output)

    def weight_parts(self) -> list[WeightPart]:
        # `max_norm` changes a row before its cast, so such a table cannot be cast ahead of time.
        return [WeightPart()] if self.max_norm is None else []

    def _rows(self, indices: Tensor) -> Tensor:
        """The cast table's rows at the flat `indices`."""
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices must be int32 or int64; got {indices.dtype}")
        quantizer, table = self.quantizers.products["", 0].weight_unless_precast, self.weight
        options = self.padding_idx, None, 2.0, self.scale_grad_by_freq, self.sparse
        if quantizer is None:
            return nn.functional.embedding(indices, table, *options)
        cache = self.weight_cache if self.max_norm is None else None

        def kept(compute: Callable[[], Any]) -> Any:
            if cache is None:
                return compute()
            return cache.of_weight(quantizer, self, table, None, compute)

        if _casts_table(quantizer.cast):
            return nn.functional.embedding(indices, kept(lambda: quantizer(table, self)), *options)

        indices, backend = indices.long(), default_backend(table)
        if quantizer.measures:
            state = kept(lambda: quantizer.state(table, self, phase_of(self), backend))
        else:
            # Nothing is read of the table but the rows that are looked up.
            state = quantizer.state(table[:0], self, phase_of(self), backend)
            state = CastState(state.seed, state.amax)
        if cache is not None and quantizer.is_repeatable:
            # Our kernel would take the table's address, which counts as a write to it.
            return quantizer.apply(nn.functional.embedding(indices, table), 1, state, backend)
        for_clipping = None
        if quantizer.cast.gradient == "clipped":
            # A later lookup's `max_norm` changes other rows in place, which autograd would refuse.
            for_clipping = table.detach() if self.max_norm is None else table.data
        padding = -1 if self.padding_idx is None else self.padding_idx
        backward_options = padding, self.scale_grad_by_freq, self.sparse
        return _Lookup.apply(table, indices, quantizer, state, backward_options, for_clipping)

    def _limit_norms(self, indices: Tensor) -> None:
        if self.max_norm is not None:
            table, indices = self.weight.detach(), indices.contiguous()
            torch.embedding_renorm_(table, indices, self.max_norm, self.norm_type)


class QuantEmbedding(_QuantTable, nn.Embedding):
    """`nn.Embedding` on a cast table, followed by the `output` cast.

    Args:
        *args: The arguments of `nn.Embedding`.
        spec: A `Spec`, a preset's name, or None. Only its `weight` and `output` apply.
        **kwargs: The keyword arguments of `nn.Embedding`.

    Raises:
        ValueError: The cast has a rotation, or the table is sparse and its scale needs every row.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.quantizing:
            return super().forward(input)
        if type(input) is not Tensor and is_dtensor(input):
            return split_embedding(self, input)
        self._limit_norms(input)
        rows = self.quantizers.products["", 0].cast_output(self._rows(input.reshape(-1)), self)
        return rows.view(*input.shape, self.embedding_dim)


class QuantEmbeddingBag(_QuantTable, nn.EmbeddingBag):
    """`nn.EmbeddingBag` on a cast table, followed by the `output` cast.

    Args:
        *args: The arguments of `nn.EmbeddingBag`.
        spec: A `Spec`, a preset's name, or None. Only its `weight` and `output` apply.
        **kwargs: The keyword arguments of `nn.EmbeddingBag`.

    Raises:
        ValueError: The cast has a rotation, or the table is sparse and its scale needs every row.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not self.quantizing:
            return super().forward(input, offsets, per_sample_weights)
        self._limit_norms(input)
        # Torch pools the gathered rows, each named by its place, after one for padding.
        indices, padding = input.reshape(-1), None
        places = torch.arange(indices.shape[0], dtype=input.dtype, device=input.device)
        if self.padding_idx is not None:
            padding = 0
            places = torch.where(indices == self.padding_idx, padding, places + 1)
            indices = nn.functional.pad(indices, (1, 0), value=self.padding_idx)
        pooled = nn.functional.embedding_bag(
            places.view(input.shape),
            self._rows(indices),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
        return self.quantizers.products["", 0].cast_output(pooled, self)


def _casts_table(cast: Cast) -> bool:
    """Whether a row's cast depends on other rows by more than their amax."""
    tall = isinstance(cast.block, tuple) and cast.block[0] > 1
    # One block's e4m3fn scale follows all of its elements, even under a fixed amax.
    return tall or (
        cast.block == "tensor" and (cast.scale_rounding == "mse" or cast.scale == "e4m3fn")
    )
