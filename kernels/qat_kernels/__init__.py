"""Formats, casts, and the reference, CPU and Triton kernels that apply them."""

from qat_kernels.cast import Cast
from qat_kernels.formats import Format
from qat_kernels.functional import fake_quant

__all__ = ["Cast", "Format", "fake_quant"]
