"""Quantization-aware training for PyTorch: MX, FP8 and NVFP4, on fused kernels."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from qat import distillation, distributed, layers, mixed_precision, testing, transforms, utils, wire
from qat.exporting import export, load, quantized_weights
from qat.exporting import onnx as _onnx
from qat.layers.base import quantized_layers
from qat.model import wrapped_methods as _wrapped_methods
from qat.model.caching import cached_weights
from qat.model.calibrate import calibrate
from qat.model.compacting import compact
from qat.model.modes import disabled
from qat.model.prepare import prepare, restore
from qat.model.registry import register
from qat.model.summary import summary
from qat.model.verify import verify
from qat.ops.contract import contract
from qat.rules import load_rules
from qat.spec import Spec
from qat_kernels import Cast, Format, Packed, fake_quant, pack

if TYPE_CHECKING:
    from qat import lightning as lightning
    from qat import metrics as metrics
    from qat import transformers as transformers

__version__ = "0.1.0"
__all__ = [
    "Cast",
    "Format",
    "Packed",
    "Spec",
    "cached_weights",
    "calibrate",
    "compact",
    "contract",
    "disabled",
    "distillation",
    "distributed",
    "export",
    "fake_quant",
    "layers",
    "load",
    "load_rules",
    "mixed_precision",
    "pack",
    "prepare",
    "quantized_layers",
    "quantized_weights",
    "register",
    "restore",
    "summary",
    "testing",
    "transforms",
    "utils",
    "verify",
    "wire",
]

_wrapped_methods.install()
_onnx.install()

# These import slow libraries, so each loads when it is first used.
_LAZY = ("lightning", "metrics", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"qat.{name}")
    raise AttributeError(f"module 'qat' has no attribute {name!r}")
