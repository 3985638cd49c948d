"""Writing the codes and scales that training used, and reading them back."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.exporting import compressed_tensors, packed
from qat.exporting.folder import others_files, write_folder
from qat.exporting.packed import load
from qat.exporting.schemes import layer_schemes, scheme_of, supports_layer
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight, quantized_weights
from qat.layers.base import check_model, quantized_layers
from qat.layers.huggingface.lora import MergedLora
from qat.model.swap import unwrapped
from qat_kernels.checks import one_of

__all__ = [
    "FORMATS",
    "QuantizedWeight",
    "check_destination",
    "export",
    "layer_schemes",
    "load",
    "quantized_weights",
    "scheme_of",
    "supports_layer",
]

# Each takes the model, its state and its quantized weights, and returns what fills a folder.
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
        model: A prepared model, with any LoRA adapters merged.
        folder: A new or empty folder, or an earlier export to replace.
        format: "compressed-tensors", which vLLM and transformers load, for a Hugging Face model;
            or "packed", which `qat.load` restores, for any model.
        tokenizer: Saved with the model. By default, the one beside the weights that it came from.
        dtype: The dtype in which training cast the weights, if that is not their own. By default,
            the `param_dtype` of FSDP2's mixed precision.

    Returns:
        The folder.

    Raises:
        ValueError: The format cannot hold the model, or the folder holds something else.
        OSError: The folder could not be written. Any earlier export is still whole.

    Example:
        >>> model = qat.prepare(torch.nn.Linear(64, 8), "mxfp4")
        >>> sorted(path.name for path in qat.export(model, "exported", "packed").iterdir())
        ['packed.safetensors', 'qat.json']
    """
    check_model(model)
    format, model = one_of("format", format, FORMATS), unwrapped(model)
    layers = quantized_layers(model)
    if not any(layer.quantizing for layer in layers.values()):
        raise ValueError(
            "the model has no layer that quantizes; call qat.prepare, outside qat.disabled"
        )
    if any(isinstance(module, MergedLora) for module in model.modules()):
        raise ValueError("the model has LoRA adapters; export what merge_and_unload() returns")
    state = ModelState(model)
    write = FORMATS[format](model, state, quantized_weights(model, dtype))
    return write_folder(Path(folder), format, model, tokenizer, write, state.shard_device)


def check_destination(folder: str | os.PathLike[str], format: str) -> None:
    """Find out, before a model is built, whether `export` would refuse these arguments.

    Args:
        folder: As in `export`.
        format: As in `export`.

    Raises:
        ValueError: The format is unknown, or the folder holds something that is not an export.
    """
    one_of("format", format, FORMATS)
    others_files(Path(folder).expanduser())
