"""The memory of a step beside the weights, found by running it on tensors with no values."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, check_model
from qat.model.blocks import repeated_blocks

# Up to this size, what does not depend on a weight is computed, so that code can branch on it.
_REAL_BYTES = 2**22


class Footprint(NamedTuple):
    """The bytes of one step's tensors. Weights and their finished gradients are not among them.

    Attributes:
        between: Held when the last block ends, outside the blocks: their inputs, and the like.
        within: Saved inside all the blocks, which activation checkpointing drops.
        largest: The most that one block saves.
        divided: The part of `within` that the modules in `divided` save.
        working: The most that a block needs for a moment, in either pass.
        loss: The most that is needed after the last block: for the head and the loss.
    """

    between: int
    within: int
    largest: int
    divided: int
    working: int
    loss: int


def footprint(
    model: nn.Module,
    step: Callable[[], Any],
    blocks: Collection[nn.Module] | None = None,
    divided: Collection[nn.Module] = (),
) -> Footprint:
    """Count the memory of a step, without taking it and without any arithmetic on the weights.

    The step runs on the CPU's operators, so `torch.autocast("cpu")` applies. Of the repeated blocks
    that are alike, only the first is run. The model is left as it was.

    Args:
        model: Holds every module that the step runs, such as a teacher. It may be on the meta
            device, and must not be sharded.
        step: Runs the forward pass, on inputs that are on the CPU. If it returns a loss that
            requires a gradient, the backward pass is counted too.
        blocks: By default, the `repeated_blocks`.
        divided: Modules within the blocks whose saved tensors are also to be counted apart.

    Returns:
        The step's memory, in parts.

    Raises:
        RuntimeError: A shape depends on the values of the weights.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 2**20, device="meta"), torch.nn.ReLU())
        >>> with torch.no_grad():
        ...     found = qat.model.footprint(model, lambda: model(torch.zeros(1024, 8)))
        >>> found.loss // 2**30
        8
    """
    check_model(model)
    memory = _Memory()
    counter = _Blocks(memory, set(divided))
    with _without_values(model, memory.fake), ExitStack() as stack:
        for block in repeated_blocks(model) if blocks is None else blocks:
            stack.enter_context(_replaced(vars(block), "forward", counter.forward_of(block)))
        with memory:
            loss = step()
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.backward()
    return counter.totals()


class _Memory(compat.TorchDispatchMode):
    """Counts the bytes of the storages that operators make, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = compat.fake_mode()
        with self.fake:
            self.origin = torch.empty((), device="cpu", requires_grad=True)  # of other fakes
        self.level = self.peak = 0

    def restart(self) -> int:
        """The peak since the last call."""
        peak, self.peak = self.peak, self.level
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        given = _tensors((args, kwargs))
        is_real = not any(map(compat.is_fake, given))
        if is_real and (func.is_view or self._is_small(func, args, kwargs)):
            result = func(*args, **kwargs)
        elif func is compat.READ_SCALAR and args[0].dtype == torch.bool:
            return False  # as for a test of whether anything has overflowed
        elif func is compat.GROUPED_PRODUCT:  # its rule for shapes takes only 16 bits
            a, b, *rest = args
            with self.fake:
                result = func(a.bfloat16(), b.bfloat16(), *rest, **kwargs).to(a.dtype)
        else:
            with self.fake:
                result = func(*args, **kwargs)
        known = {id(x.untyped_storage()) for x in given if not x.is_sparse}
        for x in _tensors(result):
            if not x.is_sparse and id(storage := x.untyped_storage()) not in known:
                known.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _is_small(self, func: Any, args: Any, kwargs: Any) -> bool:
        try:
            with self.fake:
                return sum(x.nbytes for x in _tensors(func(*args, **kwargs))) <= _REAL_BYTES
        except (RuntimeError, AssertionError):  # it needs the values, which there are
            return True

    def _add(self, size: int) -> None:
        self.level += size
        self.peak = max(self.peak, self.level)


@dataclass
class _Kind:
    """What the first of some blocks that are alike did."""

    output: Any = None
    saved: int = 0
    divided: int = 0


@dataclass(frozen=True)
class _Shape:
    """A tensor's description, which does not keep it alive."""

    size: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, x: Tensor) -> "_Shape":
        return cls(x.shape, x.dtype, x.requires_grad)


