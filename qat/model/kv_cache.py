"""Which attention layers fill a server's KV cache, and which models cache something else."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from qat._utils import compat
from qat.layers.huggingface.kv_cache import cache_argument
from qat.model import families

_CROSS_ATTENTION = re.compile("cross|encoder_attn", re.IGNORECASE)


def cached_layers(model: nn.Module, in_float: Collection[nn.Module]) -> list[nn.Module]:
    """The self-attention layers of each decoder in `model` that is not wholly `in_float`.

    A server has one format for its whole cache, so no single layer can be left out.

    Raises:
        ValueError: There is none, or a server would cache something else for one of them.
    """
    names = {module: name for name, module in model.named_modules()}
    layers = []
    for pretrained in families.outermost_pretrained(model):
        decoder = pretrained.get_decoder()
        if isinstance(decoder, nn.Linear):  # some models call their output head that
            decoder = pretrained.base_model
        for layer in () if decoder in in_float else decoder.modules():
            if not _fills_cache(layer, pretrained):
                continue
            if (reason := _why_not(layer, names[layer], pretrained)) is not None:
                raise ValueError(
                    f"kv_cache= does not support {type(pretrained).__name__}: "
                    f"{names[layer]} {reason}"
                )
            layers.append(layer)
    if not layers:
        raise ValueError(
            "kv_cache= needs a Hugging Face decoder that caches keys and values, and that no rule "
            f"leaves wholly in float; {type(model).__name__} has none"
        )
    return layers


def _fills_cache(layer: nn.Module, pretrained: Any) -> bool:
    # Models such as BERT have one class of attention for encoding and for decoding.
    decodes = pretrained.can_generate() or getattr(layer, "is_causal", True)
    return decodes and compat.updates_cache(layer) and cache_argument(layer) is not None


def _why_not(layer: nn.Module, name: str, pretrained: Any) -> str | None:
    if pretrained.config.is_encoder_decoder or _CROSS_ATTENTION.search(name.rpartition(".")[2]):
        return "is in a decoder with cross-attention, whose cache also holds an encoder's output"
    if getattr(layer, "kv_lora_rank", None):
        return "has latent attention (MLA), whose cache holds a latent in place of keys and values"
    if getattr(layer, "is_kv_shared_layer", False):
        return "reads the keys and values of another layer"
    if any(cache_argument(part) for part in layer.modules() if part is not layer):
        return "caches more than its keys and values"
    return None
