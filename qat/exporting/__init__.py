"""Writing the codes and scales that training used, and reading them back."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting import compressed_tensors, gguf, onnx, packed
from qat.exporting.compressed_tensors.schemes import scheme_of, supports_layer
from qat.exporting.exporter import Request
from qat.exporting.folder import others_files, write_folder
from qat.exporting.loading import load
from qat.exporting.released import dequantize, open_quantized
from qat.exporting.runtimes import SERVED_CASTS
from qat.exporting.spool import Spool
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight, quantized_weights
from qat.layers.base import check_model, quantized_layers
from qat.layers.huggingface.lora import MergedLora
from qat.model.swap import unwrapped
from qat.spec import Spec, SpecLike, as_spec
from qat_kernels.checks import one_of

__all__ = [
    "FORMATS",
    "RUNTIMES",
    "QuantizedWeight",
    "check_destination",
    "check_exportable",
    "dequantize",
    "export",
    "export_size",
    "format_for",
    "load",
    "open_quantized",
    "quantized_weights",
    "scheme_of",
    "spec_for_runtime",
    "supports_layer",
]

FORMATS = {
    "compressed-tensors": compressed_tensors.EXPORTER,
    "gguf": gguf.EXPORTER,
    "onnx": onnx.EXPORTER,
    "packed": packed.EXPORTER,
}
# Each runtime, with the format that it loads.
RUNTIMES = {runtime: name for name, format in FORMATS.items() for runtime in format.runtimes}


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    runtime: str | None = None,
    example_inputs: Any = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    read: Callable[[str], Tensor] | None = None,
) -> Path:
    """Write a prepared model to `folder`, whole or not at all, and return the folder.

    What the format cannot hold, or its runtime would compute differently, is refused. If the
    model is sharded, every rank must call this, and the first one writes. About one layer is in
    memory at a time, except for "onnx", which needs a whole model in one process.

    Args:
        model: A prepared model, with any LoRA adapters merged.
        folder: A new or empty folder, or an earlier export to replace.
        format: "compressed-tensors", which vLLM and transformers load, for a Hugging Face model;
            "gguf", for a language model in llama.cpp; "onnx", for any model in onnxruntime; or
            "packed", which `qat.load` restores. By default, the one that `runtime` loads, or else
            the first.
        runtime: "vllm", "transformers", "llama.cpp" or "onnxruntime" holds the export to that
            runtime alone. With None, no runtime may load it and silently give a broken model.
        example_inputs: For "onnx", the arguments of one call of the model: a tensor, a tuple, or
            a mapping of keywords.
        tokenizer: Saved with the model. By default, the one beside the weights that it came from.
        dtype: The dtype in which training cast the weights, if that is not their own. By default,
            the `param_dtype` of FSDP2's mixed precision.
        read: For a model whose parameters are on the meta device, gives the values of one by its
            name, each time that they are needed. They are converted to that parameter's dtype.

    Returns:
        The folder.

    Raises:
        ValueError: The format cannot hold the model, or the folder holds something else.
        ModuleNotFoundError: The format needs an extra that is not installed.
        OSError: The folder could not be written. Any earlier export is still whole.

    Example:
        >>> model = qat.prepare(torch.nn.Linear(64, 8), "mxfp4")
        >>> sorted(path.name for path in qat.export(model, "exported", "packed").iterdir())
        ['README.md', 'packed.safetensors', 'qat.json']
    """
    check_model(model)
    path, state = Path(folder).expanduser(), ModelState(unwrapped(model), dtype, read)
    if state.ranks and not state.ranks.is_first:
        state.ranks.follow()
        return path
    with state.ranks.leading() if state.ranks else nullcontext():
        name, request, checked = _checked(model, format, runtime, tokenizer, example_inputs)
        state.check_has_values()
        others_files(path)
        # On the export's own disk, since the temporary folder may be small, or in memory.
        with Spool(next(x for x in path.resolve().parents if x.exists())) as spool:
            draft = FORMATS[name].draft(request, checked, state, spool.keep)
        layers = quantized_layers(request.model)
        write_folder(path, name, draft, {n: x.spec for n, x in layers.items() if x.quantizing})
    return path


def check_exportable(
    model: nn.Module,
    format: str | None = None,
    *,
    runtime: str | None = None,
    tokenizer: Any = None,
) -> None:
    """Find out, before training, whether `export` would refuse a model for its layers or specs.

    Args:
        model: A prepared model. It needs no weights, so it may be on the meta device.
        format: As in `export`.
        runtime: As in `export`.
        tokenizer: As in `export`.

    Raises:
        ValueError: It would. The message says what to change.
    """
    _checked(model, format, runtime, tokenizer, None)


def export_size(model: nn.Module, format: str | None = None, *, runtime: str | None = None) -> int:
    """Work out, with no weights, the bytes of the tensors that `export` would write.

    Headers, graphs and the tokenizer are not counted.

    Args:
        model: A prepared model, with any adapters merged. It may be on the meta device. What stays
            in float counts in the dtype that it has there.
        format: As in `export`.
        runtime: As in `export`.

    Returns:
        The size.

    Raises:
        ValueError: The format cannot hold the model's layers. `check_exportable` finds more.

    Example:
        >>> layer = qat.prepare(torch.nn.Linear(64, 8, device="meta"), "mxfp4")
        >>> qat.exporting.export_size(layer, "packed")
        304
    """
    check_model(model)
    format, runtime = format_for(format, runtime), runtime and one_of("runtime", runtime, RUNTIMES)
    return FORMATS[format].size(Request(unwrapped(model), runtime))


def format_for(format: str | None, runtime: str | None) -> str:
    """Work out which format `export` writes.

    Args:
        format: As in `export`.
        runtime: As in `export`.

    Returns:
        The format's name.

    Raises:
        ValueError: Either is unknown, or the runtime does not load the format.
    """
    loaded = None if runtime is None else RUNTIMES[one_of("runtime", runtime, RUNTIMES)]
    format = one_of("format", loaded or "compressed-tensors" if format is None else format, FORMATS)
    if loaded not in (None, format):
        raise ValueError(f"runtime={runtime!r} loads format={loaded!r}, not {format!r}")
    return format


def spec_for_runtime(spec: SpecLike, runtime: str) -> Spec:
    """Give a spec the scale rules with which a runtime will serve it.

    vLLM casts MXFP4 inputs with `rceil`, and transformers with `even`. vLLM also rounds the scales
    of `fp8_block` to powers of two. Any other cast stays as it is.

    Args:
        spec: A `Spec` or a preset's name.
        runtime: As in `export`.

    Returns:
        The spec to train with.

    Raises:
        ValueError: The spec or the runtime is unknown.

    Example:
        >>> print(qat.exporting.spec_for_runtime("mxfp4", "vllm"))
        input=mxfp4(scale_rounding=rceil), weight=mxfp4
    """
    spec = as_spec(spec)
    for role, kind, fields in SERVED_CASTS.get(one_of("runtime", runtime, RUNTIMES), ()):
        cast = getattr(spec, role)
        if cast is not None and (cast.format.name, cast.block, cast.scale) == kind:
            spec = spec.replace(**{role: cast.replace(**fields)})
    return spec


def _checked(
    model: nn.Module, format: str | None, runtime: str | None, tokenizer: Any, example_inputs: Any
) -> tuple[str, Request, Any]:
    check_model(model)
    format, model = format_for(format, runtime), unwrapped(model)
    layers = quantized_layers(model)
    if not any(layer.quantizing for layer in layers.values()):
        raise ValueError(
            "the model has no layer that quantizes; call qat.prepare, outside qat.disabled"
        )
    if any(isinstance(module, MergedLora) for module in model.modules()):
        raise ValueError("the model has LoRA adapters; export what merge_and_unload() returns")
    runtime = runtime and one_of("runtime", runtime, RUNTIMES)
    request = Request(model, runtime, tokenizer, example_inputs)
    return format, request, FORMATS[format].check(request)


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
