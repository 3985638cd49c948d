"""What the batches and outputs of Hugging Face's models, and others like them, say."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.distillation.divergence import IGNORED, LOSSES
from qat.distillation.logits import own_model

_BY_PROBLEM = {"regression": "mse", "multi_label_classification": "binary_kl"}


def unmasked(batch: Mapping[str, Any]) -> Tensor | None:
    """Which tokens are not padding, or None if the batch has no tokens."""
    mask, ids = batch.get("attention_mask"), batch.get("input_ids")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.bool()
    return torch.ones_like(ids).bool() if isinstance(ids, Tensor) and ids.dim() == 2 else None


def blocks_outputs(output: Any) -> list[Tensor]:
    """A Hugging Face model's hidden states, less the embeddings."""
    names = ("hidden_states", "encoder_hidden_states", "decoder_hidden_states")
    found = [state for name in names for state in (getattr(output, name, None) or ())[1:]]
    if not found:
        raise ValueError("the model returns no hidden_states; name the modules to match in hidden")
    return found


def real_tokens(batch: Mapping[str, Any]) -> Tensor | None:
    """Which tokens have a loss, if the model's outputs turn out to be by token."""
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point():
        return labels != IGNORED
    mask = batch.get("decoder_attention_mask" if "decoder_input_ids" in batch else "attention_mask")
    return mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None


def loss_of(model: nn.Module, output: Any) -> str:
    """What suits a Hugging Face model's logits."""
    if not isinstance(getattr(output, "logits", None), Tensor):
        raise ValueError(
            f"{type(own_model(model)).__name__} returns no logits, so loss must be given: one of "
            f"{', '.join(LOSSES)}, or a function"
        )
    problem = getattr(own_model(model).config, "problem_type", None)
    return _BY_PROBLEM.get(problem or "", "mse" if output.logits.shape[-1] == 1 else "kl")


def tensor_in(output: Any) -> Tensor:
    """The tensor that a loss compares."""
    found = getattr(output, "logits", getattr(output, "last_hidden_state", output))
    if not isinstance(found, Tensor):
        raise TypeError(
            f"the model returns a {type(output).__name__} with no logits; give a function as "
            "loss, or a forward that picks one tensor"
        )
    return found
