"""Loading a quantized checkpoint as a plain model to train, or to score as it is served."""

import dataclasses
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat._utils.imports import require
from qat.distributed.sharding import load_weights
from qat.exporting import loading, packed
from qat.exporting.compressed_tensors.checkpoint import Checkpoint
from qat.exporting.compressed_tensors.load_check import quietly
from qat.exporting.compressed_tensors.plan import expert_names
from qat.exporting.decoding import Decoder, check_method
from qat.exporting.folder import MANIFEST, read_manifest
from qat.exporting.released.casts import holds_experts, record_of
from qat.exporting.source import Source
from qat.model import saved
from qat.model.checkpoints import tie_equal_weights
from qat.model.compacting import slots_of
from qat.model.converting import LazyTensors, Readers, readers_for
from qat.model.prepare import restore
from qat.ops.compact import expanded
from qat.spec import Spec


def dequantize(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    frozen: bool = False,
    weights: bool = True,
    store: Callable[[Any, Iterable[tuple[str, Tensor]]], Any] | None = None,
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
        store: For a model that is too large to hold in fp32. `store(model, tensors)` is given it
            on the meta device, and each key with its tensor, decoded a block at a time. It returns
            the model with its weights, as `qat.compact` does. From a "packed" export, the model
            comes with its weights as codes, and there are no tensors.

    Returns:
        The model, in eval mode and with no `quantization_config`.

    Raises:
        ValueError: The checkpoint is not quantized, or cannot be decoded rightly.
        OSError: It cannot be read.
    """
    model, tensors = _opened(name, model_class, frozen, takes_codes=weights and store is not None)
    return (store or load_weights)(model, tensors.items()) if weights else model


def open_quantized(
    name: str | os.PathLike[str], model_class: Any = None, *, frozen: bool = False
) -> tuple[Any, Mapping[str, Tensor]]:
    """Open a quantized checkpoint that is too large to `dequantize` whole.

    Shard the model, and then give `qat.distributed.load_weights` the `items()` of the tensors.

    Args:
        name: As in `dequantize`.
        model_class: As in `dequantize`.
        frozen: As in `dequantize`.

    Returns:
        The model of `dequantize`, on the meta device; and its tensors by key. Each is decoded
        when it is looked up, and at most one block is kept. Tied ones may come under one key.

    Raises:
        ValueError: The checkpoint is not quantized, or cannot be decoded rightly.
        OSError: It cannot be read.
    """
    return _opened(name, model_class, frozen, takes_codes=False)


def _opened(
    name: str | os.PathLike[str], model_class: Any, frozen: bool, takes_codes: bool
) -> tuple[Any, LazyTensors]:
    transformers = require("transformers", "recipes")
    name = os.path.expanduser(name)
    folder = _fetch(name, "*config.json", MANIFEST, packed.FILE)
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    record: saved.Record | None
    with _blaming(name):
        if manifest.get("format") == "packed":
            cls, config = _class_for(config, model_class)
            model, readers, record = _from_packed(folder, cls, config, takes_codes)
        else:
            model, readers, record = _decoded(name, folder, config, model_class, manifest)
    model.requires_grad_(not frozen)
    saved.forget(model)
    if record is not None:
        cast = record.precast if frozen else frozenset()
        setattr(model.config, saved.KEY, dataclasses.replace(record, precast=cast).to_dict())
    return model.eval(), LazyTensors({key: _blaming(name)(x) for key, x in readers.items()})


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot dequantize {name}: {error}") from None
    except KeyError as error:
        raise ValueError(f"cannot dequantize {name}: its config or files lack {error}") from None


def _from_packed(
    folder: Path, cls: Any, config: Any, takes_codes: bool
) -> tuple[Any, Readers, saved.Record]:
    with quietly():
        with torch.device("meta"):
            model = cls(config).float()
        loading.load_into(model, folder, packed=True, mapped=not takes_codes)
    record = saved.Record.of(model)
    slots = slots_of(restore(model))
    if takes_codes:
        return model, {}, record
    readers: Readers = {key: partial(expanded, x.tensor.detach()) for key, x in slots.items()}
    for slot in dict.fromkeys(slots.values()):
        slot.put(torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta"))
    return model, readers, record


def _decoded(
    name: str, folder: Path, config: Any, model_class: Any, manifest: dict[str, Any]
) -> tuple[Any, Readers, saved.Record | None]:
    from transformers import GenerationConfig

    source = Source(name, folder, config)
    if not source.quantization:
        raise ValueError("it is not quantized; load it with from_pretrained")
    check_method(source.quantization)
    _fetch(name, "model*.safetensors*")
    decoder = source.decoder
    cls, config = _class_for(config, model_class)
    state = {key: decoder.tensor(key, on_meta=True) for key in decoder.keys}
    with quietly():
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            device_map="meta",
            use_kernels=False,
            output_loading_info=True,
        )
    model.name_or_path = model.config.name_or_path = name
    checkpoint = Checkpoint(model, unties_head=False)
    stacks = _expert_stacks(model, checkpoint, decoder, set(report["missing_keys"]))
    if missing := sorted(set(report["missing_keys"]) - stacks.keys()):
        raise ValueError(
            f"it lacks {len(missing)} weights of a {cls.__name__}, such as {missing[0]}"
        )
    readers = readers_for(model, state, decoder.tensor) | stacks
    tie_equal_weights(model, lambda: LazyTensors(readers))
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)

    trained = {layer: Spec.from_dict(spec) for layer, spec in manifest.get("specs", {}).items()}
    try:
        return model, readers, record_of(model, checkpoint, decoder, trained)
    except ValueError as error:
        warnings.warn(f"no spec quantizes as {name} does, since {error}", stacklevel=4)
        return model, readers, None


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


def _expert_stacks(
    model: Any, checkpoint: Checkpoint, decoder: Decoder, missing: set[str]
) -> Readers:
    """The stacks that this family's float checkpoints hold whole, and its quantized ones apart."""
    readers: Readers = {}
    stored = set(decoder.keys)
    for name, module in model.named_modules():
        if not (holds_experts(module) and f"{name}.down_proj" in missing):
            continue
        stacks = defaultdict(list)
        for (parameter, _), names in expert_names(name, module, checkpoint).items():
            if not stored.issuperset(keys := [f"{layer}.weight" for layer in names]):
                raise ValueError(f"it lacks {keys[0]}")
            stacks[f"{name}.{parameter}"].append(keys)
        # Llama 4's class does not say that its weights are transposed.
        is_transposed = getattr(module, "is_transposed", True)
        readers |= {key: partial(_stack, decoder, x, is_transposed) for key, x in stacks.items()}
    return readers


def _stack(decoder: Decoder, experts: list[list[str]], is_transposed: bool) -> Tensor:
    matrices = (torch.cat([decoder.tensor(key) for key in keys]) for keys in experts)
    return torch.stack([matrix.T if is_transposed else matrix for matrix in matrices])


def _fetch(name: str, *patterns: str) -> Path:
    """The checkpoint's folder. Of a repository on the Hub, the cache gets these files."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
