"""A rotation in compressed-tensors, which vLLM applies from a matrix in the files."""

from typing import Any

import torch
from torch import Tensor

from qat_kernels.functional import rotate

SIZE = 32
_GROUP = "rotation"
# The matrix's name within its layer.
LEAF = f"{_GROUP}_input.weight"


def matrix(device: torch.device) -> Tensor:
    """The signs by which each run of inputs is multiplied. vLLM divides them by sqrt(SIZE)."""
    identity = torch.eye(SIZE, dtype=torch.float32, device="cpu")
    return rotate(identity, SIZE, backend="reference").sign().to(device, torch.bfloat16)


def transform_config(targets: list[str]) -> dict[str, Any]:
    """The config for these layers, whose stored weights are rotated already."""
    apply = [
        {"targets": targets, "location": "input"},
        {"targets": targets, "location": "weight_input", "inverse": True},
    ]
    # For the type "hadamard", vLLM would use Sylvester's matrix, and not the stored one.
    group = {"type": "random-hadamard", "head_dim": SIZE, "apply": apply}
    return {"config_groups": {_GROUP: group}}


def is_ours(config: dict[str, Any]) -> bool:
    """Whether `transform_config` gives this config for some layers."""
    apply = config["config_groups"].get(_GROUP, {}).get("apply") or [{}]
    return config == transform_config(apply[0].get("targets"))


def undone(weight: Tensor, stored: Tensor) -> Tensor:
    """The float model's weight, from a layer's decoded one and its `stored` matrix."""
    if not torch.equal(stored, matrix(stored.device)):
        raise ValueError("its rotation is not that of mxfp4_rotated")
    return rotate(weight, SIZE, inverse=True)
