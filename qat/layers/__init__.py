"""Drop-in replacements for torch's layers. Each takes the original's arguments, and `spec=`."""

from qat.layers.attention import QuantMultiheadAttention
from qat.layers.base import QuantLayer, WeightPart
from qat.layers.contraction import QuantContraction
from qat.layers.conv import (
    QuantConv1d,
    QuantConv2d,
    QuantConv3d,
    QuantConvTranspose1d,
    QuantConvTranspose2d,
    QuantConvTranspose3d,
)
from qat.layers.embedding import QuantEmbedding, QuantEmbeddingBag
from qat.layers.linear import QuantBilinear, QuantLinear
from qat.ops.quantizer import Quantizer

__all__ = [
    "QuantBilinear",
    "QuantContraction",
    "QuantConv1d",
    "QuantConv2d",
    "QuantConv3d",
    "QuantConvTranspose1d",
    "QuantConvTranspose2d",
    "QuantConvTranspose3d",
    "QuantEmbedding",
    "QuantEmbeddingBag",
    "QuantLayer",
    "QuantLinear",
    "QuantMultiheadAttention",
    "Quantizer",
    "WeightPart",
]
