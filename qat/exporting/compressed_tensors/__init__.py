"""The Hugging Face folders that vLLM and transformers load: compressed-tensors, and gpt-oss's."""

import copy
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.contents import Contents, contents_of
from qat.exporting.compressed_tensors.load_check import check_loads, read_back
from qat.exporting.compressed_tensors.values import Values
from qat.exporting.exporter import Draft, Exporter, Request
from qat.exporting.source import check_not_grown
from qat.exporting.state import ModelState
from qat.exporting.weights import QuantizedWeight


def _check(request: Request) -> None:
    contents = contents_of(request, Values.on_meta(request.model))
    if request.given_tokenizer is None:
        check_not_grown(request.model)
    if request.runtime != "vllm":
        check_loads(contents, contents.tensors)
    if request.runtime is None and contents.vllm_failure:
        message = f"only transformers can load this export: {contents.vllm_failure}"
        warnings.warn(message, stacklevel=4)


def _draft(request: Request, state: ModelState, weights: Iterable[QuantizedWeight]) -> Draft:
    contents = contents_of(request, Values.of(state, weights))

    def write(folder: Path) -> None:
        from huggingface_hub import save_torch_state_dict

        if (source := contents.checkpoint.source) is not None and contents.checkpoint.inherits:
            source.copy_files(folder, request.tokenizer)
        request.save_tokenizer(folder)
        if request.model.can_generate():  # type: ignore[operator]
            request.model.generation_config.save_pretrained(folder)  # type: ignore[union-attr, operator]
        _config(contents).save_pretrained(folder)
        save_torch_state_dict(contents.tensors, folder)
        if request.runtime != "vllm":
            check_loads(contents, read_back(folder))

    return Draft(write, contents.serving)


def _config(contents: Contents) -> Any:
    config = copy.deepcopy(contents.checkpoint.config)
    config.quantization_config = contents.quantization
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = contents.dtype
    return config


EXPORTER = Exporter(tuple(runtimes.BEHAVIOURS), _check, _draft)
