"""The loss that casts add to, on the user's batches: a task's, or the divergence from float."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from qat._utils.seeding import seeded
from qat.distillation import reading
from qat.distillation.divergence import IGNORED, LOSSES, mean_loss, next_tokens
from qat.distillation.logits import is_causal, is_pretrained
from qat.model.batches import on_device
from qat.model.caching import cached_weights
from qat.model.calibrate import calibrate
from qat.model.families import is_adapter
from qat.model.modes import switched
from qat.model.prepare import prepare
from qat.rules import RulesLike
from qat.spec import SpecLike
from qat.transforms.batches import Batches
from qat_kernels.checks import integer, one_of

TaskLoss: TypeAlias = Callable[[Any, Any], tuple[Tensor, Any]]


class Objective:
    """A model, its batches and a loss. The arguments are those of `sensitivity`."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        forward: Callable[[Any], object] | None,
        loss: str | None,
        task_loss: TaskLoss | None,
        seed: int,
    ) -> None:
        self.model, self._data, self._forward = model, Batches(model, batches, forward), forward
        self._loss = None if loss is None else one_of("loss", loss, LOSSES)
        self._task_loss, self._seed = task_loss, integer("seed", seed, 0)
        if not (task_loss is None or callable(task_loss)):
            raise TypeError(f"task_loss must be a function; got {task_loss!r}")
        if loss is not None and task_loss is not None:
            raise ValueError("give loss or task_loss, not both")
        if loss is None and task_loss is None and not is_pretrained(model):
            raise ValueError(
                f"loss must say what the outputs of {type(model).__name__} are: one of "
                f"{', '.join(LOSSES)}; or give task_loss"
            )
        if any(map(is_adapter, model.modules())):
            raise ValueError("the model has adapters; merge them first, with merge_and_unload")
        if any(isinstance(x, nn.parallel.DistributedDataParallel) for x in model.modules()):
            raise ValueError("this runs in one process; pass the module that DDP wraps")

    def cast(self, spec: SpecLike, rules: RulesLike) -> None:
        """Prepare the model, and calibrate it on the batches."""
        prepare(self.model, spec, rules)
        with seeded(self._data.device, self._seed):
            calibrate(self.model, self._data.each, self._forward)

    @contextmanager
    def running(self) -> Iterator[Iterator[Any]]:
        """The batches, to run within the block. Each such pass draws the same random numbers."""
        device = self._data.device
        with self._data.running(), seeded(device, self._seed):
            yield (on_device(batch, device) for batch in self._data.each)

    def measure(self) -> tuple[Tensor, Tensor]:
        """The mean loss of each batch that has one, and its share of all the terms."""
        with cached_weights(self.model), self.running() as batches:
            found = [(float(mean), terms) for mean, terms in map(self._mean, batches) if terms]
        total = total_terms(terms for _, terms in found)
        means, counts = torch.tensor(found, dtype=torch.float64, device="cpu").T
        return means, counts / total

    def probe(self, batch: Any) -> tuple[Tensor, float]:
        """A value whose gradient g has E[gg'] near the summed loss's Hessian, and the terms.

        For a task, that is its loss. A divergence has no gradient at the float model, so the value
        is a random projection of the outputs, for which the expectation is exact.
        """
        if self._task_loss is not None:
            mean, terms = self._mean(batch)
            return mean * terms, terms
        name, rows = self._rows(batch)
        with torch.no_grad():
            mean_loss(name, rows[:1], rows[:1], None)  # it refuses outputs that do not suit it
        values = _projected(name, rows.float())
        return values.sum() * math.sqrt(len(rows) / max(values.numel(), 1)), len(rows)

    def _mean(self, batch: Any) -> tuple[Tensor, float]:
        if self._task_loss is None:
            with switched(self.model, enabled=False):
                name, target = self._rows(batch)
            return mean_loss(name, self._rows(batch)[1], target, None)
        found = self._task_loss(self._data.run(batch), batch)
        is_pair = isinstance(found, tuple) and len(found) == 2
        if not (is_pair and isinstance(found[0], Tensor) and found[0].dim() == 0):
            raise TypeError(
                "task_loss must return the mean loss, as a scalar tensor, and how many examples "
                f"or tokens it is the mean of; got {found!r:.60}"
            )
        return found[0], float(found[1])

    def _rows(self, batch: Any) -> tuple[str, Tensor]:
        """The divergence's name, and the output for each example or token that counts in it."""
        output = self._data.run(batch)
        name = self._loss or reading.loss_of(self.model, output)
        values, real = torch.atleast_1d(reading.tensor_in(output)), self._real_tokens(batch)
        is_by_token = real is not None and values.dim() == 3 and values.shape[:2] == real.shape
        return name, values[real] if is_by_token else values

    def _real_tokens(self, batch: Any) -> Tensor | None:
        if not isinstance(batch, Mapping):
            return None
        if "input_ids" in batch and is_causal(self.model):
            return next_tokens(batch) != IGNORED
        return reading.real_tokens(batch)


def total_terms(terms: Iterable[float]) -> float:
    """Their sum. ValueError if it is zero."""
    if not (total := sum(terms)):
        raise ValueError("no example or token of the batches has a loss")
    return total


def _projected(name: str, x: Tensor) -> Tensor:
    """For each term of a divergence, random signs through a square root of its Hessian at `x`.

    Sampled labels would do too, but from a confident classifier they are nearly all its own.
    """
    signs = torch.randint_like(x, 2) * 2 - 1
    if name == "mse":
        return math.sqrt(2) * signs * x
    if name == "binary_kl":
        return signs * (x.sigmoid() * (-x).sigmoid()).detach().sqrt() * x
    classes = 1 if x.dim() > 3 else -1
    logs = x.log_softmax(classes)
    return (signs * (logs.detach() / 2).exp() * logs).sum(classes)
