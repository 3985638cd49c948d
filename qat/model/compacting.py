"""`compact`: keeping frozen weights in 16 bits, or as packed codes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart, check_model, quantized_layers
from qat.model.converting import LazyTensors
from qat.model.modes import Model
from qat.model.prepare import prepare
from qat.model.registry import replacement_for
from qat.model.snapshot import borrowed
from qat.ops.compact import compact_like, contents_of, expanded
from qat.ops.contents import Codes, Place, in_16_bits
from qat.rules import RulesLike, as_rules
from qat.spec import Spec
from qat_kernels import Cast, pack
from qat_kernels.cast import CastLike, as_cast
from qat_kernels.functional import DTYPES, is_dtensor, tensor_amax


class Slot:
    """A parameter or a buffer, with every place that holds it, so that ties outlast its change."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.holders: list[tuple[nn.Module, str]] = []

    def put(self, x: Tensor) -> None:
        """Have all of them hold `x`."""
        is_parameter = isinstance(self.tensor, nn.Parameter)
        self.tensor = nn.Parameter(x, self.tensor.requires_grad) if is_parameter else x
        for module, name in self.holders:
            table = compat.parameter_table if is_parameter else compat.buffer_table
            table(module)[name] = self.tensor


class _Packing(NamedTuple):
    """How one weight is packed: each of its parts, as a view and as a matrix."""

    slot: Slot
    parts: list[tuple[Place, torch.Size]]


def compact(
    model: Model,
    cast: CastLike | None = None,
    rules: RulesLike = None,
    *,
    tensors: Iterable[tuple[str, Tensor]] | None = None,
) -> Model:
    """Keep a model's frozen weights in less memory, in place, and return the model.

    Each keeps its dtype, and has its values in full only while an operator uses it. With no
    `cast`, no result changes: a weight is kept in 16 bits only if those hold it exactly, as they
    do one from a 16-bit checkpoint. Writing to such a weight gives it its full size again.

    Args:
        model: Any module. Only layers of the kinds that `qat.prepare` converts are changed, and
            only their matrices that take no gradient and are not sharded.
        cast: A `Cast` or a preset's name. The weights that `qat.prepare` would cast are rounded
            to it and kept as codes, unless they are tied to others.
        rules: As in `qat.prepare`. Only whether a rule casts a layer's weight counts.
        tensors: For a model on the meta device, each key with its tensor, as in the
            `items()` of `qat.model.open_weights`. They are taken one at a time.

    Returns:
        The model.

    Raises:
        ValueError: The cast is stochastic or rotated, or has no frozen weight to pack; or
            `tensors` does not fit the model.

    Example:
        >>> model = torch.nn.Linear(64, 8).requires_grad_(False)
        >>> rounded = qat.fake_quant(model.weight, "mxfp4")
        >>> qat.compact(model, "mxfp4").weight
        CompactTensor((8, 64), torch.float32, cpu, 272 bytes)
        >>> torch.equal(model.weight, rounded)
        True
    """
    check_model(model)
    if cast is None and rules:
        raise ValueError("rules have no effect without a cast")
    slots, cast = slots_of(model), None if cast is None else _checked(cast)
    groups = {} if cast is None else _packings(model, slots, cast, rules)
    for slot, values in _with_values(slots, tensors):
        if (smallest := _smallest(slot, values)) is not slot.tensor:
            slot.put(smallest)
        group = groups.get(slot, ())
        if cast is not None and group and not any(x.slot.tensor.is_meta for x in group):
            _pack(group, cast)
            for packing in group:
                del groups[packing.slot]
    if tensors is not None:
        for layer in quantized_layers(model).values():
            layer.quantizers.leave_meta(layer, torch.device("cpu"))
        if empty := [key for key, x in slots_of(model).items() if x.tensor.is_meta]:
            raise ValueError(f"tensors lacks {empty[0]}, which has no values")
    return model


def _checked(cast: CastLike) -> Cast:
    """The cast; ValueError unless it gives a weight the same codes each time, with no rotation."""
    cast = as_cast(cast)
    if cast.is_random or cast.hadamard is not None:
        raise ValueError(f"the cast of stored weights cannot be stochastic or rotated; got {cast}")
    return cast


