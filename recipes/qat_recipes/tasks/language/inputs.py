"""What a language model is given, so that a training step need not wait for the device.

Transformers reads the mask to see if there is padding and, with no mask, reads the positions to see
if rows are packed. Both are known before the batch leaves the CPU.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LlamaModel
from transformers.masking_utils import create_causal_mask

# These use the mask only in attention and the cache only through `update`. Tests try each one.
PLAIN_ATTENTION = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2"),
    *("gemma3_text", "phi3", "olmo2", "granite", "smollm3", "gpt2", "gpt_neox"),
)
_OTHER_USES_OF_MASK = ("output_router_logits", "use_bidirectional_attention")


class _NoCache(DynamicCache):
    """Keeps nothing. A model that has a cache does not look for packed rows."""

    def update(
        self, key_states: Any, value_states: Any, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states


@functools.cache
def cache_argument() -> str:
    """The name by which models take their cache, which transformers has changed."""
    names = inspect.signature(LlamaModel.forward).parameters
    return "cache" if "cache" in names else "past_key_values"


def model_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that any causal language model takes."""
    given = {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}
    return given | {"use_cache": False}


def step_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that give the same result. Where the model allows it, none of them is read."""
    inputs, config = model_inputs(batch), model.config
    if (
        "is_padded" not in batch
        or config.model_type not in PLAIN_ATTENTION
        or any(getattr(config, name, False) for name in _OTHER_USES_OF_MASK)
    ):
        return inputs
    if not batch["is_padded"]:
        return inputs | {"attention_mask": None, cache_argument(): _NoCache()}
    mask = batch["attention_mask"]
    if (getattr(config, "sliding_window", None) or torch.inf) < mask.shape[1]:
        return inputs  # its layers may need different masks
    embeddings = mask.new_empty(*mask.shape, 0, dtype=model.dtype)  # only their shape is used
    whole = create_causal_mask(config, embeddings, mask, None, allow_is_causal_skip=False)
    return inputs | {"attention_mask": whole}


def run_step(model: Any, batch: dict[str, Tensor], **options: Any) -> Any:
    """The model's output on a training batch."""
    return model(**step_inputs(model, batch), **options)
