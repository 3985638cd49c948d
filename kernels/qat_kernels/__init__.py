"""Formats, casts, and the reference, CPU and Triton kernels that apply them."""

from qat_kernels.cast import Cast
from qat_kernels.formats import Format
from qat_kernels.functional import fake_quant
from qat_kernels.packed import Packed, pack

__all__ = ["Cast", "Format", "Packed", "fake_quant", "pack"]
