"""Finding where a channel's scale can move from the layer that makes it to those that read it.

Each output channel of a norm or a linear layer gets a number. The numbers follow the values through
one forward pass, for as long as scaling a channel would only scale them. Any other use, such as a
residual sum, spoils that channel.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from qat._utils import compat
from qat.distributed.gathering import Gatherer
from qat.transforms.batches import tensors_in

# Functions by what they do to the numbers of their first argument.
_MOVE = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("expand", "repeat", "repeat_interleave", "split", "chunk", "unbind", "__getitem__"),
)
_KEEP = ("to", "float", "type", "type_as", "contiguous", "clone", "dropout", "relu", "div")
_IGNORE = ("zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty")

# Changes a tensor in place, given a fold's scales.
Move = Callable[[Tensor, Tensor], object]


class Fold(NamedTuple):
    """One place where scales may be folded in.

    Attributes:
        producer: The norm or linear layer whose output channels are divided.
        offset: What it adds to its weight: 1 in Gemma's norms, and otherwise 0.
        channels: Those of its outputs that take part, as it may be several projections fused.
        consumers: The layers that read them, and whose weights are multiplied.
        reads: For each of their inputs, its place in `channels`. Grouped heads share places.
    """

    producer: Any
    offset: int
    channels: Tensor
    consumers: list[Any]
    reads: Tensor


def weight_by_inputs(module: Any) -> Tensor | None:
    """A view, with the inputs last, of the weight of a linear layer, a router or experts."""
    own = dict(module.named_parameters(recurse=False))
    if compat.has_experts_interface(module):
        stack = own.get("gate_up_proj" if module.has_gate else "up_proj")
        return stack.mT if stack is not None and module.is_transposed else stack
    if "weight" not in own or own["weight"].dim() != 2 or any(True for _ in module.children()):
        return None
    return own["weight"].T if _is_conv1d(module) else own["weight"]


def parameters_by_outputs(module: Any) -> list[Tensor]:
    """Views, with the outputs first, of the weight and any bias of a linear layer or a norm."""
    own = dict(module.named_parameters(recurse=False))
    if "weight" not in own or any(True for _ in module.children()):
        return []
    weight = own["weight"].T if _is_conv1d(module) else own["weight"]
    if not (weight.dim() == 1 or isinstance(module, nn.Linear) or _is_conv1d(module)):
        return []
    return [weight, *([own["bias"]] if "bias" in own else [])]


def moves(fold: Fold) -> Iterator[tuple[nn.Module, Callable[[], Any], Move]]:
    """For each tensor of a fold: its layer, a getter for use once that is gathered, its move."""

    def made(index: int) -> Tensor:
        return parameters_by_outputs(fold.producer)[index]

    def divide(offset: int, x: Tensor, scales: Tensor) -> None:
        rows = x[fold.channels].to(torch.promote_types(x.dtype, torch.float32)) + offset
        x[fold.channels] = (rows / scales.view(-1, *[1] * (x.dim() - 1)) - offset).to(x.dtype)

    def multiply(x: Tensor, scales: Tensor) -> None:
        x.mul_(scales[fold.reads].to(x.device))

    for index in range(len(parameters_by_outputs(fold.producer))):
        yield fold.producer, partial(made, index), partial(divide, 0 if index else fold.offset)
    for layer in fold.consumers:
        yield layer, partial(weight_by_inputs, layer), multiply


def find_folds(model: nn.Module, run: Callable[[], object], weights: Gatherer) -> list[Fold]:
    """The folds that one call of `run` suggests, in the order in which it reaches them."""
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    layers = [
        module
        for module in model.modules()
        if (parameters_by_outputs(module) or weight_by_inputs(module) is not None)
        and all(owners[id(x)] == 1 for x in module.parameters())
    ]
    tracer = _Tracer(layers, weights)
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(tracer.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(tracer.leave, with_kwargs=True))
        with tracer:
            output = run()
    tracer.spoil(output)
    return tracer.folds()


def _is_conv1d(module: nn.Module) -> bool:
    return hasattr(module, "nf") and hasattr(module, "nx")


class _Tracer(TorchFunctionMode):
    """Gives each tensor a tag of its shape, with the number of each element's channel, or 0."""

    def __init__(self, layers: list[Any], weights: Gatherer) -> None:
        super().__init__()
        self._weights = weights
        self._numbers: dict[Any, range] = {}
        count = 1
        for layer in layers:
            for weight in parameters_by_outputs(layer)[:1]:
                self._numbers[layer] = range(count, count := count + len(weight))
        self._spoiled = torch.zeros(count, dtype=torch.bool, device="cpu")
        self._tags = WeakTensorKeyDictionary()
        self._offsets: dict[Any, int] = {}
        self._devices: dict[Any, torch.device] = {}
        self._reads: dict[Any, set[tuple[int, ...]]] = defaultdict(set)
        self._is_in_layer = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._is_in_layer or not (tagged := self._tagged((args, kwargs))):
            return result
        name, results = func.__name__, tensors_in(result)
        if name in _IGNORE or not (results or name == "__setitem__"):
            return result
        source, tags = self._followed(name, args, kwargs, result)
        self.spoil([x for x in tagged if not any(x is each for each in tensors_in(source))])
        self._tags.update(zip(results, tensors_in(tags), strict=False))
        return result

    def _followed(self, name: str, args: Any, kwargs: Any, result: Any) -> tuple[Any, Any]:
        """The arguments with which the result scales, and its tags."""
        first, second, third = (*args, None, None, None)[:3]
        if name == "cat" and first:
            tags = [self._tags.get(x, torch.zeros_like(x, dtype=torch.int32)) for x in first]
            return first, torch.cat(tags, *args[1:], **kwargs)
        if name == "mul" and self._tagged(second) and first is not second:
            return second, self._tags[second].expand(result.shape)
        if self._tagged(first) and isinstance(first, Tensor) and first is not second:
            if name in (*_KEEP, "mul"):
                return first, self._tags[first].expand(result.shape)
            # An index that is a tensor may send tokens to layers that this pass does not reach.
            if name in _MOVE and not tensors_in(args[1:]) and not isinstance(second, torch.dtype):
                method = getattr(self._tags[first], "reshape" if name == "view" else name)
                return first, method(*args[1:], **kwargs)
        values = {"matmul": second, "bmm": second, "scaled_dot_product_attention": third}.get(name)
        if self._tagged(values) and values.dim() > 2:  # type: ignore[union-attr]
            tags = self._tags[values]
            if (tags == (row := tags[..., :1, :])).all():
                if name.endswith("attention"):
                    row = row.repeat_interleave(result.shape[-3] // row.shape[-3], -3)
                return values, row.expand(result.shape)
        return None, None

    def enter(self, layer: Any, args: Any, kwargs: Any) -> None:
        """Note which channels a layer reads."""
        self._is_in_layer = True
        x, *others = tensors_in((args, kwargs)) or [torch.empty(0)]
        weight, reads = weight_by_inputs(layer), ()
        if weight is not None and self._tagged(x) and x.shape[-1:] == weight.shape[-1:]:
            rows = self._tags[x].reshape(-1, weight.shape[-1])
            reads = tuple(rows[0].tolist()) if len(rows) and (rows == rows[0]).all() else ()
        self._reads[layer].add(reads)
        self.spoil(others if reads else [x, *others])

    def leave(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Number the channels that it makes."""
        numbers = self._numbers.get(layer)
        if numbers and isinstance(output, Tensor) and output.shape[-1:] == (len(numbers),):
            tags = torch.arange(numbers.start, numbers.stop, device=output.device)
            self._tags[output] = tags.int().expand(output.shape)
            if layer not in self._offsets:
                with self._weights.holding([layer]):
                    self._offsets[layer] = _offset(layer, args, kwargs)
                    self._devices[layer] = layer.weight.device
        elif numbers:
            self._spoiled[numbers.start : numbers.stop] = True
        self._is_in_layer = False

    def spoil(self, values: object) -> None:
        """Rule out the channels in these tensors."""
        for x in self._tagged(values):
            self._spoiled[self._tags[x].cpu()] = True

    def folds(self) -> list[Fold]:
        """Those in which some layers, and nothing else, read the same channels of one producer."""
        readers: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        for layer, ways in self._reads.items():
            for reads in filter(None, ways):
                readers[reads].append(layer)
        uses = Counter(number for reads in readers for number in set(reads))
        producers, starts = list(self._numbers), [x.start for x in self._numbers.values()]
        by_producer = defaultdict(list)
        for reads, consumers in readers.items():
            by_producer[producers[bisect_right(starts, reads[0]) - 1]].append((reads, consumers))
        found = []
        for producer, offset in self._offsets.items():
            numbers = self._numbers[producer]
            for reads, consumers in by_producer[producer]:
                if (
                    all(number in numbers and uses[number] == 1 for number in reads)
                    and all(len(self._reads[layer]) == 1 for layer in consumers)
                    and not self._spoiled[list(reads)].any()
                ):
                    own = torch.tensor(reads, device=self._devices[producer]) - numbers.start
                    channels, places = own.unique(return_inverse=True)
                    found.append(Fold(producer, offset, channels, consumers, places))
        return found

    def _tagged(self, values: object) -> list[Tensor]:
        return [x for x in tensors_in(values) if x in self._tags]


def _offset(layer: Any, args: Any, kwargs: Any) -> int:
    """1 for a norm that still has an output when its parameters are zero."""
    parameters = parameters_by_outputs(layer)
    if parameters[0].dim() > 1:
        return 0
    saved = [x.clone() for x in parameters]
    try:
        for x in parameters:
            x.zero_()
        return int(layer.forward(*args, **kwargs).any())
    finally:
        for x, values in zip(parameters, saved, strict=True):
            x.copy_(values)
