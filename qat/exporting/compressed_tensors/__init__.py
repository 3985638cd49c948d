"""The Hugging Face folders that vLLM and transformers load: compressed-tensors, and gpt-oss's."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.contents import Contents, contents_of, plan_of
from qat.exporting.compressed_tensors.load_check import check_loads, read_back
from qat.exporting.compressed_tensors.values import Values
from qat.exporting.exporter import Draft, Exporter, Keep, Request
from qat.exporting.source import check_not_grown
from qat.exporting.state import ModelState

LARGEST_FILE = 5 * 10**9


class _Checked(NamedTuple):
    """An export's plan, and the contents that passed the checks, on the meta device."""

    plan: Any
    contents: Contents


def _check(request: Request) -> _Checked:
    plan = plan_of(request.model, request.runtime)
    contents = contents_of(request.model, plan, Values.on_meta(request.model))
    if request.given_tokenizer is None:
        check_not_grown(request.model)
    if request.runtime != "vllm":
        check_loads(contents)
    if request.runtime is None and contents.vllm_failure:
        message = f"only transformers can load this export: {contents.vllm_failure}"
        warnings.warn(message, stacklevel=4)
    return _Checked(plan, contents)


def _draft(request: Request, checked: _Checked, state: ModelState, keep: Keep) -> Draft:
    contents = contents_of(request.model, checked.plan, Values.of(state, keep))

    def write(folder: Path) -> None:
        if (source := contents.checkpoint.source) is not None and contents.checkpoint.inherits:
            source.copy_files(folder, request.tokenizer)
        request.save_tokenizer(folder)
        if request.model.can_generate():  # type: ignore[operator]
            request.model.generation_config.save_pretrained(folder)  # type: ignore[union-attr, operator]
        _config(contents).save_pretrained(folder)
        _save(contents.tensors, folder)
        # Values can change a layer's scheme from the one that was checked.
        written = contents._replace(tensors=read_back(folder))
        if request.runtime != "vllm" and _outline(written) != _outline(checked.contents):
            check_loads(written)

    return Draft(write, contents.serving)


def _save(tensors: dict[str, Tensor], folder: Path) -> None:
    """Write the files. Taking each one's tensors out of `tensors` frees the spool's disk."""
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    split = split_torch_state_dict_into_shards(tensors, max_shard_size=LARGEST_FILE)
    for file, keys in split.filename_to_tensors.items():
        save_file({key: tensors.pop(key) for key in keys}, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _outline(contents: Contents) -> tuple[Any, ...]:
    """All that loading depends on and that values can change."""
    return contents.quantization, {key: (x.shape, x.dtype) for key, x in contents.tensors.items()}


def _config(contents: Contents) -> Any:
    config = copy.deepcopy(contents.checkpoint.config)
    config.quantization_config = contents.quantization
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = contents.dtype
    return config


def _size(request: Request) -> int:
    plan = plan_of(request.model, request.runtime)
    contents = contents_of(request.model, plan, Values.on_meta(request.model))
    return sum(x.nbytes for x in contents.tensors.values())


EXPORTER = Exporter(tuple(runtimes.BEHAVIOURS), _check, _draft, _size)
