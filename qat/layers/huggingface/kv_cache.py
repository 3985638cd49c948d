"""Keys and values, cast on their way into the cache of a Hugging Face attention layer.

The layer is handed a stand-in for its cache, even in a pass that has none. So each token is cast
once, after any rotary embedding, and the model's own attention function runs unchanged.
"""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer
from qat.layers.quantizers import LayerQuantizers
from qat.layers.split_rules import shard_of_heads
from qat.ops.amax import Phase, StoredAmax
from qat.ops.quantizer import UNKNOWN, KnownAmax, Quantizer
from qat.spec import Spec
from qat_kernels import Cast
from qat_kernels.checks import one_of
from qat_kernels.functional import CastState
from qat_kernels.shards import Shard

# The name of the child that an attention layer gains.
KV_CACHE = "qat_kv_cache"
KV_CACHE_SPECS = {"fp8": Spec(input=Cast.preset("fp8", amax="running"))}
# What attention layers have called their cache.
_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")


class CacheArgument(NamedTuple):
    """Where a module's `forward` takes a cache."""

    name: str
    position: int


class _CacheQuantizer(Quantizer):
    def state(
        self,
        x: Tensor,
        layer: Any,
        phase: Phase,
        backend: str,
        known: KnownAmax = UNKNOWN,
        dim: int = -1,
    ) -> CastState:
        if phase == "eval":
            # Until an amax is stored, the scale is one, as in a server that is given none. The
            # current amax would make a token's keys depend on those that came with it.
            known = KnownAmax(shared=x.new_full((), self.cast.format.max, dtype=torch.float32))
        return super().state(x, layer, phase, backend, known, dim)


class _CacheQuantizers(LayerQuantizers):
    def _quantizer(
        self, product: str, role: str, cast: Cast, stored: StoredAmax | None
    ) -> Quantizer:
        return _CacheQuantizer(role, cast, stored)


class QuantKVCache(QuantLayer):
    """Casts the keys and the values that go into a cache. Each is an `input` with its own amax.

    Attributes:
        argument: Where its parent takes the cache.
        proven: Whether its parent has been seen to call it, without a cache and with one.
    """

    product_names = ("k", "v")

    def __init__(self, argument: CacheArgument) -> None:
        super().__init__()
        self.argument, self.proven = argument, [False, False]

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        if not (spec.is_float or spec in KV_CACHE_SPECS.values()):
            raise ValueError(f"a KV cache takes its spec from kv_cache=, or None; got {spec}")
        return spec

    def build_quantizers(self, spec: Spec) -> LayerQuantizers:
        return _CacheQuantizers(spec, self.product_names)

    def forward(
        self, keys: Tensor, values: Tensor, *, shard: Shard | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._cast("k", keys, shard), self._cast("v", values, shard)

    def _cast(self, product: str, x: Tensor, shard: Shard | None) -> Tensor:
        (quantizer,) = self.quantizers.products[product, 0].input
        if not self.quantizing or quantizer is None:
            return x
        return (quantizer if shard is None else quantizer.of_shard(shard))(x, self)


class _CastingCache:
    """Stands in for a layer's cache, or for the lack of one, during one call."""

    def __init__(self, layer: nn.Module, cache: Any) -> None:
        self._layer, self._caster, self._cache = layer, getattr(layer, KV_CACHE), cache

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._caster.proven[self._cache is not None] = True
        shard = shard_of_heads(self._layer, keys, "num_key_value_heads")
        cast = self._caster(keys, values, shard=shard)
        return cast if self._cache is None else self._cache.update(*cast, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return 0 if self._cache is None else self._cache.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._cache is None:
            raise AttributeError(
                f"an attention layer reads its cache's {name!r}, so with kv_cache= it can only "
                "run with use_cache=True"
            )
        return getattr(self._cache, name)


def kv_cache_format(value: object) -> str | None:
    """The name that `kv_cache=` spells. Anything else but None is an error."""
    return None if value is None else one_of("kv_cache", value, KV_CACHE_SPECS, also="None")


def cache_argument(module: nn.Module) -> CacheArgument | None:
    """Where `module` takes a cache, or None if it takes none."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return next((CacheArgument(x, names.index(x)) for x in _CACHE_NAMES if x in names), None)


def quantize_kv_cache(layer: nn.Module, spec: Spec) -> None:
    """Give an attention layer the child that casts its keys and values, and route them to it."""
    if not hasattr(layer, KV_CACHE):
        argument = cache_argument(layer)
        assert argument is not None
        layer.add_module(KV_CACHE, QuantKVCache(argument).train(layer.training))
        layer.register_forward_pre_hook(_hand_over_stand_in, with_kwargs=True)
    caster = getattr(layer, KV_CACHE)
    caster.spec = spec
    offloaded_to = next(filter(None, map(compat.execution_device, layer.modules())), None)
    caster.to(offloaded_to or next((weight.device for weight in layer.parameters()), None))


def release_kv_cache(layer: nn.Module) -> None:
    """Undo `quantize_kv_cache`."""
    compat.remove_hook(layer, _hand_over_stand_in)
    compat.set_final_hook(layer, __name__, None)
    delattr(layer, KV_CACHE)


def _hand_over_stand_in(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    caster = getattr(layer, KV_CACHE)
    if not caster.quantizing:
        return None
    name, position = caster.argument
    if position < len(args):
        cache = args[position]
        args = (*args[:position], _CastingCache(layer, cache), *args[position + 1 :])
    else:
        # transformers still takes a cache under its earlier names.
        name = next((x for x in _CACHE_NAMES if kwargs.get(x) is not None), name)
        cache = kwargs.get(name)
        kwargs = {**kwargs, name: _CastingCache(layer, cache)}
    if not torch.compiler.is_compiling():
        has_cache = cache is not None
        check = None if caster.proven[has_cache] else partial(_expect_cast, has_cache)
        compat.set_final_hook(layer, __name__, check)
    return args, kwargs


def _expect_cast(had_cache: bool, layer: nn.Module, _: object, output: object) -> None:
    if output is None:  # after an error, torch is still going through the hooks
        return
    compat.set_final_hook(layer, __name__, None)
    caster = getattr(layer, KV_CACHE)
    if caster.quantizing and not caster.proven[had_cache]:
        raise RuntimeError(
            f"{type(layer).__name__} did not give its keys and values to its cache's update(), "
            "so they stayed in float; run it with use_cache=True, or without kv_cache="
        )
