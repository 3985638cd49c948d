"""The distillation loss, a few positions at a time so that no whole logit tensor exists."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 256


def chunked_divergence(
    features: Tensor,
    head: Callable[[Tensor], Tensor],
    teacher_features: Tensor,
    teacher_head: Callable[[Tensor], Tensor],
) -> Tensor:
    """KL(teacher || student), summed over the positions of [positions, width] features."""

    def divergence(own: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = teacher_head(target).float().log_softmax(-1)
        predicted = head(own).float().log_softmax(-1)
        if predicted.shape != wanted.shape:
            # One tokenizer, but tables padded to different sizes.
            shared = min(predicted.shape[-1], wanted.shape[-1])
            predicted, wanted = predicted[:, :shared], wanted[:, :shared]
        return torch.nn.functional.kl_div(predicted, wanted, reduction="sum", log_target=True)

    pairs = zip(features.split(CHUNK), teacher_features.split(CHUNK), strict=True)
    return torch.stack([checkpoint(divergence, *pair, use_reentrant=False) for pair in pairs]).sum()
