"""Loading a quantized checkpoint as a plain model to train, or to score as it is served."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat._utils.imports import require
from qat.exporting import loading, packed
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.load_check import quietly
from qat.exporting.compressed_tensors.plan import expert_names
from qat.exporting.decoding import Decoder, check_method
from qat.exporting.folder import MANIFEST, read_manifest
from qat.exporting.released.casts import holds_experts, record_of
from qat.exporting.source import Source
from qat.model import saved
from qat.model.prepare import restore
from qat.spec import Spec


def dequantize(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    frozen: bool = False,
    weights: bool = True,
) -> Any:
    """Load a quantized Hugging Face checkpoint as a plain model, decoded exactly to fp32.

    `qat.prepare(model)` then quantizes it as the checkpoint says, with its static scales and any
    KV cache. Nothing is downloaded but the checkpoint, and none of its code is run.

    Args:
        name: A folder or a Hub repository, in compressed-tensors, gpt-oss's MXFP4 or
            `quant_method: fp8`; or a "packed" export of a Hugging Face model.
        model_class: One of transformers' model classes, or an `AutoModel` class. By default, the
            one that the config names.
        frozen: For scoring. The weights take no gradient, and `qat.prepare` does not cast them
            again, which could move those that another tool rounded.
        weights: With False, the model is on the meta device, and no weight is decoded.

    Returns:
        The model, in eval mode and with no `quantization_config`.

    Raises:
        ValueError: The checkpoint is not quantized, or cannot be decoded rightly.
        OSError: It cannot be read.
    """
    transformers = require("transformers", "recipes")
    name = os.path.expanduser(name)
    folder = _fetch(name, "*config.json", MANIFEST, packed.FILE)
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    record: saved.Record | None
    try:
        if manifest.get("format") == "packed":
            model, record = _from_packed(folder, *_class_for(config, model_class))
            model = model if weights else model.to("meta")
        else:
            model, record = _decoded(name, folder, config, model_class, manifest, weights)
    except ValueError as error:
        raise ValueError(f"cannot dequantize {name}: {error}") from None
    except KeyError as error:
        raise ValueError(f"cannot dequantize {name}: its config or files lack {error}") from None
    model.requires_grad_(not frozen)
    saved.forget(model)
    if record is not None:
        cast = record.precast if frozen else frozenset()
        setattr(model.config, saved.KEY, dataclasses.replace(record, precast=cast).to_dict())
    return model.eval()


def _from_packed(folder: Path, cls: Any, config: Any) -> tuple[Any, saved.Record]:
    with quietly():
        model = loading.load(cls(config).float(), folder)
    record = saved.Record.of(model)
    return restore(model), record


def _decoded(
    name: str, folder: Path, config: Any, model_class: Any, manifest: dict[str, Any], weights: bool
) -> tuple[Any, saved.Record | None]:
    from transformers import GenerationConfig

    source = Source(name, folder, config)
    if not source.quantization:
        raise ValueError("it is not quantized; load it with from_pretrained")
    check_method(source.quantization)
    _fetch(name, "model*.safetensors*")
    decoder = source.decoder
    cls, config = _class_for(config, model_class)
    state = {key: decoder.tensor(key, on_meta=not weights) for key in decoder.keys}
    with quietly():
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            device_map=None if weights else "meta",
            use_kernels=False,
            output_loading_info=True,
        )
    del state
    model.name_or_path = model.config.name_or_path = name
    checkpoint = Checkpoint(model, unties_head=False)
    stacked = _stack_experts(model, checkpoint, decoder, set(report["missing_keys"]), weights)
    if missing := sorted(set(report["missing_keys"]) - stacked):
        raise ValueError(
            f"it lacks {len(missing)} weights of a {cls.__name__}, such as {missing[0]}"
        )
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)

    trained = {layer: Spec.from_dict(spec) for layer, spec in manifest.get("specs", {}).items()}
    try:
        return model, record_of(model, checkpoint, decoder, trained)
    except ValueError as error:
        warnings.warn(f"no spec quantizes as {name} does, since {error}", stacklevel=3)
        return model, None


def _class_for(config: Any, model_class: Any) -> tuple[Any, Any]:
    """The class to build, and the part of `config` that it takes, in float."""
    import transformers

    config = type(config).from_dict(config.to_dict())
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if model_class is None:
        model_class = getattr(transformers, (config.architectures or [""])[0], None)
        if model_class is None:
            raise ValueError("its config names no class of transformers; pass model_class=")
    if not hasattr(model_class, "from_config"):
        is_whole = isinstance(config, model_class.config_class)
        return model_class, config if is_whole else config.get_text_config()
    with torch.device("meta"):
        built = model_class.from_config(config, trust_remote_code=False)
    return type(built), built.config


@torch.no_grad()
def _stack_experts(
    model: Any, checkpoint: Checkpoint, decoder: Decoder, missing: set[str], weights: bool
) -> set[str]:
    """Fill the stacks that this family's float checkpoints hold whole, and return their keys."""
    filled, stored = set(), set(decoder.keys)
    for name, module in model.named_modules():
        if not (holds_experts(module) and f"{name}.down_proj" in missing):
            continue
        for (parameter, expert), names in expert_names(name, module, checkpoint).items():
            if not stored.issuperset(keys := [f"{layer}.weight" for layer in names]):
                raise ValueError(f"it lacks {keys[0]}")
            if weights:
                matrix: Tensor = torch.cat([decoder.tensor(key) for key in keys])
                # Llama 4's class does not say that its weights are transposed.
                is_transposed = getattr(module, "is_transposed", True)
                getattr(module, parameter)[expert] = matrix.T if is_transposed else matrix
            filled.add(f"{name}.{parameter}")
    return filled


def _fetch(name: str, *patterns: str) -> Path:
    """The checkpoint's folder. Of a repository on the Hub, the cache gets these files."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
