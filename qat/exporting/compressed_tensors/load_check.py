"""Whether transformers can load a checkpoint, found out on the meta device."""

import copy
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat._utils.imports import require
from qat.exporting.compressed_tensors.contents import Contents

# A shape is read by value, which meta tensors lack, and experts have no place for input scales.
_LEFT_OUT = re.compile(r"\.weight_shape$|\.experts\.\d+\..*input_(global_)?scale$")


def read_back(folder: Path) -> dict[str, Tensor]:
    """The tensors in a folder's files, without their values."""
    from safetensors import safe_open

    found: dict[str, Tensor] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {key: file.get_tensor(key).to("meta") for key in file.offset_keys()}
    return found


def check_loads(contents: Contents) -> None:
    """Raise ValueError unless each class finds all its weights, and has a place for all ours."""
    quantization = contents.quantization
    if quantization["quant_method"] == "mxfp4":
        quantization = quantization | {"dequantize": True}  # or it would download kernels
        alone: Any = nullcontext
    else:
        require("compressed_tensors", "recipes")
        # Under torch.distributed it would share the work with ranks that are not doing this.
        alone = require("compressed_tensors.offload", "recipes").as_single_threaded
    require("accelerate", "recipes")
    state = {key: x.to("meta") for key, x in contents.tensors.items() if not _LEFT_OUT.search(key)}
    for cls, config in contents.checkpoint.classes.items():
        config = copy.deepcopy(config)
        config.quantization_config, config.dtype = copy.deepcopy(quantization), contents.dtype
        with alone():
            problem = _problem(cls, config, state, contents.inherited)
        if problem:
            vllm = "" if contents.vllm_failure else "runtime='vllm', or "
            raise ValueError(
                f"transformers' {cls.__name__} could not load this export: {problem}; try another "
                f"spec, such as fp8, or {vllm}format='packed'"
            )
        # A later class is only the language model.
        state = {key: x for key, x in state.items() if key not in contents.inherited}


def _problem(cls: Any, config: Any, state: dict[str, Tensor], spare: Collection[str]) -> str | None:
    try:
        with quietly():
            _, found = cls.from_pretrained(
                None,
                config=config,
                state_dict=state,
                device_map="meta",
                use_kernels=False,
                output_loading_info=True,
            )
    except Exception as error:  # each family fails in its own way
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    if missing := sorted(k for k in found["missing_keys"] if not _LEFT_OUT.search(k)):
        return f"it would leave {missing[0]} at random values"
    if unexpected := sorted(set(found["unexpected_keys"]).difference(spare)):
        return f"it would drop {unexpected[0]}"
    return None


@contextmanager
def quietly() -> Iterator[None]:
    """No progress bars or reports, and no random number drawn from the caller's generator."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(level)
