"""What a Hugging Face checkpoint says of its quantization: each layer's spec, and its stored amax.

The record is kept in the checkpoint's config, as nothing else reaches a model that is loaded from
a folder or from the Hub: tensors for which the plain model has no place are dropped.
"""

import base64
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, quantized_layers
from qat.layers.huggingface.attention import ATTENTION
from qat.layers.huggingface.kv_cache import KV_CACHE
from qat.model import families
from qat.spec import Spec

# The record's key in a model's config, and in the `auto_mapping` of an adapter's.
KEY = "qat"
FORMAT_VERSION = 1
# What PEFT, the compiler and activation checkpointing put into a module's name.
_WRAPPERS = ("base_layer", "original_module", r"modules_to_save\.[^.]+", *compat.WRAPPED_CHILDREN)
_WRAPPER_NAMES = re.compile(rf"\.({'|'.join(_WRAPPERS)})(?=\.|$)")


@dataclass(frozen=True)
class Record:
    """The quantization of one transformers model, under names that no wrapper changes.

    Attributes:
        specs: The spec of each converted layer.
        amax: Each stored amax, as "layer.buffer".
        precast: The layers whose weights hold their cast values already.
    """

    specs: dict[str, Spec]
    amax: dict[str, Tensor]
    precast: frozenset[str]

    @classmethod
    def of(cls, pretrained: Any) -> Self:
        """The record of a model as it is now."""
        return cls.of_layers(_layers(pretrained))

    @classmethod
    def of_layers(cls, layers: dict[str, QuantLayer]) -> Self:
        """The record of these layers, by name."""
        return cls(
            {name: layer.spec for name, layer in layers.items()},
            {
                f"{name}.{buffer}": values.detach().float().cpu().clone()
                for name, layer in layers.items()
                for buffer, values in layer.amax_buffers.items()
            },
            frozenset(name for name, x in layers.items() if x.quantizers.weights_are_precast),
        )

    def to_dict(self) -> dict[str, Any]:
        """The record as values that JSON can hold."""
        from safetensors.torch import save

        groups: dict[Spec, list[str]] = {}
        for name, spec in self.specs.items():
            groups.setdefault(spec, []).append(name)
        return {
            "format_version": FORMAT_VERSION,
            "layers": [{"spec": spec.to_dict(), "names": names} for spec, names in groups.items()],
            "precast": sorted(self.precast),
            "amax": base64.b64encode(zlib.compress(save(self.amax))).decode(),
        }

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """The record that `to_dict` wrote. ValueError if it is damaged or from a later release."""
        from safetensors import SafetensorError
        from safetensors.torch import load

        try:
            if (version := values["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version!r}; upgrade qat-layers")
            groups = [(Spec.from_dict(group["spec"]), group["names"]) for group in values["layers"]]
            return cls(
                {name: spec for spec, names in groups for name in names},
                load(zlib.decompress(base64.b64decode(values["amax"]))),
                frozenset(values["precast"]),
            )
        except (KeyError, TypeError, ValueError, zlib.error, SafetensorError) as error:
            raise ValueError(
                f"cannot read the {KEY!r} entry of the checkpoint's config: {error}"
            ) from None

    def specs_in(self, pretrained: Any) -> Iterator[tuple[nn.Module, str, Spec]]:
        """Each layer's module in `pretrained` (for an added one, its parent), name and spec."""
        modules = _modules(pretrained)
        for name, spec in self.specs.items():
            module = modules.get(owner_name(name))
            if module is not None:
                yield module, name, spec
            elif name.startswith(pretrained.base_model_prefix):  # another task has another head
                raise ValueError(
                    f"the checkpoint quantizes {name}, which this {type(pretrained).__name__} "
                    "does not have; give qat.prepare a spec"
                )

    def fill(self, pretrained: Any) -> None:
        """Give a prepared model each stored amax that means the same under its own specs."""
        for name, layer in _layers(pretrained).items():
            if (spec := self.specs.get(name)) is None:
                continue
            for buffer, saved in layer.build_quantizers(spec).buffers.items():
                cast = layer.quantizers.buffers.get(buffer)
                if cast is not None and (cast.amax, cast.hadamard) == (saved.amax, saved.hadamard):
                    layer.quantizers.store(layer, buffer, self.amax[f"{name}.{buffer}"])
            if name in self.precast and spec.weight == layer.spec.weight:
                layer.quantizers.weights_are_precast = True


def owner_name(name: str) -> str:
    """The name of the float model's module that a layer is, or that `prepare` adds it to."""
    parent, _, last = name.rpartition(".")
    return parent if last in (ATTENTION, KV_CACHE) else name


def records_by_config(pretrained: Any) -> list[tuple[Any, dict[str, Any]]]:
    """The record for a model's config, then for that of its language model, which loads alone."""
    whole, text = Record.of(pretrained), pretrained.config.get_text_config()
    found = [(pretrained.config, whole.to_dict())]
    inner = next((x for x in families.pretrained_models(pretrained) if x.config is text), None)
    if text is not pretrained.config and inner is not None:
        heads = {n: x for n, x in _layers(pretrained).items() if "." not in n}
        found.append((text, Record.of_layers(_layers(inner) | heads).to_dict()))
    return found


def records(model: nn.Module) -> dict[Any, Record]:
    """Each transformers model within `model` whose checkpoint had a record, with that record."""
    found = {}
    for pretrained in families.outermost_pretrained(model):
        if (values := next((x[KEY] for x in _holders(pretrained) if KEY in x), None)) is not None:
            found[pretrained] = Record.from_dict(values)
    return found


def forget(model: nn.Module) -> None:
    """Drop the records. Once a model is prepared, its layers say how it is quantized."""
    for pretrained in families.pretrained_models(model):
        for holder in _holders(pretrained):
            holder.pop(KEY, None)


def _holders(pretrained: Any) -> list[dict[str, Any]]:
    """Where a record may be. An adapter's comes first, as it was trained after the model."""
    adapters = families.active_adapter_configs(pretrained)
    return [*(config.auto_mapping or {} for config in adapters), vars(pretrained.config)]


def _layers(pretrained: Any) -> dict[str, QuantLayer]:
    layers = set(quantized_layers(pretrained).values())
    return {name: module for name, module in _modules(pretrained).items() if module in layers}


def plain_name(name: str) -> str:
    """The name of a module or a tensor, without what wrappers put into it."""
    return _WRAPPER_NAMES.sub("", name)


def name_prefix(pretrained: Any) -> str:
    """What a record puts before a model's names, to make them those of a model with a head."""
    return pretrained.base_model_prefix if pretrained.base_model is pretrained else ""


def _modules(pretrained: Any) -> dict[str, Any]:
    """Its modules, named as in a model with a head and no wrappers. The innermost has the name."""
    modules, unused = {}, set()
    for name, module in pretrained.named_modules(prefix=name_prefix(pretrained)):
        if module not in unused:
            modules[plain_name(name)] = module
            unused |= families.unused_copies(module)
    return modules
