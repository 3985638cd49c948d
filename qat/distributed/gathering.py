"""Running a sharded model as one process would, with only the blocks in use whole.

The hooks of FSDP2 and of tensor parallelism are set aside. A block gets plain, whole parameters
while anything holds it, so passes in several threads share one copy, and every product sums in the
order that it has on one device.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat._utils.heap import trim_heap
from qat.distributed.peers import Peers
from qat.distributed.split_hooks import sync_before_forward
from qat.layers.base import QuantLayer, check_model
from qat.model.batches import mesh_device
from qat.ops.amax_sync import sync_after_forward
from qat.ops.local import LocalParameters
from qat_kernels.functional import is_dtensor

# Changes one module's own parameters in place, for the length of a `with` block.
Edit = Callable[[], AbstractContextManager[object]]


@contextmanager
def gathering(model: nn.Module, mixed_precision: bool = False) -> Iterator["Gatherer"]:
    """Gather each part of the model as it runs within the block. Every rank must enter.

    An error on one rank is raised on all, and leaves the model sharded. A model that is not
    sharded is left alone.

    Args:
        model: Any module.
        mixed_precision: Compute as FSDP2's policy says, and not in the stored dtypes.
    """
    check_model(model)
    if is_part_of_unit(model):
        raise ValueError("the model is part of a larger sharded one; pass what fully_shard got")
    for module in model.modules():
        if compat.fsdp_policy(module) is not None:
            module.reshard()  # type: ignore[operator]
    gatherer = Gatherer(model, mixed_precision)
    try:
        with ExitStack() as stack:
            if gatherer.peers.groups:
                gatherer.attach(stack)
            yield gatherer
    except Exception:
        gatherer.peers.report_failure()
        raise
    gatherer.peers.agree("done")


def is_part_of_unit(model: nn.Module) -> bool:
    """Whether FSDP2 shards its parameters through a module above it."""
    return compat.is_fsdp_managed(model) and compat.fsdp_policy(model) is None


class _Sharded:
    """One sharded parameter, and the places in which modules keep it."""

    def __init__(self, shard: Any, dtype: torch.dtype | None) -> None:
        self.shard, self.holders = shard, 0
        self.places: list[tuple[dict[str, Any], str]] = []
        self._dtype = dtype if shard.is_floating_point() else None

    @contextmanager
    def held(self, device: torch.device | None) -> Iterator[None]:
        if not self.holders:
            with torch.inference_mode(False), torch.no_grad():
                whole = self.shard.detach().to(device, self._dtype).full_tensor().contiguous()
                self._put(nn.Parameter(whole, self.shard.requires_grad))
        self.holders += 1
        try:
            yield
        finally:
            self.holders -= 1
            if not self.holders:
                self._put(self.shard)

    def write_back(self) -> None:
        (table, name), shard = self.places[0], self.shard
        with torch.inference_mode(False), torch.no_grad():
            shard.to_local().copy_(table[name][compat.own_slices(shard)])

    def _put(self, parameter: Tensor) -> None:
        for table, name in self.places:
            table[name] = parameter


class Gatherer:
    """Gives modules their whole parameters. All ranks must ask for the same, in the same order.

    Attributes:
        peers: The ranks that share the model.
    """

    def __init__(self, model: nn.Module, mixed_precision: bool) -> None:
        self._model, self._blocks = model, _blocks(model)
        self._numbers = {module: number for number, module in enumerate(model.modules())}
        self._policies = {x: compat.fsdp_policy(x) for x in self._blocks if mixed_precision}
        dtypes: dict[nn.Module, Any] = {}
        for block, policy in self._policies.items():
            if policy is not None:
                dtypes |= dict.fromkeys(block.modules(), policy.param_dtype)
        self._sharded: dict[nn.Module, list[_Sharded]] = {}
        found: dict[int, _Sharded] = {}
        for module in self._numbers:
            for name, x in (table := compat.parameter_table(module)).items():
                if is_dtensor(x):
                    each = found.setdefault(id(x), _Sharded(x, dtypes.get(module)))
                    each.places.append((table, name))
                    self._sharded.setdefault(module, []).append(each)
        self.peers = Peers((x.shard.device_mesh for x in found.values()), mesh_device(model))
        self._holders = Counter[nn.Module]()
        self._edits: dict[nn.Module, list[Edit]] = defaultdict(list)
        self._calls: dict[tuple[int, nn.Module], list[ExitStack]] = defaultdict(list)

    def attach(self, stack: ExitStack) -> None:
        """Take the place of the parallel hooks, until `stack` closes."""
        if any(x.is_meta for x in self._model.parameters()):
            raise ValueError("the model must hold its weights; load them first")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in self._numbers:
            stack.enter_context(compat.without_parallel_hooks(module, also=_is_parallel_hook))
        # The caller's `forward` may start anywhere, so what is in no block is always whole.
        stack.enter_context(self.holding(self._blocks[self._model]))
        stack.callback(self._leave_all)  # torch calls no hook after Ctrl-C
        for block in self._blocks:
            enter = block.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
            stack.enter_context(enter)
            stack.enter_context(block.register_forward_hook(self._leave, always_call=True))

    @contextmanager
    def holding(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """These modules' own parameters are whole within the block, to be read."""
        sharded = [x for x in dict.fromkeys(_with_scale_groups(modules)) if x in self._sharded]
        if new := [x for x in sharded if not self._holders[x]]:
            self.peers.agree([self._numbers[x] for x in new])
        with ExitStack() as stack:
            self._holders.update(sharded)
            stack.callback(self._holders.subtract, sharded)
            for each in (each for module in sharded for each in self._sharded[module]):
                stack.enter_context(each.held(self.peers.device))
            for edit in (edit for module in new for edit in self._edits[module]):
                stack.enter_context(edit())
            yield
        if not all(self._holders[x] for x in sharded):
            self._trim()

    @contextmanager
    def changing(self, modules: list[nn.Module]) -> Iterator[None]:
        """`holding`, after which each rank keeps its part of what the first rank made of them.

        Otherwise ranks whose kernels round differently would each keep a part of another result.
        """
        with self.holding(modules):
            yield
            self.peers.agree(("changed", [self._numbers[x] for x in modules]))
            for module in modules if self.peers.groups else ():
                for x in module.parameters(recurse=False):
                    self.peers.take_first(x.detach())
                for each in self._sharded.get(module, ()):
                    each.write_back()
        self._trim()

    @contextmanager
    def edited(self, edits: Iterable[tuple[nn.Module, Edit]]) -> Iterator[None]:
        """Within the block, each edit is in force whenever its module is whole."""
        with ExitStack() as stack:
            for module, edit in edits:
                if self._holders[module] or module not in self._sharded:
                    stack.enter_context(edit())
                else:
                    self._edits[module].append(edit)
                    stack.callback(self._edits[module].pop)
            yield

    def _trim(self) -> None:
        # Or else glibc keeps the memory of released blocks, which adds up to most of the model.
        if self.peers.device == torch.device("cpu"):
            trim_heap()

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        self._calls[threading.get_ident(), block].append(call := ExitStack())
        call.enter_context(self.holding(self._blocks[block]))
        policy = self._policies.get(block)
        is_cast = policy is not None and policy.cast_forward_inputs
        return _in_dtype((args, kwargs), policy.param_dtype if is_cast else None)  # type: ignore[union-attr]

    def _leave(self, block: nn.Module, _: object, output: Any) -> Any:
        if calls := self._calls[threading.get_ident(), block]:
            calls.pop().close()
        return _in_dtype(output, getattr(self._policies.get(block), "output_dtype", None))

    def _leave_all(self) -> None:
        for calls in self._calls.values():
            while calls:
                calls.pop().close()


