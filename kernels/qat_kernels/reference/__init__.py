"""The reference back end: the definition of every cast, in plain PyTorch, for any device."""

from qat_kernels.reference.cast import clip_gradient, fake_quant
from qat_kernels.reference.rotation import rotate
from qat_kernels.reference.stored_amax import update_amax
from qat_kernels.reference.wire import wire

__all__ = ["clip_gradient", "fake_quant", "rotate", "update_amax", "wire"]
