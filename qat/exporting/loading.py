"""`load`: restoring a "packed" export into a model."""

import copy
import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.exporting.folder import read_manifest
from qat.exporting.packed import FILE, digest_of, key_of, names_of
from qat.layers.base import check_model
from qat.model import families
from qat.model.compacting import Slot, place_of, slots_of
from qat.model.converting import computed_buffers
from qat.model.modes import Model
from qat.model.prepare import convert_exactly
from qat.model.swap import unwrapped
from qat.ops.compact import CompactTensor, compact_like
from qat.ops.contents import Codes
from qat.spec import Spec
from qat_kernels import Packed
from qat_kernels.functional import DTYPES, is_dtensor

_CPU = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in DTYPES}


def load(model: Model, folder: str | os.PathLike[str], *, packed: bool = False) -> Model:
    """Restore a "packed" export into `model`, in place, and return the model.

    `model` has the architecture of the one that was exported, with any weights or none. Afterwards
    it computes what that one did in eval mode. Its weights hold the cast values, frozen;
    activations are cast as before. After an error, the model is as it was.

    Args:
        model: A float model that is not sharded. What it has on the meta device lands on the CPU.
        folder: What `qat.export(..., format="packed")` wrote.
        packed: Keep the cast weights as codes, as `qat.compact` does, so that a 4-bit weight takes
            4-bit memory. Outputs keep their bits, and each call unpacks the weights that it uses.

    Returns:
        The model.

    Raises:
        ValueError: The folder is not such an export, is damaged, or does not fit the model; or the
            model has a tensor on the meta device that no export holds.

    Example:
        >>> trained, x = qat.prepare(torch.nn.Linear(64, 8), "mxfp4"), torch.randn(4, 64)
        >>> folder = qat.export(trained, "exported", format="packed")
        >>> torch.equal(qat.load(torch.nn.Linear(64, 8), folder)(x), trained(x))
        True
    """
    return load_into(model, folder, packed, mapped=False)


def load_into(model: Model, folder: str | os.PathLike[str], packed: bool, mapped: bool) -> Model:
    """`load`. With `mapped`, a meta model's tensors stay in the file, which must not change."""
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
        state = _state(convert_exactly(_without_values(inner), specs), index, tensors, mapped)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} does not fit this {type(inner).__name__}: {error}") from None
    computed = _computed_buffers(inner)

    for slot, values in computed.items():
        slot.put(values)
    convert_exactly(inner, specs)
    cast = [
        name for name, entry in index["layers"].items() if entry["already_cast"] or entry["packed"]
    ]
    layers: list[Any] = [inner.get_submodule(name) for name in cast]
    holders = Counter(id(p) for module in inner.modules() for p in module.parameters(recurse=False))
    for layer in layers:
        for name in {part.name for part in layer.weight_parts()}:
            _freeze(layer, name, holders)
    _make_room(inner, state, packed, mapped)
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
    model: nn.Module, index: dict[str, Any], tensors: dict[str, Tensor], mapped: bool
) -> dict[str, Tensor]:
    """The state dict that the file stands for, checked against that of a converted `model`.

    It takes `tensors` over, and unpacks nothing.
    """
    state, wanted, names = tensors, model.state_dict(), names_of(model)
    for name, entry in index["layers"].items():
        layer: Any = model.get_submodule(name)
        parts = defaultdict(list)
        for number, part in enumerate(layer.weight_parts() if entry["packed"] else ()):
            key, dtype = key_of(name, part.name), _DTYPES[entry["packed"]]
            place, shape = place_of(part, wanted[key])
            data = state.pop(f"{key}:{number}").to(_CPU, copy=not mapped)
            parts[part.name].append(
                (place, Packed.from_bytes(data, layer.spec.weight, shape, dtype))
            )
        for leaf, codes in parts.items():
            like = torch.empty(wanted[key_of(name, leaf)].shape, dtype=dtype, device="meta")
            weight = compact_like(like, Codes(tuple(codes)), _CPU)
            state |= {key_of(alias, leaf): weight for alias in names[layer]}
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
    is_dispatched = any(compat.execution_device(m) is not None for m in model.modules())
    for x in (*model.parameters(), *model.buffers()):
        if is_dtensor(x) or (x.is_meta and is_dispatched):
            raise ValueError("it must hold its own weights: load before sharding or offloading")
        empty = torch.empty(x.shape, dtype=x.dtype, device="meta")
        stand_ins[id(x)] = (
            nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty
        )
    return copy.deepcopy(model, stand_ins)


def _computed_buffers(model: nn.Module) -> dict[Slot, Tensor]:
    """Values for the meta tensors that are in no state dict, such as rotary frequencies."""
    stored = {id(x) for x in model.state_dict(keep_vars=True).values()}
    slots = slots_of(model)
    empty = {k: x for k, x in slots.items() if x.tensor.is_meta and id(x.tensor) not in stored}
    found: dict[Slot, Tensor] = {}
    for pretrained in families.outermost_pretrained(model) if empty else ():
        prefix = names_of(model)[pretrained][0]
        for key, values in computed_buffers(pretrained).items():
            if (slot := empty.get(key_of(prefix, key))) is not None:
                found[slot] = values.to(slot.tensor.dtype)
    unknown = [key for key, slot in empty.items() if slot not in found] + [
        key_of(prefix, name)
        for prefix, module in model.named_modules()
        for name, x in vars(module).items()
        if isinstance(x, Tensor) and x.is_meta
    ]
    if unknown:
        raise ValueError(
            f"{unknown[0]} is on the meta device, and no export holds it; give it its values "
            "first, or build the model under accelerate.init_empty_weights(), which leaves them"
        )
    return found


def _make_room(model: nn.Module, state: dict[str, Tensor], packed: bool, mapped: bool) -> None:
    """Give memory to what has none. With `packed`, the model takes the codes in `state`."""
    slots = {id(slot.tensor): slot for slot in slots_of(model).values()}
    for key, x in model.state_dict(keep_vars=True).items():
        if (slot := slots.get(id(x))) is None:
            continue
        device = _CPU if x.is_meta else x.device
        if packed and isinstance(state[key], CompactTensor):
            if slot.tensor is x:  # a layer may be held in several places
                slot.put(state[key].to(device, x.dtype))
            state[key] = slot.tensor
        elif slot.tensor.is_meta:
            slot.put(state[key].to(x.dtype) if mapped else torch.empty_like(x, device=device))


def _freeze(layer: nn.Module, name: str, holders: Counter[int]) -> None:
    """A cast weight no longer equals one that it was tied to, and training would uncast it."""
    weight = getattr(layer, name)
    if holders[id(weight)] > 1:
        holders[id(weight)] -= 1
        setattr(layer, name, nn.Parameter(weight.detach().clone()))
    getattr(layer, name).requires_grad_(False)
