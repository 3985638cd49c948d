"""A causal language model's own loss, with the logits of only a few positions at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from qat.distillation.divergence import CHUNK, next_tokens
from qat.distillation.logits import Outputs, outputs_of, own_model
from qat.layers.base import quantized_layers


class NextTokenLosses(NamedTuple):
    """What `next_token_losses` makes of one batch.

    Attributes:
        losses: The cross-entropy at each position, or at each of `positions`; 0 with no label.
        labels: The token that each position predicts, or -100.
        features: What `to_logits` takes, for each position.
        to_logits: Gives the model's logits for any rows of the features.
    """

    losses: Tensor
    labels: Tensor
    features: Tensor
    to_logits: Callable[[Tensor], Tensor]


def next_token_losses(
    model: nn.Module,
    batch: Mapping[str, Any],
    forward: Callable[[Any, Any], Any] | None = None,
    *,
    positions: Tensor | None = None,
) -> NextTokenLosses:
    """Run a Hugging Face causal language model, and its head on 256 positions at a time.

    The backward pass makes each chunk's logits again. They are made all at once only if chunks
    would change them: if the model is compiled, if it does more to its head's output than scale
    and cap it, or if the head has a cast that is random, stores an amax or spans several tokens.

    Args:
        model: The model, with any wrapper of DDP's, FSDP2's or PEFT's.
        batch: Its `input_ids`, with any `attention_mask` and `labels`, on its device.
        forward: Runs the model with no labels, as `forward(model, batch)`.
        positions: The only ones whose loss is wanted, numbered through all the rows.

    Returns:
        The losses, and what gives the logits.

    Raises:
        ValueError: The model does not give one position for each label.
    """
    inputs = {k: x for k, x in batch.items() if k not in ("labels", "shift_labels")}
    inputs["use_cache"] = False
    run = partial(forward, model, batch) if forward else partial(model, **inputs)
    if _takes_tokens_apart(own_model(model).get_output_embeddings()):
        outputs = outputs_of(model, batch["input_ids"], run)
    else:
        outputs = Outputs(run().logits, lambda logits: logits, None)

    def losses(rows: Tensor, answers: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.to_logits(rows).float(), answers, reduction="none")

    labels = next_tokens(batch)
    if (shape := outputs.features.shape[:2]) != labels.shape:
        raise ValueError(
            f"the model gives {tuple(shape)} positions for {tuple(labels.shape)} labels, as under "
            "prompt tuning; take its own loss"
        )
    parts = [outputs.features.flatten(0, 1), labels.flatten()]
    if positions is not None:
        parts = [x.index_select(0, positions) for x in parts]
    if torch.is_grad_enabled():
        losses = partial(checkpoint, losses, use_reentrant=False)
    found = torch.cat(list(map(losses, *(x.split(CHUNK) for x in parts))))
    found = found.view_as(labels) if positions is None else found
    return NextTokenLosses(found, labels, outputs.features, outputs.to_logits)


def _takes_tokens_apart(head: nn.Module | None) -> bool:
    """Whether the head gives each token the same, whichever others come with it."""
    for layer in quantized_layers(head).values() if head is not None else ():
        casts, cast = layer.spec.casts, layer.spec.input
        spans = cast is not None and (cast.has_tensor_scale or isinstance(cast.block, tuple))
        is_random = any(x.is_random for x in casts.values())
        if spans or is_random or layer.amax_buffers or casts.keys() - {"input", "weight"}:
            return False
    return True
