"""A checkpoint's tensors as transformers renames, stacks and splits them, made when asked for."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat._utils.imports import require
from qat.model.swap import float_class

# Transformers walks the whole model for each group, so small blocks are read together.
_GROUP_BYTES = 2**24

Readers = dict[str, Callable[[], Tensor]]


class LazyTensors(Mapping[str, Tensor]):
    """Tensors by key. Each look-up calls one of the `readers`, and keeps nothing."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers

    def __getitem__(self, key: str) -> Tensor:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def readers_for(model: Any, stored: dict[str, Tensor], read: Callable[[str], Tensor]) -> Readers:
    """What gives each tensor of the float model, by its key there.

    Args:
        model: One of transformers' models, which is not changed.
        stored: The checkpoint's tensors under its own names. Only shapes and dtypes are used.
        read: Gives the values of one of those.

    Raises:
        ValueError: A tensor does not fit the model.
    """
    stand_in = _stand_in(model)
    readers: Readers = {key: x.clone for key, x in _computed_buffers(stand_in).items()}

    @lru_cache(maxsize=1)
    def converted(names: tuple[str, ...]) -> dict[str, Tensor]:
        converted.cache_clear()  # or two blocks would be in memory
        return _loaded(stand_in, {name: read(name) for name in names}, "cpu")

    def part_of(names: tuple[str, ...], key: str) -> Tensor:
        return converted(names)[key]

    for group in _groups(stored):
        # A trial with no values shows which tensors are only renamed, and so can be read alone.
        with torch.inference_mode(False):
            empty = {name: torch.empty_like(x, device="meta") for name, x in group.items()}
            found = _loaded(stand_in, empty, "meta")
        names = {_place(x): name for name, x in empty.items() if not compat.write_count(x)}
        renamed = {key: names[_place(x)] for key, x in found.items() if _place(x) in names}
        others = tuple(sorted(group.keys() - renamed.values()))
        for key in found:
            name = renamed.get(key)
            readers[key] = partial(read, name) if name else partial(part_of, others, key)
    return readers


def computed_buffers(model: Any) -> dict[str, Tensor]:
    """The buffers of one of transformers' models that are in no state dict, made anew."""
    return _computed_buffers(_stand_in(model))


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()


def _loaded(model: nn.Module, tensors: dict[str, Tensor], device: str) -> dict[str, Tensor]:
    """What transformers converts these tensors of one dtype to. The model keeps none of them."""
    if (dtype := next(iter(tensors.values())).dtype).is_floating_point:
        model.to(dtype)  # or each tensor would be copied to fp32
    return {key: _take(model, key) for key in compat.load_converted(model, tensors, device)}


def _stand_in(model: Any) -> Any:
    """A float model like this one, whose buffers have values and whose parameters have none."""
    without_parameters = require("accelerate", "recipes").init_empty_weights(include_buffers=False)
    with torch.device("cpu"), without_parameters, torch.random.fork_rng(devices=[]):
        return float_class(model)(copy.deepcopy(model.config))


def _computed_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {key: x for key, x in model.named_buffers(remove_duplicate=False) if key not in stored}


def _groups(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Whole blocks, since the parts of one weight lie in one block and have one dtype."""
    blocks: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for key, x in tensors.items():
        block = re.match(r".*?(^|\.)\d+\.", key)
        blocks[x.dtype, block and block[0]][key] = x
    groups: dict[torch.dtype, list[dict[str, Tensor]]] = defaultdict(list)
    for (dtype, _), parts in blocks.items():
        if not groups[dtype] or sum(x.nbytes for x in groups[dtype][-1].values()) > _GROUP_BYTES:
            groups[dtype].append({})
        groups[dtype][-1] |= parts
    return [group for each in groups.values() for group in each]


def _take(model: nn.Module, key: str) -> Tensor:
    """A tensor of the model, which is left with a meta one in its place."""
    owner, _, leaf = key.rpartition(".")
    x = getattr(module := model.get_submodule(owner), leaf)
    empty = torch.empty_like(x, device="meta")
    setattr(module, leaf, nn.Parameter(empty, False) if isinstance(x, nn.Parameter) else empty)
    return x.detach()
