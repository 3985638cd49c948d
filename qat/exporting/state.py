"""A model's tensors, which an export reads one at a time."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.exporting.ranks import Ranks
from qat.exporting.weights import QuantizedWeight, own_values, weights_from, whole
from qat.layers.base import QuantLayer, quantized_layers
from qat.ops.compact import expanded
from qat_kernels.functional import is_dtensor


class ModelState:
    """The values of `model`, wherever they are. `dtype` and `read` are as in `qat.export`.

    Attributes:
        tensors: The model's own tensors by key, so that tied ones are the same object.
        ranks: Those that a sharded model lies on, of which only the first may read; or None.
    """

    def __init__(
        self, model: nn.Module, dtype: torch.dtype | None, read: Callable[[str], Tensor] | None
    ) -> None:
        for module in model.modules():
            if compat.fsdp_policy(module) is not None:
                module.reshard()  # type: ignore[operator]
        self._model, self._dtype, self._read = model, dtype, read
        self.tensors = model.state_dict(keep_vars=True)
        self._names = {id(x): name for name, x in model.named_parameters()}
        self.ranks: Ranks | None = None
        if (shard := next(filter(is_dtensor, model.parameters()), None)) is not None:
            self.ranks = Ranks(shard.device_mesh.device_type, self._gathers())  # type: ignore[attr-defined]

    def check_has_values(self) -> None:
        """Raise ValueError if an entry has no values, and none can be read for it."""
        for key, x in self.tensors.items():
            is_read = self._read is not None and id(x) in self._names and self.ranks is None
            if getattr(x, "is_meta", False) and not is_read:
                raise ValueError(
                    f"{key} is on the meta device or offloaded, so it has no values to write"
                )

    def weights(self) -> Iterator[QuantizedWeight]:
        """As `quantized_weights`."""
        return weights_from(self._model, self._dtype, self._weight)

    def values(self, key: str) -> Tensor:
        """One entry, whole and checked. It may be the model's own memory, on its device."""
        if not isinstance(own := self.tensors[key], Tensor):
            raise TypeError(
                f"{key} in the state dict is not a tensor, so safetensors cannot hold it"
            )
        x = self.ranks.gather(key) if self.ranks and is_dtensor(own) else self._filled(own, key)
        # Other buffers may be masks, which hold infinities on purpose.
        is_learned = isinstance(own, nn.Parameter) or key.endswith("amax")
        ends = extremes(x)
        if ends.isnan().any() or (is_learned and ends.isinf().any()):
            raise ValueError(f"cannot export {key}: it holds NaN or Inf")
        return x

    def _weight(self, layer: QuantLayer, name: str) -> Tensor:
        if self.ranks is not None:
            return self.ranks.gather((layer, name))
        return self._filled(getattr(layer, name), f"the {name} of a {type(layer).__name__}")

    def _filled(self, x: Tensor, what: str) -> Tensor:
        if not x.is_meta:
            return expanded(x.detach())
        if self._read is None or (name := self._names.get(id(x))) is None:
            raise ValueError(f"{what} is computed on the meta device, so it has no values to write")
        if (found := self._read(name)).shape != x.shape:
            raise ValueError(
                f"{name} was read as {tuple(found.shape)}, and is {tuple(x.shape)} in the model"
            )
        return found.detach().to(x.dtype)

    def _gathers(self) -> dict[Hashable, Callable[[], Tensor]]:
        gathers: dict[Hashable, Callable[[], Tensor]] = {
            key: partial(whole, x) for key, x in self.tensors.items()
        }
        # A parametrized weight is no entry, and computing it may take collectives.
        for layer in quantized_layers(self._model).values():
            for name in dict.fromkeys(part.name for part in layer.weight_parts()):
                gathers[layer, name] = partial(own_values, layer, name)
        return gathers


def meta_copy(x: Tensor) -> Tensor:
    """A tensor with the whole shape and the dtype of `x`, and no values."""
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def extremes(x: Tensor) -> Tensor:
    """The least and greatest of any floats, which show NaN and Inf with no temporary like `x`."""
    if x.is_meta or not (x.is_floating_point() and x.numel()):
        return torch.empty(0, device="cpu")
    return torch.stack((x.float() if x.itemsize == 1 else x).aminmax())  # fp8 has no aminmax
