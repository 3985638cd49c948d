"""The forward pass of a layer that ColwiseParallel or RowwiseParallel has split.

Those styles hand the layer a DTensor, and take one back. In between, each rank casts and
multiplies its own shards.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qat.layers.split_rules import check_split, split_dim
from qat.ops.autograd import quantized_product
from qat.ops.local import local
from qat.ops.products import as_tokens, matmul_for, shaped_like
from qat.ops.quantizer import UNKNOWN, ProductQuantizers
from qat_kernels.shards import Shard, Split, distributed, distributed_like


def split_linear(layer: Any, x: Any, bias: Any) -> Tensor:
    """The output of a linear layer for the DTensor `x`."""
    from torch.distributed import tensor

    dim, quantizers = _split_quantizers(layer)
    mesh, (outputs, inputs), last = x.device_mesh, layer.weight.shape, tensor.Shard(x.dim() - 1)
    if x.shape[-1] != inputs:
        raise ValueError(f"expected {inputs} input features; got {tuple(x.shape)}")
    shape = *x.shape[:-1], outputs
    weight, amax = local(layer.effective_weight(layer.weight)), UNKNOWN
    quantizer = quantizers.weight_unless_precast
    if layer.fused_siblings is not None and quantizer is not None and quantizer.measures:
        amax = layer.fused_siblings.weight_amax(layer, quantizer, weight, False)

    def multiplied(part: Tensor, bias: Tensor | None) -> Tensor:
        operands = (as_tokens(part, weight.shape[-1]),), weight, bias
        result = quantized_product(
            matmul_for(weight), quantizers, layer, *operands, weight_amax=amax
        )
        return shaped_like(part, result)

    if dim == 0:
        # Each rank's outputs give a part of the input's gradient.
        whole = _placed(x, tensor.Replicate()).to_local(grad_placements=[tensor.Partial()])
        result = distributed(multiplied(whole, local(bias)), mesh, [last], shape)
    else:
        partial = multiplied(_placed(x, last).to_local(), None)
        result = distributed(partial, mesh, [tensor.Partial()], shape)
        if bias is not None:
            result = _placed(result, tensor.Replicate()) + bias.to(result.dtype)
    return _cast_output(layer, quantizers, result)


def split_embedding(layer: Any, indices: Any) -> Tensor:
    """The output of an embedding for the DTensor `indices`. Each rank casts all of its shard."""
    if layer.max_norm is not None or layer.sparse:
        raise ValueError("an embedding with max_norm or sparse=True cannot be split")
    _, quantizers = _split_quantizers(layer)
    table = layer.weight
    if (quantizer := quantizers.weight_unless_precast) is not None:
        table = distributed_like(table, quantizer(table.to_local(), layer))
    options = layer.padding_idx, None, 2.0, layer.scale_grad_by_freq
    return _cast_output(layer, quantizers, functional.embedding(indices, table, *options))


def _split_quantizers(layer: Any) -> tuple[int, ProductQuantizers]:
    """The dimension of the weight that is split, and quantizers for this rank's shards."""
    weight, is_table = layer.weight, isinstance(layer, torch.nn.Embedding)
    dim = check_split(f"this {type(layer).__name__}", layer, layer.spec)
    split = Split.on(weight.device_mesh, None, weight.shape[dim])

    def shard_of(role: str) -> Shard:
        return Shard((split._replace(dim=split_dim(role, dim, is_table)),))

    return dim, layer.quantizers.products["", 0].of_shards(shard_of)


def _cast_output(layer: Any, quantizers: ProductQuantizers, result: Any) -> Tensor:
    from torch.distributed.tensor import Replicate

    if quantizers.output is None and quantizers.output_codec is None:
        return result
    # The sum is cast, and not its parts. A codec knows nothing of shards, so it gets whole rows.
    if quantizers.output is None or not result.placements[0].is_shard():
        result = _placed(result, Replicate())
    part = result.to_local()
    rows = quantizers.cast_output(as_tokens(part, part.shape[-1]), layer)
    return distributed_like(result, shaped_like(part, rows))


def _placed(x: Any, placement: Any) -> Any:
    return x if x.placements == (placement,) else x.redistribute(placements=[placement])
