"""What a runtime made of a folder, in terms that are the same for each runtime."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class LoadError(Exception):
    """The runtime failed loudly."""


class Inputs(NamedTuple):
    """A cast of a layer's inputs, with the amax that any stored scale stands for."""

    kind: str = "float"
    amax: float | None = None

    def __str__(self):
        return self.kind if self.amax is None else f"{self.kind} (amax {self.amax:.6g})"


class Layer(NamedTuple):
    method: str
    weight: Tensor  # decoded, as [outputs, inputs] or [experts, outputs, inputs]
    inputs: Inputs
    is_embedding: bool = False


@dataclass
class Served:
    model_class: str
    layers: dict[str, Layer]
    caches: dict[str, tuple[Inputs, Inputs]]  # each attention's casts of keys and values
    others: dict[str, Tensor]  # biases, norms and so on
    unloaded: list[str]
    logits: Tensor | None

    def __str__(self):
        lines = [self.model_class]
        for name, (method, weight, inputs, _) in self.layers.items():
            held = f"{list(weight.shape)}, amax {weight.abs().max():.4g}"
            lines.append(f"{name}: {method}, {held}; inputs {inputs}")
        lines += [f"{name}: keys {k}, values {v}" for name, (k, v) in self.caches.items()]
        lines.append(f"never loaded: {', '.join(self.unloaded) or 'nothing'}")
        if self.logits is not None:
            lines.append(f"likeliest tokens: {self.logits.argmax(-1).tolist()}")
        return "\n  ".join(lines)
