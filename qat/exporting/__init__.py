"""Writing the codes and scales that training used, and reading them back."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.exporting import compressed_tensors, packed
from qat.exporting.folder import write_folder
from qat.exporting.packed import load
from qat.exporting.weights import Weights, unwrapped
from qat.layers.huggingface.lora import MergedLora
from qat.model.prepare import quant_layers
from qat_kernels.checks import one_of

__all__ = ["FORMATS", "export", "load"]

FORMATS = {"compressed-tensors": compressed_tensors.writer, "packed": packed.writer}


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = "compressed-tensors",
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
) -> Path:
    """Write a prepared model to `folder`, whole or not at all, and return the folder.

    What the format cannot hold, or its runtime would compute differently, is refused. If the
    model is sharded, every rank must call this, and the first one writes.

    Args:
        format: "compressed-tensors", which vLLM and transformers load, for a Hugging Face model;
            or "packed", which `qat.load` restores, for any model.
        tokenizer: Saved with the model. By default, the one beside the weights that it came from.
        dtype: The dtype in which training cast the weights, if that is not their own. By default,
            the `param_dtype` of FSDP2's mixed precision.
    """
    format, model = one_of("format", format, FORMATS), unwrapped(model)
    layers = quant_layers(model)
    if not any(layer.quantizing for layer in layers.values()):
        raise ValueError(
            "the model has no layer that quantizes; call qat.prepare, outside qat.disabled"
        )
    if any(isinstance(module, MergedLora) for module in model.modules()):
        raise ValueError("the model has LoRA adapters; export what merge_and_unload() returns")
    weights = Weights(model, dtype)
    write = FORMATS[format](model, weights)
    return write_folder(Path(folder), format, model, tokenizer, write, weights.is_sharded)
