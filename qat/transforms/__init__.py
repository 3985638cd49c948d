"""Changes to a model's weights that lower the error of its casts, with no training."""

from qat.transforms.layerwise import GPTQReport, gptq

__all__ = ["GPTQReport", "gptq"]
