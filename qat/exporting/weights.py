"""A model's weights as training saw them: whole, in the dtype that was cast, and as codes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart, quantized_layers
from qat.ops.quantizer import UNKNOWN, KnownAmax, Quantizer
from qat.ops.rotation import rotated
from qat_kernels import Packed, pack
from qat_kernels.functional import default_backend, is_dtensor


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """One matrix that a layer casts.

    Attributes:
        name: The layer's name in the model.
        layer: The layer.
        part: Which of the layer's parameters, or which part of one, this is.
        matrix: The effective weight before its cast, which under LoRA is W + BA. Blocks run
            along its rows.
        quantizer: What casts it.
        known_amax: Any amax that it shares with other weights.
    """

    name: str
    layer: QuantLayer
    part: WeightPart
    matrix: Tensor
    quantizer: Quantizer
    known_amax: KnownAmax

    def pack(self) -> Packed:
        """The codes and scales that the layer computes with in eval mode, after any rotation."""
        cast, x = self.quantizer.cast, self.quantizer.operand(self.matrix, -1)
        state = self.quantizer.state(x, self.layer, "eval", default_backend(x), self.known_amax)
        x = rotated(self.matrix, cast, -1)
        return pack(x, cast.replace(hadamard=None), seed=state.seed, amax=state.amax)

    def pack_finite(self) -> Packed:
        """`pack`, on the CPU. ValueError if the weight or its cast holds NaN or Inf."""
        packed = self.pack()
        # Some formats have no code for NaN, and some overflow to it.
        if not (self.matrix.isfinite().all() and packed.unpack().isfinite().all()):
            raise ValueError(f"cannot export {self.name}: its weight or its cast holds NaN or Inf")
        return packed.to("cpu")


def quantized_weights(
    model: nn.Module, dtype: torch.dtype | None = None
) -> Iterator[QuantizedWeight]:
    """Go through the weights that a model casts. Exporters and diagnostics all read these.

    They are gathered one layer at a time. If the model is sharded, every rank must iterate.
    Left out are weights that `qat.load` has cast already, and layers with no `weight_parts`.

    Args:
        model: A prepared model.
        dtype: The dtype in which training cast the weights, if that is not their own. By default,
            the `param_dtype` of FSDP2's mixed precision.

    Yields:
        Each weight, with its effective values and its codes.

    Raises:
        TypeError: `model` is not a module, or `dtype` is not a floating-point dtype.

    Example:
        >>> layer = qat.prepare(torch.nn.Linear(64, 8), "mxfp4")
        >>> (weight,) = qat.quantized_weights(layer)
        >>> weight.pack().codes.shape
        torch.Size([8, 32])
        >>> torch.equal(weight.pack().unpack(), qat.fake_quant(weight.matrix, "mxfp4"))
        True
    """
    return weights_from(model, dtype, own_values)


def weights_from(
    model: nn.Module, dtype: torch.dtype | None, stored: Callable[[QuantLayer, str], Tensor]
) -> Iterator[QuantizedWeight]:
    """`quantized_weights`, where `stored` gives the whole of a layer's parameter by its name."""
    layers, dtypes = quantized_layers(model), _training_dtypes(model, dtype)

    @torch.no_grad()
    def effective(layer: QuantLayer, name: str, dtype: torch.dtype | None) -> Tensor:
        x = stored(layer, name)
        return layer.effective_weight(x.to(dtype or x.dtype), name)

    shared_amaxes: dict[Any, Tensor] = {}
    for name, layer in layers.items():
        parameters: dict[str, Tensor] = {}
        for part in layer.weight_parts():
            quantizer = layer.quantizers.products[part.product, part.expert].weight_unless_precast
            if quantizer is None:
                continue
            known = UNKNOWN
            if quantizer.measures and (group := layer.scale_group()):
                key = quantizer.cast.hadamard, *(other for other, _ in group)
                if key not in shared_amaxes:
                    amaxes = [
                        quantizer.measure(p.matrix(effective(other, p.name, dtypes[layer])))
                        for other, p in group
                    ]
                    shared_amaxes[key] = torch.stack(amaxes).max()
                known = KnownAmax(shared=shared_amaxes[key])
            if part.name not in parameters:
                parameters = {part.name: effective(layer, part.name, dtypes[layer])}
            matrix = part.matrix(parameters[part.name])
            yield QuantizedWeight(name, layer, part, matrix, quantizer, known)


def whole(x: Any) -> Tensor:
    """The values of `x`, gathered from all ranks if it is sharded."""
    if not is_dtensor(x):
        return x.detach()
    # Offloaded shards are on the CPU, from where NCCL cannot send them.
    return x.detach().to(x.device_mesh.device_type).full_tensor()


@torch.no_grad()
def own_values(layer: QuantLayer, name: str) -> Tensor:
    """The whole of a layer's parameter."""
    return whole(getattr(layer, name))


def _training_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[nn.Module, Any]:
    """For each module, the dtype in which it casts its weights; None for their own."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype; got {dtype!r}")
    dtypes = dict.fromkeys(model.modules(), dtype)
    for module in model.modules():
        if (policy := compat.fsdp_policy(module)) is not None:
            module.reshard()  # type: ignore[operator]
            dtypes |= dict.fromkeys(module.modules(), dtype or policy.param_dtype)
    return dtypes
