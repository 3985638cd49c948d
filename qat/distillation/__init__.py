"""Training a quantized model to match its float self, on your batches or on text that it writes."""

from qat.distillation.distiller import Distiller, Losses
from qat.distillation.next_token import NextTokenLosses, next_token_losses
from qat.distillation.writing import generate_text

__all__ = ["Distiller", "Losses", "NextTokenLosses", "generate_text", "next_token_losses"]
