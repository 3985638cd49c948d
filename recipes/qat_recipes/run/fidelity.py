"""How far a model's predictions are from a float model's, measured one batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat.model import switched
from qat_recipes.tasks.base import ClassPrediction, Task

_IGNORED = -100


@dataclass(frozen=True)
class Reference:
    """The float model that another is compared with. Its logits are made anew for each batch.

    Attributes:
        stage: "float" or "control".
        model: It runs with any casts off, so it may be the very model that is scored.
        untrained: Takes off what training has added to it, within a block.
    """

    stage: str
    model: nn.Module
    untrained: Callable[[], AbstractContextManager[Any]] = nullcontext

    @contextmanager
    def in_float(self) -> Iterator[nn.Module]:
        """The model, which is the float one within the block."""
        with switched(self.model, enabled=False), self.untrained():
            yield self.model

    def predict(self, task: Task, batch: Any) -> ClassPrediction:
        """The float model's prediction. A head that is left for later is run in float too."""
        with self.in_float() as model:
            prediction: Any = task.predict_in_chunks(model, batch)
        if (head := prediction.head) is not None:
            prediction.head = self.in_float()(head)
        return prediction


def divergence_and_agreement(
    own: ClassPrediction, wanted: ClassPrediction
) -> tuple[Tensor, Tensor]:
    """The means, where there is a loss, of KL(wanted || own) and of having the same top class."""
    divergences, agreements = [], []
    for logits, target in zip(own.chunks(), wanted.chunks(), strict=True):
        predicted, exact = logits.float().log_softmax(-1), target.float().log_softmax(-1)
        terms = torch.where(exact.isneginf(), 0, exact.exp() * (exact - predicted))
        divergences.append(terms.sum(-1))
        agreements.append(logits.argmax(-1) == target.argmax(-1))
    counted = own.labels.flatten() != _IGNORED
    divergence, agreement = (
        torch.where(counted, torch.cat(parts).double(), 0).sum() / counted.sum().clamp(min=1)
        for parts in (divergences, agreements)
    )
    return divergence, agreement


def window_losses(prediction: ClassPrediction) -> tuple[Tensor, Tensor]:
    """Each example's summed cross-entropy, and its number of terms."""
    labels, losses = prediction.labels.flatten(1).long(), prediction.losses
    if losses is None:
        logits = list(prediction.chunks())
        pairs = zip(logits, labels.flatten().split(len(logits[0])), strict=True)
        losses = torch.cat(
            [functional.cross_entropy(x.float(), y, reduction="none") for x, y in pairs]
        )
    return losses.view_as(labels).double().sum(1), (labels != _IGNORED).sum(1)