def rounded_weights(
    model: nn.Module, tensors: Mapping[str, Tensor], cast: CastLike, rules: RulesLike = None
) -> Mapping[str, Tensor]:
    """The values that `qat.compact` would give a model, worked out only as each is looked up.

    Args:
        model: As in `qat.compact`. It is not changed, and may be on the meta device.
        tensors: Its values by key, as from `open_weights`.
        cast: As in `qat.compact`.
        rules: As in `qat.compact`.

    Returns:
        `tensors`, with the weights that would be packed held as codes.

    Raises:
        ValueError: As in `qat.compact`.
    """
    slots, checked = slots_of(model), _checked(cast)
    groups = _packings(model, slots, checked, rules)
    stored = {slots[key]: (key, slots[key].tensor.dtype) for key in tensors if key in slots}

    @lru_cache(maxsize=1)
    def packed(first: Slot) -> dict[Slot, Tensor]:
        copies = {}
        for slot, parts in groups[first]:
            key, dtype = stored[slot]
            copies[slot] = _Packing(Slot(tensors[key].to(dtype)), parts)
        _pack(list(copies.values()), checked)
        return {slot: packing.slot.tensor for slot, packing in copies.items()}

    def read(key: str) -> Tensor:
        group = groups.get(slots[key]) if key in slots else None
        return packed(group[0].slot)[slots[key]] if group else tensors[key]

    return LazyTensors({key: partial(read, key) for key in tensors})


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """The model's parameters and buffers, by each of their keys."""
    slots, by_id = {}, dict[int, Slot]()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, x in (compat.parameter_table(module) | compat.buffer_table(module)).items():
            if x is not None:
                slots[f"{prefix}.{name}".lstrip(".")] = slot = by_id.setdefault(id(x), Slot(x))
                slot.holders += [] if (module, name) in slot.holders else [(module, name)]
    return slots


def place_of(part: WeightPart, weight: Tensor) -> tuple[Place, torch.Size]:
    """Where the part lies in a contiguous tensor like `weight`, and the shape of its matrix."""
    stand_in = torch.empty(weight.shape, device="meta")
    return Place.of(part.view(stand_in)), part.matrix(stand_in).shape


def _with_values(
    slots: dict[str, Slot], tensors: Iterable[tuple[str, Tensor]] | None
) -> Iterator[tuple[Slot, Tensor]]:
    for slot in dict.fromkeys(slots.values()):
        if not slot.tensor.is_meta:
            yield slot, slot.tensor
    for key, values in tensors or ():
        if key in slots and (x := slots[key].tensor).is_meta:
            if values.shape != x.shape:
                given, wanted = tuple(values.shape), tuple(x.shape)
                raise ValueError(f"{key} is {given} in tensors and {wanted} in the model")
            yield slots[key], values


def _is_frozen(x: Tensor) -> bool:
    is_matrix = x.dim() > 1 and x.numel() > 0 and x.dtype in DTYPES and x.layout == torch.strided
    return isinstance(x, nn.Parameter) and is_matrix and not (x.requires_grad or is_dtensor(x))


def _is_known(layer: nn.Module) -> bool:
    """Others, such as state-space layers, may hand a weight to a kernel that torch does not see."""
    is_usual = isinstance(layer, QuantLayer | nn.Linear | nn.Embedding)
    return (is_usual or replacement_for(layer) is not None) and not isinstance(layer, nn.Conv1d)


def _smallest(slot: Slot, values: Tensor) -> Tensor:
    """What the slot is to hold for these values, in memory of its own."""
    x, is_known = slot.tensor, all(_is_known(layer) for layer, _ in slot.holders)
    may_shrink = is_known and _is_frozen(x) and x.itemsize > 2 and contents_of(x) is None
    if may_shrink and (narrow := in_16_bits(expanded(values))) is not None:
        return compact_like(narrow.values.to("meta", x.dtype), narrow, values.device)
    return x if values is x else values.detach().to(x.dtype, copy=True)


def _packings(
    model: nn.Module, slots: dict[str, Slot], cast: Cast, rules: RulesLike
) -> dict[Slot, list[_Packing]]:
    """For each weight to pack, those that share its tensor-level scale, as in training."""
    spec, by_id = Spec(weight=cast), {id(slot.tensor): slot for slot in slots.values()}
    alike = {key: x and x.weight and spec for key, x in as_rules(rules).items()}
    groups: dict[object, list[_Packing]] = defaultdict(list)
    with borrowed(model):
        for layer in quantized_layers(prepare(model, spec, alike)).values():
            for name, parts in _parts_by_name(layer).items():
                slot = by_id.get(id(compat.parameter_table(layer).get(name)))
                if slot is not None and _is_frozen(slot.tensor) and len(slot.holders) == 1:
                    siblings = tuple(other for other, _ in layer.scale_group())
                    places = [place_of(part, slot.tensor) for part in parts]
                    groups[siblings or slot].append(_Packing(slot, places))
    if not groups:
        raise ValueError("the model has no frozen weight to pack; call requires_grad_(False) first")
    return {packing.slot: group for group in groups.values() for packing in group}


def _parts_by_name(layer: QuantLayer) -> dict[str, list[WeightPart]]:
    parts = defaultdict(list)
    for part in layer.weight_parts():
        parts[part.name].append(part)
    return parts


def _pack(group: list[_Packing], cast: Cast) -> None:
    weights = [packing.slot.tensor.detach().contiguous() for packing in group]
    amax = None
    if len(group) > 1:
        amax = torch.stack([tensor_amax(expanded(weight)) for weight in weights]).max()
    for (slot, places), weight in zip(group, weights, strict=True):
        parts = tuple(
            (place, pack(expanded(place.within(weight)).reshape(shape), cast, amax=amax))
            for place, shape in places
        )
        slot.put(compact_like(weight, Codes(parts), weight.device))
