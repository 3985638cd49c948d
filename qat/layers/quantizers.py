"""All the quantizers of one layer, and the buffers in which they store an amax."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.amax import StoredAmax
from qat.ops.local import local
from qat.ops.quantizer import ProductQuantizers, Quantizer
from qat.spec import Spec
from qat_kernels import Cast
from qat_kernels.functional import is_dtensor


class LayerQuantizers:
    """A layer's quantizers. Iterating gives each one.

    It holds no reference to the layer, so a deleted model frees its memory at once.

    Attributes:
        products: The quantizers of each product, by its name and its expert's number. Most layers
            have one product, ("", 0).
        buffers: The name of each amax buffer, with the cast whose amax it stores.
        awaited: A checkpoint's values for buffers that are on the meta device, by name.
    """

    awaited: Mapping[str, Tensor] = {}

    def __init__(
        self, spec: Spec, names: Sequence[str] = ("",), inputs: int = 1, experts: int | None = None
    ) -> None:
        self.buffers: dict[str, Cast] = {}
        self._experts = experts
        self.products = {
            (name, expert): ProductQuantizers(spec, partial(self._build, name, expert), inputs)
            for name in names
            for expert in range(experts or 1)
        }

    def __iter__(self) -> Iterator[Quantizer]:
        return (quantizer for product in self.products.values() for quantizer in product)

    @property
    def weights_are_precast(self) -> bool:
        """Whether the layer's weights hold their cast values, as after `qat.load`."""
        return any(quantizer.is_precast for quantizer in self)

    @weights_are_precast.setter
    def weights_are_precast(self, value: bool) -> None:
        for product in self.products.values():
            if product.weight is not None:
                product.weight.is_precast = value

    def install(self, layer: nn.Module, replaced: "LayerQuantizers") -> None:
        """Give `layer` its buffers. Those that still mean the same keep their values."""
        for name, earlier in replaced.buffers.items():
            cast = self.buffers.get(name)
            if cast is None or (cast.amax, cast.hadamard) != (earlier.amax, earlier.hadamard):
                delattr(layer, name)
            elif name in replaced.awaited:
                self.awaited = {**self.awaited, name: replaced.awaited[name]}
        device = compat.execution_device(layer)
        if device is None:
            device = next(map(_computing_device, layer.parameters()), None)
        for stored in self._stored():
            if not hasattr(layer, stored.buffer):
                shape = [] if self._experts is None else [self._experts]
                shape += [stored.length] if stored.kind == "delayed" else []
                zeros = torch.zeros(shape, dtype=torch.float32, device=device)
                layer.register_buffer(stored.buffer, zeros)
        self.reset_replays(layer)

    def store(self, layer: nn.Module, name: str, values: Tensor) -> None:
        """Give a buffer these values: now, or on the meta device, in `leave_meta`."""
        if getattr(layer, name).is_meta:
            self.awaited = {**self.awaited, name: values}
        else:
            local(getattr(layer, name)).copy_(values)

    def leave_meta(self, layer: nn.Module, device: torch.device) -> None:
        """Put on `device` the buffers that have no values, with any that `store` was given."""
        for name in self.buffers:
            if (empty := getattr(layer, name)).is_meta:
                values = torch.zeros(empty.shape, dtype=empty.dtype, device=device)
                setattr(layer, name, values.copy_(self.awaited.get(name, values)))
        vars(self).pop("awaited", None)
        self.reset_replays(layer)

    def reset_replays(self, layer: nn.Module) -> None:
        """Forget past forward passes, as the buffers of `layer` have been replaced."""
        for stored in self._stored():
            stored.reset_replay(getattr(layer, stored.buffer).device)

    def _stored(self) -> list[StoredAmax]:
        return [quantizer.stored for quantizer in self if quantizer.stored is not None]

    def _build(self, product: str, expert: int, role: str, cast: Cast, index: int) -> Quantizer:
        if not cast.stores_amax:
            return self._quantizer(product, role, cast, None)
        # These are keys of the state dict: input_amax, input_2_amax, up_input_amax.
        parts = product, role, str(index + 1) if index else "", "amax"
        name = "_".join(filter(None, parts))
        self.buffers[name] = cast
        pools_rows = self._experts is not None and role == "input"
        stored = StoredAmax(str(cast.amax), name, expert, pools_rows)
        return self._quantizer(product, role, cast, stored)

    def _quantizer(
        self, product: str, role: str, cast: Cast, stored: StoredAmax | None
    ) -> Quantizer:
        return Quantizer(role, cast, stored)


def _computing_device(weight: Any) -> torch.device:
    """FSDP2 may keep a shard on the CPU, and gathers it on its mesh's device."""
    is_sharded = is_dtensor(weight) and not weight.is_meta
    return torch.device(weight.device_mesh.device_type) if is_sharded else weight.device