def _blocks(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The modules that are gathered together, by the one whose call needs them.

    Those are FSDP2's units and, outside them, the outermost members of lists of layers.
    """
    blocks: dict[nn.Module, list[nn.Module]] = {model: []}

    def visit(module: nn.Module, block: nn.Module) -> None:
        blocks.setdefault(block, []).append(module)
        is_list = block is model and isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            is_listed = is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            is_unit = compat.fsdp_policy(child) is not None
            starts_block = is_unit or (is_listed and not compat.is_fsdp_managed(child))
            visit(child, child if starts_block else block)
        if compat.is_tensor_parallel(module):  # it may be called without its block
            blocks.setdefault(module, [module])

    visit(model, model)
    return blocks


def _is_parallel_hook(hook: Any) -> bool:
    is_collective = hook in (sync_after_forward, sync_before_forward)
    return is_collective or isinstance(getattr(hook, "__self__", 0), LocalParameters)


def _with_scale_groups(modules: Iterable[Any]) -> Iterator[nn.Module]:
    """Each module, and those whose weights its own scale comes from."""
    for module in modules:
        yield module
        if isinstance(module, QuantLayer):
            yield from (layer for layer, _ in module.scale_group())


def _in_dtype(values: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return values
    return compat.tree_map_only(
        Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )
