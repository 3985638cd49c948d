"""Weighing the batches of an optimizer step, so that its gradient is that of one large batch."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor


class StepMean:
    """Lightning averages the batches' means. This makes that the mean over all their terms.

    A step's terms are known only at its last batch. So each batch is weighed against the average
    so far, and the earlier gradients are corrected when that average moves. Gradients then keep
    the size that a mean gives them, which their casts and a loss scaler rely on.
    """

    def __init__(self) -> None:
        self.total = 0.0

    def weighted(self, module: LightningModule, loss: Tensor, terms: float, index: int) -> Tensor:
        """What to differentiate for the batch `index`, whose `loss` is a mean of `terms`."""
        trainer = module.trainer
        earlier = index % trainer.accumulate_grad_batches
        before = self.total / earlier if earlier else 0.0
        on_all = trainer.strategy.reduce(torch.tensor(terms, device=module.device), reduce_op="sum")
        self.total = (self.total if earlier else 0.0) + float(on_all) / trainer.world_size
        average = self.total / (earlier + 1)
        if before and before != average:
            # Not the module's: after a forward pass, FSDP2 leaves unsharded stand-ins there.
            groups = trainer.optimizers[0].param_groups
            for parameter in (p for group in groups for p in group["params"]):
                if parameter.grad is not None:
                    parameter.grad.mul_(before / average)
        return loss * (terms / average) if average else loss