class _StandIn(torch.autograd.Function):
    """Gives a new tensor, and holds the others until the backward pass."""

    @staticmethod
    def forward(ctx: Any, shape: _Shape, *held: Tensor) -> Tensor:
        ctx.save_for_backward(*held)
        return held[0].new_empty(shape.size, dtype=shape.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        held = ctx.saved_tensors
        return None, *(grad.new_empty(x.shape) if x.requires_grad else None for x in held)


class _Blocks:
    """Runs the first block of each kind, and gives the others its shapes and its memory."""

    def __init__(self, memory: _Memory, divided: set[nn.Module]) -> None:
        self.memory, self.divided = memory, divided
        self.kinds: dict[object, _Kind] = {}
        self.calls: list[_Kind] = []
        self.working = self.after_blocks = 0
        self.loss_peak: int | None = None
        self.backward_from: int | None = None

    def forward_of(self, block: nn.Module) -> Callable[..., Any]:
        return partial(self._call, block, block.forward, _description(block))

    def totals(self) -> Footprint:
        self._mark_backward(False)
        within = sum(kind.saved for kind in self.calls)
        return Footprint(
            between=max(self.after_blocks - within, 0),
            within=within,
            largest=max((kind.saved for kind in self.calls), default=0),
            divided=sum(kind.divided for kind in self.calls),
            working=self.working,
            loss=(self.loss_peak or 0) - self.after_blocks,
        )

    def _call(self, block: nn.Module, forward: Any, what: object, /, *args: Any, **kw: Any) -> Any:
        inputs = _tensors((args, kw))
        key = what, tuple(map(_Shape.of, inputs)), torch.is_grad_enabled()
        if is_new := key not in self.kinds:
            self.kinds[key] = _Kind()
            output = self._measured(block, partial(forward, *args, **kw), self.kinds[key])
            for x in (x for x in inputs[:1] if x.requires_grad):
                x.register_hook(lambda _: self._mark_backward(False))
        else:
            output = self._repeated(self.kinds[key], inputs)
        for x in (x for x in _tensors(output)[:1] if x.grad_fn is not None):
            # After the next block's hook on its input, which may be this very tensor.
            x.grad_fn.register_prehook(lambda _: self._mark_backward(is_new))  # type: ignore[union-attr]
        self.calls.append(self.kinds[key])
        self.after_blocks = self.memory.level
        self.memory.restart()
        return output

    def _measured(self, block: nn.Module, run: Callable[[], Any], kind: _Kind) -> Any:
        memory, before = self.memory, self.memory.level

        def enter(*_: Any) -> None:
            kind.divided -= memory.level

        def leave(_: nn.Module, __: Any, output: Any) -> None:
            kind.divided += memory.level - sum(x.nbytes for x in _tensors(output))

        memory.restart()
        with ExitStack() as hooks:
            for module in self.divided.intersection(block.modules()):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            output = run()
        self.working = max(self.working, memory.restart() - memory.level)
        if torch.is_grad_enabled():
            kind.saved = max(memory.level - before - sum(x.nbytes for x in _tensors(output)), 0)
        kind.divided = min(max(kind.divided, 0), kind.saved)
        kind.output = compat.tree_map_only(Tensor, _Shape.of, output)
        return output

    def _repeated(self, kind: _Kind, inputs: list[Tensor]) -> Any:
        weight = self.memory.origin
        held = weight, weight.new_empty(kind.saved, dtype=torch.uint8), *inputs

        def make(shape: _Shape) -> Tensor:
            with torch.set_grad_enabled(shape.requires_grad):
                return _StandIn.apply(shape, *held)

        return compat.tree_map_only(_Shape, make, kind.output)

    def _mark_backward(self, is_measured: bool) -> None:
        """The backward pass has come to the edge of a block."""
        peak = self.memory.restart()
        if self.loss_peak is None:
            self.loss_peak = peak
        elif self.backward_from is not None:
            self.working = max(self.working, peak - self.backward_from)
        self.backward_from = self.memory.level if is_measured else None


def _description(block: nn.Module) -> object:
    """What two blocks must share to take the same memory. Their numbers in the model may differ."""
    return tuple(
        (
            type(module),
            getattr(module, "spec", None) if isinstance(module, QuantLayer) else None,
            tuple(map(_Shape.of, module.parameters(recurse=False))),
            tuple((name, x) for name, x in vars(module).items() if isinstance(x, bool)),
        )
        for module in block.modules()
    )


@contextmanager
def _without_values(model: nn.Module, fake: Any) -> Iterator[None]:
    """Within the block, the model's tensors are fakes that claim to be on the CPU."""
    fakes: dict[int, Tensor] = {}

    def fake_of(x: Tensor) -> Tensor:
        if id(x) not in fakes:
            with fake:
                empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
                is_parameter = isinstance(x, nn.Parameter)
                fakes[id(x)] = nn.Parameter(empty, x.requires_grad) if is_parameter else empty
            if x.requires_grad:
                fakes[id(x)].register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        return fakes[id(x)]

    with ExitStack() as stack:
        for module in model.modules():
            for table in (compat.parameter_table(module), compat.buffer_table(module)):
                for name in [name for name, x in table.items() if x is not None]:
                    stack.enter_context(_replaced(table, name, fake_of(table[name])))
        yield


@contextmanager
def _replaced(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    earlier = {name: table[name]} if name in table else {}
    table[name] = value
    try:
        yield
    finally:
        table.update(earlier) if earlier else table.pop(name)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(tree) if isinstance(x, Tensor)]
