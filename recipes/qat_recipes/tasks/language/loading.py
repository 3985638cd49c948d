"""Loading a causal language model from a folder or from the Hugging Face Hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import qat
from qat.exporting import dequantize, open_quantized
from qat.model import empty_model, open_weights, safetensors_files
from qat.rules import Rules
from qat.utils import read_values

_needs_tokenizer = ContextVar("needs_tokenizer", default=True)


def load_architecture(name: str) -> Any:
    """The config of a causal language model, as it is in float."""
    if (format := _export_format(name)) in ("gguf", "onnx"):
        raise ValueError(
            f"{name} is a {format} export, which only its runtime loads; give the run's export in "
            "compressed-tensors or packed"
        )
    architecture = _load(transformers.AutoConfig, name)
    if auto_class(architecture) is None:
        raise ValueError(
            f"{name} is a {architecture.model_type} model, not a causal language model"
        )
    for part in (architecture, architecture.get_text_config()):
        vars(part).pop("quantization_config", None)
    return architecture


def is_quantized(name: str) -> bool:
    """Whether the checkpoint holds codes."""
    if _export_format(name) is not None:
        return True
    config = _load(transformers.AutoConfig, name)
    return any(getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))


def _export_format(name: str) -> str | None:
    path = Path(name).expanduser()
    if path.suffix in (".gguf", ".onnx") and path.is_file():
        return path.suffix[1:]
    manifest = read_values(path / "qat.json") if (path / "qat.json").is_file() else None
    return manifest.get("format") if isinstance(manifest, dict) else None


def auto_class(architecture: Any) -> Any:
    """What builds a model that predicts the next token of text, or None if nothing does."""
    if type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    reads_images = type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and not architecture.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return None


def check_context(architecture: Any, name: str, seq_len: int) -> None:
    """Raise ValueError if the model cannot take `seq_len` tokens at once."""
    limit = getattr(architecture.get_text_config(), "max_position_embeddings", None) or seq_len
    if 0 < limit < seq_len:
        raise ValueError(f"seq_len must be at most {limit} for {name}; got {seq_len}")


@contextmanager
def tokenizer_optional() -> Iterator[None]:
    """Within the block, a model may have only a config, and its tokenizer is then None."""
    token = _needs_tokenizer.set(False)
    try:
        yield
    finally:
        _needs_tokenizer.reset(token)


def load_tokenizer(name: str) -> Any:
    """The model's tokenizer."""
    try:
        return _tokenizer(name)
    except ValueError:
        if _needs_tokenizer.get():
            raise
    return None


def _tokenizer(name: str) -> Any:
    advice = "save the model's own there, with tokenizer.save_pretrained"
    try:
        tokenizer = _load(transformers.AutoTokenizer, name)
    except ValueError as error:
        raise ValueError(f"{name} has no tokenizer that loads; {advice} ({error})") from None
    # With no files, transformers makes one that has only special tokens, and perhaps a space.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
        raise ValueError(f"{name} has no tokenizer; {advice}")
    return tokenizer


def load_generation_config(name: str) -> Any:
    """The model's settings for generating text, or None if it has none."""
    try:
        return transformers.GenerationConfig.from_pretrained(Path(name).expanduser())
    except OSError:
        return None


def load_weights(name: str, frozen: bool = False) -> nn.Module:
    """The model in fp32. `frozen` is for a quantized checkpoint, as in `dequantize`."""
    auto = auto_class(load_architecture(name))
    if is_quantized(name):
        return dequantize(name, auto, frozen=frozen)
    model, loading = _load(auto, name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of a causal language model, such as {missing[0]}"
        )
    return model


def load_frozen(
    name: str, cast: qat.Cast | None = None, rules: Rules | None = None, as_served: bool = False
) -> nn.Module:
    """The model of `load_weights`, frozen, and stored as `qat.compact` does. Never whole in fp32.

    Only weights in an older format than safetensors have to be.
    """

    def store(model: Any, tensors: Any) -> Any:
        return qat.compact(model.requires_grad_(False), cast, rules, tensors=tensors)

    if is_quantized(name):
        return dequantize(name, auto_class(load_architecture(name)), frozen=as_served, store=store)
    if (opened := open_model(name)) is None:
        return store(load_weights(name), None)
    return store(opened[0], opened[1].items())


def open_model(name: str, frozen: bool = False) -> tuple[Any, Mapping[str, Tensor]] | None:
    """The model of `load_weights` on the meta device, and its tensors, which are read as needed.

    None if they are in an older format than safetensors.
    """
    auto = auto_class(load_architecture(name))
    if is_quantized(name):
        return open_quantized(name, auto, frozen=frozen)
    if not safetensors_files(name):
        return None
    with _blaming(name):
        model = empty_model(name, auto)
    return model, open_weights(model)


def _load(auto: Any, name: str, **options: Any) -> Any:
    with _blaming(name):
        return auto.from_pretrained(
            str(Path(name).expanduser()), trust_remote_code=False, **options
        )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub and each file format raise their own kinds
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ValueError(
            f"cannot load the model {name!r} from a folder or the Hugging Face Hub: {cause}"
        ) from None
