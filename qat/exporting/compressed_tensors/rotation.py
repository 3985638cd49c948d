"""The rotation of a layer's inputs, which vLLM applies from a matrix in the files."""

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
