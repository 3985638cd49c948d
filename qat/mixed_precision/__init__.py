"""Which layers a cast harms, and a format for each under a budget of bits."""

from qat.mixed_precision import assignment, estimate

__all__ = ["assignment", "estimate"]
