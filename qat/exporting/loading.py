"""`load`: restoring a "packed" export into a model."""

import copy
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting.folder import read_manifest
from qat.exporting.packed import FILE, digest_of, key_of, names_of
from qat.layers.base import check_model
from qat.model.modes import Model
from qat.model.prepare import convert_exactly
from qat.model.swap import unwrapped
from qat.spec import Spec
from qat_kernels import Packed
from qat_kernels.functional import DTYPES, is_dtensor

_DTYPES = {str(dtype): dtype for dtype in DTYPES}


def load(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Restore a "packed" export into `model`, in place, and return the model.

    `model` has the architecture of the one that was exported, with any weights. Afterwards it
    computes what that one did in eval mode. Its weights hold the cast values, frozen;
    activations are cast as before. After an error, the model is as it was.

    Args:
        model: A float model that holds its own weights: not sharded, and not on the meta device.
        folder: What `qat.export(..., format="packed")` wrote.

    Returns:
        The model.

    Raises:
        ValueError: The folder is not such an export, is damaged, or does not fit the model.

    Example:
        >>> trained, x = qat.prepare(torch.nn.Linear(64, 8), "mxfp4"), torch.randn(4, 64)
        >>> folder = qat.export(trained, "exported", format="packed")
        >>> torch.equal(qat.load(torch.nn.Linear(64, 8), folder)(x), trained(x))
        True
    """
    check_model(model)
    inner, path = unwrapped(model), Path(folder).expanduser() / FILE
    if (format := read_manifest(path.parent)["format"]) != "packed":
        raise ValueError(
            f"{path.parent} is a {format} export, whose README says how to serve it; qat.load "
            "reads format='packed'"
        )
    index, tensors = _read(path)
    try:
        specs = {name: Spec.from_dict(entry["spec"]) for name, entry in index["layers"].items()}
        # A trial on a copy that holds no memory finds every mismatch before the model changes.
        state = _state(convert_exactly(_without_values(inner), specs), index, tensors)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} does not fit this {type(inner).__name__}: {error}") from None

    convert_exactly(inner, specs)
    cast = [
        name for name, entry in index["layers"].items() if entry["already_cast"] or entry["packed"]
    ]
    layers: list[Any] = [inner.get_submodule(name) for name in cast]
    holders = Counter(id(p) for module in inner.modules() for p in module.parameters(recurse=False))
    for layer in layers:
        for name in {part.name for part in layer.weight_parts()}:
            _freeze(layer, name, holders)
    inner.load_state_dict(state)
    for layer in layers:
        layer.quantizers.weights_are_precast = True
    return model


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = (
                file.metadata() or {},
                {k: file.get_tensor(k) for k in file.offset_keys()},
            )
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    if metadata.get("sha256") != digest_of(metadata.get("index", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return json.loads(metadata["index"]), tensors


def _state(
    model: nn.Module, index: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The state dict that the file stands for, checked against that of a converted `model`."""
    state, wanted, names = dict(tensors), model.state_dict(), names_of(model)
    for name, entry in index["layers"].items():
        layer: Any = model.get_submodule(name)
        for number, part in enumerate(layer.weight_parts() if entry["packed"] else ()):
            key, dtype = key_of(name, part.name), _DTYPES[entry["packed"]]
            if key not in state:
                whole = torch.empty(wanted[key].shape, dtype=dtype)
                state |= {key_of(alias, part.name): whole for alias in names[layer]}
            shape, view = part.matrix(wanted[key]).shape, part.view(state[key])
            packed = Packed.from_bytes(
                state.pop(f"{key}:{number}"), layer.spec.weight, shape, dtype
            )
            view.copy_(packed.unpack().view(view.shape))
    state |= {key: state[first] for key, first in index["aliases"].items()}
    for key in sorted(state.keys() | wanted.keys()):
        found, expected = (
            tuple(side[key].shape) if key in side else "absent" for side in (state, wanted)
        )
        if found != expected:
            raise ValueError(f"{key} is {found} in the file and {expected} in the model")
        if torch.promote_types(state[key].dtype, wanted[key].dtype) != wanted[key].dtype:
            raise ValueError(
                f"{key} is {state[key].dtype}, and the model's {wanted[key].dtype} would round it"
            )
    return state


def _without_values(model: nn.Module) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for x in (*model.parameters(), *model.buffers()):
        if x.is_meta or is_dtensor(x):
            raise ValueError(
                "the model must hold its own weights: load before sharding, and not on "
                "the meta device"
            )
        empty = torch.empty_like(x, device="meta")
        stand_ins[id(x)] = (
            nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty
        )
    return copy.deepcopy(model, stand_ins)


def _freeze(layer: nn.Module, name: str, holders: Counter[int]) -> None:
    """A cast weight no longer equals one that it was tied to, and training would uncast it."""
    weight = getattr(layer, name)
    if holders[id(weight)] > 1:
        holders[id(weight)] -= 1
        setattr(layer, name, nn.Parameter(weight.detach().clone()))
    getattr(layer, name).requires_grad_(False)
