"""Operations on a whole model. `qat` itself has the main ones; these serve tools built on it."""

from qat.model.bits import FLOAT_BITS, layer_size
from qat.model.blocks import repeated_blocks
from qat.model.checkpoints import empty_model, open_weights, safetensors_files
from qat.model.compacting import rounded_weights
from qat.model.defaults import towers
from qat.model.families import fused_groups, pretrained_models
from qat.model.footprint import Footprint, footprint
from qat.model.modes import evaluating, switched
from qat.model.summary import own_weights

__all__ = [
    "FLOAT_BITS",
    "Footprint",
    "empty_model",
    "evaluating",
    "footprint",
    "fused_groups",
    "layer_size",
    "open_weights",
    "own_weights",
    "pretrained_models",
    "repeated_blocks",
    "rounded_weights",
    "safetensors_files",
    "switched",
    "towers",
]
