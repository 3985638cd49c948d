"""`cached_weights`: casting each weight once, for evaluation and generation."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, open_blocks, quantized_layers
from qat.layers.huggingface.lora import MergedLora
from qat.model.modes import Model
from qat.ops import writes
from qat.ops.compact import CompactTensor

_WATCHED = (nn.Parameter, CompactTensor)


@contextmanager
def cached_weights(model: Model) -> Iterator[Model]:
    """Cast each weight once within the block, and not at every call. Results keep their bits.

    Calls under `torch.no_grad` or `torch.inference_mode` keep each cast weight, which takes as
    much memory again as those weights until the last open block closes. A kept cast is made again
    when anything that it comes from changes, so the model may be trained, loaded or moved within
    the block.

    Nothing is kept for a call with gradients, for compiled code, for a stochastic cast, or for a
    weight that is sharded, offloaded or parametrized. Those cast at each call, as usual. The cast
    of a linear layer's weight that `qat.compact` holds in 16 bits is kept as packed codes, and
    that of any other compact weight is not kept.

    Args:
        model: Any module.

    Yields:
        The model.

    Raises:
        TypeError: `model` is not a module.
        RuntimeError: As the block closes, if a weight was changed without torch's knowledge, as
            by replaying a CUDA graph.

    Example:
        >>> layer, x = qat.prepare(torch.nn.Linear(32, 8), "mxfp4"), torch.randn(4, 32)
        >>> with qat.cached_weights(layer), torch.no_grad():
        ...     first, second = layer(x), layer(x)  # the weight is cast for the first alone
        >>> torch.equal(second, layer(x))
        True
    """
    layers = {n: layer for n, layer in quantized_layers(model).items() if _holds_weights(layer)}
    caches = {name: open_blocks(layer).cache for name, layer in layers.items()}
    mappings = functools.cache(writes.private_file_mappings)
    plain = (x for x in _sources(model, layers.values()) if not isinstance(x, CompactTensor))
    vacated = [writes.make_watchable(x, mappings) for x in plain]
    for cache in caches.values():
        cache.open()
    try:
        yield model
    finally:
        vacated.clear()
        flags = {name: cache.close() for name, cache in caches.items()}
    changed = [name for name in flags if any(flags[name])]
    if changed:
        raise RuntimeError(
            f"a weight of {changed[0] or 'the model'} was changed within qat.cached_weights "
            "without torch's knowledge, as by a CUDA graph or through a raw address, so later "
            "results in the block may come from its old values; make such changes outside it"
        )


def _sources(model: nn.Module, layers: Iterable[QuantLayer]) -> Iterator[Tensor]:
    """The tensors that the casts of these layers may come from."""
    for layer in layers:
        if not layer.spec.is_float:
            yield from (*layer.parameters(), *layer.amax_buffers.values())
    for module in model.modules():
        if isinstance(module, MergedLora) and _holds_weights(module):
            yield from module.parameters()


def _holds_weights(module: nn.Module) -> bool:
    """False if they are sharded or offloaded, to save the memory that their casts would take."""
    weights = list(module.parameters())
    return (
        bool(weights)
        and not compat.is_fsdp_managed(module)
        and all(type(x) in _WATCHED and x.numel() > 0 and not x.is_meta for x in weights)
    )
