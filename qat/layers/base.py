"""What every quantized layer shares: its spec, its stored amax, and the way to the core."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qat.model.recompute_guard import check_repeat
from qat.ops.amax import HISTORY, REPLAYS, Memory
from qat.ops.autograd import quantized_product
from qat.ops.products import MATMUL, TRANSPOSED_MATMUL
from qat.ops.quantizer import Caster, rotated
from qat.spec import ROLES, Spec, SpecLike, as_spec
from qat.wire import Codec
from qat_kernels import Cast
from qat_kernels.functional import check_dense, tensor_amax


class WeightPart(NamedTuple):
    """A part of a parameter that is cast as one tensor.

    Attributes:
        view: From the parameter to a view of the part, with the summed dimensions last.
        summed: How many those are.
    """

    name: str = "weight"
    view: Callable[[Tensor], Tensor] = torch.ops.aten.alias
    site: str = ""
    member: int | None = None
    summed: int = 1

    def matrix(self, parameter: Tensor) -> Tensor:
        view = self.view(parameter)
        split = view.dim() - self.summed
        return view.reshape(math.prod(view.shape[:split]), math.prod(view.shape[split:]))


class QuantLayer(nn.Module):
    """The base of every quantized layer. List it first: `class Mine(QuantLayer, Original)`.

    `qat.prepare` swaps classes without calling `__init__`, so a subclass keeps no state of its
    own. Its `forward` runs the original's unless `self.quantizing`, and otherwise does its
    products with `self.linear`.

    Attributes:
        sites: One name for each product in the layer, so that each keeps its own amax.
        enabled: False inside `qat.disabled`.
        weight_is_cast: True after `qat.load`, which puts the cast values in the weight.
        observer: Is shown each cast: its role, the tensor, the result, and where it clipped.
        amax_peers: The parent and name of each layer, this one included, whose weights share a
            tensor-level amax. They are looked up when used, as adapters come and go.
    """

    sites: tuple[str, ...] = ("",)
    enabled: bool = True
    calibrating: bool = False
    weight_is_cast: bool = False
    observer: Callable[[str, Tensor, Tensor, Tensor], None] | None = None
    amax_peers: tuple[tuple[nn.Module, str], ...] = ()
    _spec: Spec = Spec()
    _quantizes: bool = False
    _amax_sources: Mapping[str, tuple[Any, ...]] = {}
    _replays: Mapping[str, Tensor] = {}
    # What an instance may hold beyond the original's state.
    _settings = (
        "enabled",
        "calibrating",
        "weight_is_cast",
        "_spec",
        "_quantizes",
        "_amax_sources",
        "_replays",
    )

    def __init__(self, *args: Any, spec: SpecLike = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spec = spec

    @property
    def spec(self) -> Spec:
        """The layer's casts. Assign to it to change them."""
        return self._spec

    @spec.setter
    def spec(self, value: SpecLike) -> None:
        spec = self.usable_spec(self, as_spec(value))
        self._spec, self._quantizes = spec, not spec.is_float
        self.weight_is_cast = False
        self._allocate_records()
        drop_hook(self._forward_pre_hooks, _stay_visible)
        if self._quantizes and isinstance(self, nn.Linear | nn.MultiheadAttention):
            self.register_forward_pre_hook(_stay_visible)

    @property
    def quantizing(self) -> bool:
        check_repeat(self)
        return self.enabled and self._quantizes

    @property
    def amax_records(self) -> dict[str, Tensor]:
        """The buffers that hold a stored amax, by name."""
        return {name: getattr(self, name) for name in self._amax_sources}

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        """The part of `spec` that applies to `layer`, or ValueError if it cannot be followed.

        It runs before the class is swapped, so that an error leaves the model unchanged.
        """
        return spec

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        site: str = "",
        member: int | None = None,
        weight_amax: Tensor | None = None,
    ) -> Tensor:
        """`torch.nn.functional.linear` under this layer's spec.

        Args:
            site: Which of `sites` this product is.
            member: Which of several stacked layers it belongs to.
            weight_amax: The current amax, if the weight shares one with others.
        """
        check_dense(x)
        if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
            raise ValueError(f"expected {weight.shape[-1]} input features; got {tuple(x.shape)}")
        caster = self.casters(site, member, weight_amax)
        tokens = x.flatten(0, -2) if x.dim() > 1 else x[None]
        product = MATMUL if weight.stride(-1) == 1 else TRANSPOSED_MATMUL
        result = quantized_product(product, (tokens, weight), bias, self._spec, caster)
        return caster("output", 0).apply(result).view(*x.shape[:-1], weight.shape[0])

    def casters(
        self, site: str = "", member: int | None = None, weight_amax: Tensor | None = None
    ) -> Callable[[str, int], Caster]:
        """The function that gives the core each role's caster in one product."""
        mode = "calibrate" if self.calibrating else "train" if self.training else "eval"

        def caster(role: str, number: int) -> Caster:
            if role == "weight" and self.weight_is_cast:
                return Caster()
            if role == "output" and isinstance(self._spec.output, Codec):
                return Caster(codec=self._spec.output)
            cast, memory = self._spec.cast_for(role), None
            if cast is not None and cast.stores_amax:
                name = _record_name(site, role, number)
                record, replays = getattr(self, name), self._replays.get(name)
                if member is not None:
                    record, replays = record[member], None if replays is None else replays[member]
                memory = Memory(record, replays, mode)
            shares = role == "weight" or (
                role == "weight_for_grad_input" and self._measures_alike()
            )
            observer = None if self.observer is None else partial(self.observer, role)
            return Caster(cast, memory, weight_amax if shares else None, observer=observer)

        return caster

    @property
    def shares_weight_amax(self) -> bool:
        """Whether the weight's scale comes from a measured amax, which others could share."""
        return measures_amax(self._spec.weight)

    def joint_amax(self, *weights: Tensor) -> Tensor | None:
        """The amax that covers these [out, in] weights, if the weight's cast has a use for one."""
        if not self.shares_weight_amax:
            return None
        cast = self._spec.weight
        return torch.stack([tensor_amax(rotated(w.detach(), cast, -1)) for w in weights]).max()

    def weight_parts(self) -> list[WeightPart]:
        """How the weights are cast, for an export to pack. With none, it stores them in float."""
        return []

    def amax_group(self) -> list[tuple["QuantLayer", WeightPart]]:
        """The parts, of this layer or of others, whose joint amax its weights take."""
        return [(peer, part) for peer in self.peers() for part in peer.weight_parts()]

    def peers(self) -> list[Any]:
        found = [getattr(parent, name) for parent, name in self.amax_peers]
        return [peer if hasattr(peer, "matrix") else peer.base_layer for peer in found]

    def record_layout(self) -> tuple[int, tuple[int, ...]]:
        """The inputs of each product, and the shape in which members are stacked."""
        return 1, ()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), str(self._spec)]))

    def _measures_alike(self) -> bool:
        first, second = self._spec.weight, self._spec.cast_for("weight_for_grad_input")
        return measures_amax(second) and not any(c and c.hadamard for c in (first, second))

    def _wanted_records(self) -> Iterator[tuple[str, Cast]]:
        inputs, _ = self.record_layout()
        for site in self.sites:
            for role in ROLES:
                cast = self._spec.cast_for(role)
                if cast is not None and cast.stores_amax:
                    for number in range(inputs if role.startswith("input") else 1):
                        yield _record_name(site, role, number), cast

    def _allocate_records(self) -> None:
        """Keep each record that still means the same, and start the others at zero."""
        sources = {name: (cast.amax, cast.hadamard) for name, cast in self._wanted_records()}
        for name, source in self._amax_sources.items():
            if sources.get(name) != source:
                delattr(self, name)
        # Accelerate keeps offloaded weights on the meta device, and says where they will run.
        device = getattr(getattr(self, "_hf_hook", None), "execution_device", None)
        device = next((p.device for p in self.parameters()), None) if device is None else device
        _, stack = self.record_layout()
        for name, (kind, _) in sources.items():
            if name not in self._buffers:
                shape = (*stack, HISTORY) if kind == "delayed" else stack
                self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device=device))
        self._amax_sources = sources
        self._allocate_replays()

    def _allocate_replays(self) -> None:
        # Not buffers: they describe this process's passes, which DDP's broadcast would overwrite.
        self._replays = {
            name: record.new_zeros((*record.shape[:-1], REPLAYS, 2), dtype=torch.int64)
            for name, record in self.amax_records.items()
            if self._amax_sources[name][0] == "delayed"
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Follow the model to another device, but never to another dtype."""
        before = self.amax_records
        super()._apply(fn, *args, **kwargs)
        for name, record in before.items():
            device = getattr(self, name).device
            fresh = torch.zeros_like(record, device=device)
            self._buffers[name] = fresh if record.is_meta else record.to(device)
        self._allocate_replays()
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        """A float checkpoint has no amax. Its weights make the old one stale, so that goes."""
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *rest
        )
        weights = list(self.named_parameters())
        if self.weight_is_cast and any(
            prefix + part.name in state_dict for part in self.weight_parts()
        ):
            self.weight_is_cast = False
        for name, record in self.amax_records.items():
            if prefix + name in missing_keys:
                missing_keys.remove(prefix + name)
            if (
                weights
                and prefix + name not in state_dict
                and all(prefix + n in state_dict for n, _ in weights)
            ):
                record = torch.zeros_like(record, device=weights[0][1].device)
            self._buffers[name] = record.float()  # `assign=True` takes the file's dtype
        self._allocate_replays()


def _stay_visible(*_: object) -> None:
    """Torch's encoder layers have a fast path that skips their children, unless one has a hook."""


def drop_hook(hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
    for key in [key for key, held in hooks.items() if held is hook]:
        del hooks[key]


def _record_name(site: str, role: str, number: int) -> str:
    return "_".join(
        [part for part in (site, role, str(number + 1) if number else "", "amax") if part]
    )


def measures_amax(cast: Cast | None) -> bool:
    """Whether the cast's scale comes from an amax measured over the whole tensor."""
    return cast is not None and cast.has_tensor_scale and isinstance(cast.amax, str)


def refuse_rotation(spec: Spec, roles: tuple[str, ...], why: str) -> None:
    for role in roles:
        cast = spec.cast_for(role)
        if cast is not None and cast.hadamard is not None:
            raise ValueError(f"{role} must have hadamard=None here, as {why}; got {cast.hadamard}")
