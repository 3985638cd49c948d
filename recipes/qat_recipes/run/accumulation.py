"""Weighing the batches of an optimizer step, so that its gradient is that of one large batch."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor


@dataclass(frozen=True)
class StepSplit:
    """How the examples of a step are dealt to the data-parallel ranks.

    If they do not divide evenly, a rank takes a filler: a repeated batch, whose loss has no weight.

    Attributes:
        batches: Those of one step on all the ranks, less fillers.
        size: The examples in each.
    """

    batches: int
    size: int
    ranks: int

    @classmethod
    def of(cls, batches: int, size: int, ranks: int) -> Self:
        """The same examples in the smallest batches that need no more accumulation."""
        examples, places = batches * size, cls(batches, size, ranks).accumulation * ranks
        size = next(n for n in range(-(-examples // places), size + 1) if examples % n == 0)
        return cls(examples // size, size, ranks)

    @property
    def accumulation(self) -> int:
        """The batches of each rank in a step, with fillers."""
        return -(-self.batches // self.ranks)

    def number(self, rank: int, index: int) -> int:
        """Which of the run's batches is the rank's batch `index`."""
        return index // self.accumulation * self.batches + self._place(rank, index) % self.batches

    def is_filler(self, rank: int, index: int) -> bool:
        """Whether the rank's batch `index` only pads the step."""
        return self._place(rank, index) >= self.batches

    def _place(self, rank: int, index: int) -> int:
        return index % self.accumulation * self.ranks + rank


class StepMean:
    """Lightning averages the batches' means. This makes that the mean over all their terms.

    A step's terms are known only at its last batch. So each batch is weighed against the average
    so far, and the earlier gradients are corrected when that average moves. Gradients then keep
    the size that a mean gives them, which their casts and a loss scaler rely on.

    A count that is on the device stays there, as reading it would make the host wait.
    """

    def __init__(self) -> None:
        self.total: Any = 0.0

    def weighted(self, module: LightningModule, loss: Tensor, terms: Any, index: int) -> Tensor:
        """What to differentiate for the batch `index`, whose `loss` is a mean of `terms`."""
        trainer: Any = module.trainer
        if trainer.accumulate_grad_batches * trainer.world_size == 1:
            return loss
        if trainer.datamodule.is_filler(index):
            terms = 0.0
        elif isinstance(terms, Tensor):
            terms = terms.detach().to(module.device, torch.float64).reshape(())
        else:
            terms = float(terms)
        earlier, before = index % trainer.accumulate_grad_batches, self.total
        self.total = (before if earlier else 0.0) + _mean_over_ranks(trainer, terms)
        average = self.total / (earlier + 1)
        if earlier:
            _scale_gradients(trainer, _ratio(before / earlier, average))
        return loss * _ratio(terms, average)


def _mean_over_ranks(trainer: Trainer, terms: Any) -> Any:
    if trainer.world_size == 1:
        return terms
    own = torch.zeros((), dtype=torch.float64, device=trainer.strategy.root_device) + terms
    return trainer.strategy.reduce(own, reduce_op="sum") / trainer.world_size


def _ratio(part: Any, average: Any) -> Any:
    """1 while the step has no terms."""
    if isinstance(average, Tensor):
        # A number over a tensor would be worked out from the reciprocal.
        return torch.where(average == 0, 1, torch.div(part, average)).float()
    return part / average if average else 1.0


def _scale_gradients(trainer: Trainer, factor: Any) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        # Not the module's: after a forward pass, FSDP2 leaves unsharded stand-ins there.
        groups = trainer.optimizers[0].param_groups
        for gradient in (p.grad for x in groups for p in x["params"] if p.grad is not None):
            if isinstance(factor, Tensor) and gradient.is_cpu and not factor.is_cpu:
                factor = factor.cpu()  # the gradient is offloaded
            gradient.mul_(factor)
