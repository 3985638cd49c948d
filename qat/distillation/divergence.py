"""How far a model's outputs are from its teacher's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CHUNK = 256
IGNORED = -100


def next_tokens(batch: Mapping[str, Any]) -> Tensor:
    """The label that each position of a causal model predicts. Padding has and is no label."""
    if (shifted := batch.get("shift_labels")) is not None:
        return shifted
    labels, mask = batch.get("labels", batch["input_ids"])[:, 1:], batch.get("attention_mask")
    if mask is not None and mask.dim() == 2:
        labels = labels.masked_fill((mask[:, :-1] == 0) | (mask[:, 1:] == 0), IGNORED)
    return functional.pad(labels, (0, 1), value=IGNORED)


def chunked_losses(
    features: Tensor,
    head: Callable[[Tensor], Tensor],
    teacher_features: Tensor,
    teacher_head: Callable[[Tensor], Tensor],
    labels: Tensor | None,
) -> list[Tensor]:
    """KL(teacher || student) and, with `labels`, the cross-entropy, summed over positions.

    The features are [positions, width]. The logits of only a few positions exist at a time.
    """

    def losses(own: Tensor, target: Tensor, *answers: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad():
            wanted = teacher_head(target).float().log_softmax(-1)
        predicted = head(own).float().log_softmax(-1)
        task = [functional.nll_loss(predicted, answer, reduction="sum") for answer in answers]
        if predicted.shape != wanted.shape:
            # One tokenizer, but tables padded to different sizes.
            shared = min(predicted.shape[-1], wanted.shape[-1])
            predicted, wanted = predicted[:, :shared], wanted[:, :shared]
        return functional.kl_div(predicted, wanted, reduction="sum", log_target=True), *task

    parts = (x.split(CHUNK) for x in (features, teacher_features, labels) if x is not None)
    sums = [checkpoint(losses, *chunk, use_reentrant=False) for chunk in zip(*parts, strict=True)]
    return [torch.stack(each).sum() for each in zip(*sums, strict=True)]


def _kl(own: Tensor, target: Tensor) -> Tensor:
    if own.dim() > 3:  # [batch, classes, height, width]
        own, target = own.movedim(1, -1), target.movedim(1, -1)
    if own.dim() == 0 or own.shape[-1] == 1:
        raise ValueError('the loss "kl" needs two classes or more; use "binary_kl" or "mse"')
    predicted, wanted = own.log_softmax(-1), target.log_softmax(-1)
    # A class that the teacher rules out, with a logit of -inf, adds nothing.
    return (wanted.exp() * (wanted - predicted).masked_fill(wanted.isneginf(), 0)).sum(-1)


def _binary_kl(own: Tensor, target: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits
    wanted = target.sigmoid()
    return entropy(own, wanted, reduction="none") - entropy(target, wanted, reduction="none")


# Each gives a loss for every example, token or value.
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": _kl,
    "binary_kl": _binary_kl,
    "mse": lambda own, target: (own - target).square(),
}


def mean_loss(name: str, own: Tensor, target: Tensor, real: Tensor | None) -> tuple[Tensor, Any]:
    """The mean of one of `LOSSES`, and over how many examples, or `real` tokens, it is taken."""
    if own.shape != target.shape:
        raise ValueError(
            f"the model's output has the shape {tuple(own.shape)}, and the teacher's "
            f"{tuple(target.shape)}"
        )
    losses = LOSSES[name](own.float(), target.float())
    if real is None or own.dim() != 3 or own.shape[:2] != real.shape:
        return losses.mean(), len(losses) if losses.dim() else 1
    by_token, terms = losses.reshape(*real.shape, -1).mean(-1), real.sum()
    return by_token.where(real, 0).sum() / terms.clamp(min=1), terms
