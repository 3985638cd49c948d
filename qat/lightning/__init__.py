"""Quantization-aware training for any LightningModule."""

from qat.lightning.callback import QATCallback
from qat.lightning.checkpoints import load_from_checkpoint

__all__ = ["QATCallback", "load_from_checkpoint"]
