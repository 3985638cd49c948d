"""Trying folds on a model, to keep only those that leave its output unchanged."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils.seeding import seeded
from qat.distributed.gathering import Edit, Gatherer
from qat.transforms.batches import tensors_in
from qat.transforms.folds import Fold, Move, moves


def proven(
    model: nn.Module, folds: list[Fold], run: Callable[[], object], weights: Gatherer
) -> list[Fold]:
    """The folds that leave the output of `run` unchanged. The weights end as they were."""
    # A norm's gain of 1 + w scales exactly by a power of two only if w is zero.
    gains = [(fold.producer, partial(_zeroed, fold.producer)) for fold in folds if fold.offset]
    with weights.edited(gains):
        check = _Check(run, weights, folds)
        if not check.expected:
            raise ValueError("smoothing compares outputs, so forward must return the model's")
        if not check.is_repeatable:
            raise ValueError("smoothing compares outputs, and two runs on one batch differ")
        if check.holds(folds):
            return folds
        # A bad fold tends to recur in every block, and each would cost a run of the whole model.
        failed = _failing_in_their_blocks(model, folds, run, weights)
        return check.holding([fold for fold in folds if id(fold) not in failed])


class _Check:
    """Compares what `run` gives under some of the folds with what it gives under none."""

    def __init__(self, run: Callable[[], object], weights: Gatherer, folds: list[Fold]) -> None:
        self._run, self._weights = run, weights
        self.expected = self._outputs()
        noise = self._distance()
        self.is_repeatable = not noise > 1e-2
        # Sums may be taken in any order on a GPU, and halving loses fp16's smallest values.
        dtypes = {x.dtype for x in (*self.expected, *(fold.producer.weight for fold in folds))}
        self._tolerance = max(4 * noise, 1e-2 if torch.float16 in dtypes else 1e-5)

    def holds(self, folds: list[Fold]) -> bool:
        with self._weights.edited(_trials(folds)):
            return not folds or self._distance() <= self._tolerance

    def holding(self, folds: list[Fold]) -> list[Fold]:
        """All are tried at once, and halved if they fail."""
        if self.holds(folds):
            return folds
        half = len(folds) // 2
        return self.holding(folds[:half]) + self.holding(folds[half:]) if half else []

    def _outputs(self) -> list[Tensor]:
        return [x.nan_to_num(0, 0, 0) for x in tensors_in(self._run()) if x.is_floating_point()]

    def _distance(self) -> float:
        return max(map(_distance, self._outputs(), self.expected), default=0.0)


def _failing_in_their_blocks(
    model: nn.Module, folds: list[Fold], run: Callable[[], object], weights: Gatherer
) -> set[int]:
    """The ids of folds that change the output of the block in which they lie, from one run."""
    blocks: dict[nn.Module, list[nn.Module]] = defaultdict(list)  # the outermost first
    for parent in model.modules():
        for block in parent if isinstance(parent, nn.ModuleList | nn.Sequential) else ():
            for module in () if block is None else block.modules():
                blocks[module].append(block)
    within: dict[nn.Module, list[Fold]] = defaultdict(list)
    for fold in folds:
        around = [x for x in blocks[fold.producer] if all(x in blocks[y] for y in fold.consumers)]
        if around:
            within[around[-1]].append(fold)
    failed: set[int] = set()

    def try_block(block: nn.Module, args: Any, kwargs: Any) -> None:
        def again() -> object:
            # The block may write to its inputs, or add to a cache among them.
            own_args, own_kwargs = _copied((args, kwargs))
            with seeded(own[0].channels.device, 0):
                return tensors_in(block.forward(*own_args, **own_kwargs))[:1]

        # Folds that cannot be tried here are left to runs of the whole model.
        if (own := within.pop(block, [])) and _can_copy((args, kwargs)):
            check = _Check(again, weights, own)
            kept = check.holding(own) if check.is_repeatable else own
            failed.update(set(map(id, own)) - set(map(id, kept)))

    with ExitStack() as hooks:
        for block in within:
            hooks.enter_context(block.register_forward_pre_hook(try_block, with_kwargs=True))
        run()
    return failed


def _copied(inputs: Any) -> Any:
    return copy.deepcopy(inputs, {id(x): x.clone() for x in tensors_in(inputs)})


def _can_copy(inputs: Any) -> bool:
    try:
        _copied(inputs)
    except (TypeError, RuntimeError, copy.Error):  # as for a lock or a process group
        return False
    return True


def _distance(x: Tensor, expected: Tensor) -> float:
    if x.shape != expected.shape:
        return 1.0
    return float((x - expected).float().norm() / expected.float().norm().clamp(min=1e-30))


def _trials(folds: list[Fold]) -> Iterator[tuple[nn.Module, Edit]]:
    """The folds with powers of two, which change no rounding, in bf16 or under TF32."""
    generator = torch.Generator().manual_seed(0)
    for fold in folds:
        signs = torch.randint(2, fold.channels.shape, generator=generator, device="cpu") * 2 - 1
        scales = signs.float().exp2().to(fold.channels.device)
        for layer, tensor, move in moves(fold):
            yield layer, partial(_moved, tensor, move, scales)


def _moved(tensor: Callable[[], Tensor], move: Move, scales: Tensor) -> ExitStack:
    x, undo = tensor(), ExitStack()
    before = x.clone()
    move(x, scales)
    move(back := x.clone(), 1 / scales)
    # A copy is kept only where moving back is not exact, to save memory.
    if torch.equal(back, before):
        undo.callback(move, x, 1 / scales)
    else:
        undo.callback(x.copy_, before)
    return undo


@contextmanager
def _zeroed(norm: Any) -> Iterator[None]:
    weight, before = norm.weight, norm.weight.clone()
    try:
        weight.zero_()
        yield
    finally:
        weight.copy_(before)
