"""Changes to a model's weights that lower the error of its casts, with no training."""

from qat.transforms.layerwise import GPTQReport, NothingToSolveError, gptq
from qat.transforms.smoothing import smooth

__all__ = ["GPTQReport", "NothingToSolveError", "gptq", "smooth"]
