"""Which class replaces which."""

from typing import Any

from torch import nn

from qat import layers
from qat._utils import compat
from qat.layers.attention import QuantOutProjection
from qat.layers.base import QuantLayer
from qat.layers.contraction import Contraction
from qat.model import families
from qat.model.swap import combined, float_class, own_class

# On a module that `prepare` chose to leave in float: why.
FLOAT_REASON = "_qat_float_reason"

_REPLACEMENTS: dict[type[nn.Module], type[QuantLayer]] = {
    nn.Linear: layers.QuantLinear,
    nn.Bilinear: layers.QuantBilinear,
    nn.Embedding: layers.QuantEmbedding,
    nn.EmbeddingBag: layers.QuantEmbeddingBag,
    nn.Conv1d: layers.QuantConv1d,
    nn.Conv2d: layers.QuantConv2d,
    nn.Conv3d: layers.QuantConv3d,
    nn.ConvTranspose1d: layers.QuantConvTranspose1d,
    nn.ConvTranspose2d: layers.QuantConvTranspose2d,
    nn.ConvTranspose3d: layers.QuantConvTranspose3d,
    nn.MultiheadAttention: layers.QuantMultiheadAttention,
    compat.OutProjection: QuantOutProjection,
    Contraction: layers.QuantContraction,
}


def register(original: type[nn.Module], replacement: type[QuantLayer]) -> None:
    """Have `qat.prepare` convert layers whose exact class is `original`.

    Args:
        original: Your layer's class.
        replacement: A subclass of `qat.layers.QuantLayer` with the quantized `forward`. For a
            subclass of a torch layer that computes the same, pass ours, such as `QuantLinear`.

    Raises:
        TypeError: An argument is not such a class, or `replacement` has no `forward` of its own.

    Example:
        >>> class Zeroed(torch.nn.Linear):
        ...     def reset_parameters(self):
        ...         torch.nn.init.zeros_(self.weight)
        >>> qat.register(Zeroed, qat.layers.QuantLinear)
        >>> qat.prepare(Zeroed(32, 8, bias=False), "mxfp4").quantizing
        True
    """
    if not (isinstance(original, type) and issubclass(original, nn.Module)):
        raise TypeError(f"original must be a subclass of nn.Module; got {original!r}")
    if not (isinstance(replacement, type) and issubclass(replacement, QuantLayer)):
        raise TypeError(f"replacement must subclass qat.layers.QuantLayer; got {replacement!r}")
    if combined(replacement, original).forward in (original.forward, nn.Module.forward):
        raise TypeError(f"{replacement.__name__} must define forward, or nothing would be cast")
    _REPLACEMENTS[original] = replacement


def replacement_for(module: nn.Module) -> type[QuantLayer] | None:
    """The class that `module` converts to. Types match exactly: a subclass may do anything."""
    if isinstance(module, QuantLayer):
        return own_class(module)  # type: ignore[return-value]
    return _registered(module)


def is_registered(module: nn.Module) -> bool:
    """Whether a quantized layer has a class that `prepare` gives, and not one of the user's own."""
    return own_class(module) is _registered(module)


def _registered(module: nn.Module) -> Any:
    original = float_class(module)
    behaviour = _REPLACEMENTS.get(original) or families.behaviour_of(module, original)
    return None if behaviour is None else combined(behaviour, original)


def why_unsupported(module: nn.Module) -> str:
    """The reason, for a summary or an error, that `module` has no replacement."""
    original = float_class(module)
    base = next((base for base in original.__mro__ if base in _REPLACEMENTS), None)
    if base is not None:
        return f"a subclass of {base.__name__}; see qat.register"
    if all(weight.dim() < 2 for weight in module.parameters(recurse=False)):
        return "holds no matrix"
    return "unsupported layer type; see qat.register"
