"""Quantization-aware training for any LightningModule."""

from qat.lightning.callback import QATCallback
from qat.lightning.checkpoints import load_from_checkpoint
from qat.lightning.diagnostics import CastDiagnostics

__all__ = ["CastDiagnostics", "QATCallback", "load_from_checkpoint"]
