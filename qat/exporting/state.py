"""The tensors that an export stores as they are."""

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.exporting.weights import whole
from qat_kernels.functional import is_dtensor


class ModelState:
    """A model's state dict, read one tensor at a time. Under FSDP2 each read is a collective.

    Attributes:
        tensors: The model's own tensors by key, so that tied ones are the same object.
        shard_device: For a sharded model, the type of device on which its ranks communicate.
    """

    def __init__(self, model: nn.Module) -> None:
        for module in model.modules():
            if compat.fsdp_policy(module) is not None:
                module.reshard()  # type: ignore[operator]
        shard = next(filter(is_dtensor, model.parameters()), None)
        self.shard_device = None if shard is None else shard.device_mesh.device_type  # type: ignore[attr-defined]
        self.tensors = model.state_dict(keep_vars=True)
        if on_meta := [key for key, x in self.tensors.items() if getattr(x, "is_meta", False)]:
            raise ValueError(
                f"{on_meta[0]} is on the meta device or offloaded, so it has no values to write"
            )

    def copy(self, key: str) -> Tensor:
        """One entry, whole and in CPU memory of its own."""
        if not isinstance(self.tensors[key], Tensor):
            raise TypeError(
                f"{key} in the state dict is not a tensor, so safetensors cannot hold it"
            )
        x = whole(self.tensors[key]).to("cpu", copy=True, memory_format=torch.contiguous_format)
        # Other buffers may be masks, which hold infinities on purpose.
        is_learned = isinstance(self.tensors[key], nn.Parameter) or key.endswith("amax")
        ends = extremes(x)
        if ends.isnan().any() or (is_learned and ends.isinf().any()):
            raise ValueError(f"cannot export {key}: it holds NaN or Inf")
        return x


def meta_copy(x: Tensor) -> Tensor:
    """A tensor with the whole shape and the dtype of `x`, and no values."""
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def extremes(x: Tensor) -> Tensor:
    """The least and greatest of any floats, which show NaN and Inf with no temporary like `x`."""
    if x.is_meta or not (x.is_floating_point() and x.numel()):
        return torch.empty(0, device="cpu")
    return torch.stack((x.float() if x.itemsize == 1 else x).aminmax())  # fp8 has no aminmax
