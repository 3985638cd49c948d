"""The "packed" format: any model as one safetensors file, with its cast weights at true size."""

import hashlib
import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting.exporter import Draft, Exporter, Keep, Request
from qat.exporting.state import ModelState
from qat.layers.base import QuantLayer, quantized_layers
from qat.model import families
from qat.model.bits import layer_size

FILE = "packed.safetensors"
_SERVING = """\
Build the float model, with any weights, and restore this folder into it:

```python
model = qat.load(model, "FOLDER")
```

It then computes what the exported model did in eval mode, on any device. No other runtime reads it.
"""


def _draft(request: Request, _: None, state: ModelState, keep: Keep) -> Draft:
    model = request.model
    layers, names = quantized_layers(model), names_of(model)
    index: dict[str, Any] = {"layers": {}, "aliases": {}}
    left_out: set[str] = set()
    for name, layer in layers.items():
        index["layers"][name] = {
            "spec": layer.spec.to_dict() if layer.enabled else {},
            "packed": None,
            "already_cast": layer.quantizers.weights_are_precast,
        }
        if not layer.enabled:
            left_out |= {key_of(name, buffer) for buffer in layer.amax_buffers}

    tensors: dict[str, Tensor] = {}
    for name, parts in groupby(state.weights(), lambda weight: weight.name):
        for number, weight in enumerate(parts if _packable(layers[name]) else ()):
            packed = weight.pack_finite()
            tensors[key_of(name, f"{weight.part.name}:{number}")] = keep(packed.to_bytes())
            index["layers"][name]["packed"] = str(packed.dtype)
            left_out |= {key_of(alias, weight.part.name) for alias in names[weight.layer]}

    first_keys: dict[int, str] = {}
    for key, value in state.tensors.items():
        if key in left_out:
            continue
        if first_keys.setdefault(id(value), key) == key:
            tensors[key] = keep(state.values(key))
        else:
            index["aliases"][key] = first_keys[id(value)]

    def write(folder: Path) -> None:
        from safetensors.torch import save_file

        text = json.dumps(index)
        save_file(tensors, folder / FILE, {"index": text, "sha256": digest_of(text, tensors)})
        for pretrained in families.pretrained_models(model)[:1]:
            pretrained.config.save_pretrained(folder)
        request.save_tokenizer(folder)

    return Draft(write, _SERVING)


def size(request: Request) -> int:
    """The bytes of the codes and scales, and of every other tensor as it is."""
    codes, left_out = 0, set[int]()
    for layer in filter(_packable, quantized_layers(request.model).values()):
        codes += layer_size(layer)[1] // 8 if layer.weight_parts() else 0
        left_out |= {id(getattr(layer, part.name)) for part in layer.weight_parts()}
    others = {id(x): x for x in request.model.state_dict(keep_vars=True).values()}
    return codes + sum(getattr(x, "nbytes", 0) for key, x in others.items() if key not in left_out)


EXPORTER = Exporter((), lambda _: None, _draft, size)


def _packable(layer: QuantLayer) -> bool:
    """A rotated or parametrized weight is stored in float, and cast when it is used."""
    cast, own = layer.spec.weight, dict(layer.named_parameters(recurse=False))
    is_plain = all(part.name in own for part in layer.weight_parts())
    return layer.enabled and is_plain and cast is not None and cast.hadamard is None


def digest_of(index: str, tensors: dict[str, Tensor]) -> str:
    """The checksum of a file with this index and these tensors."""
    digest = hashlib.sha256(index.encode())
    for key, x in sorted(tensors.items()):
        digest.update(f"{key} {x.dtype} {tuple(x.shape)}".encode())
        digest.update(x.reshape(-1).view(torch.uint8).numpy().data if x.numel() else b"")
    return digest.hexdigest()


def names_of(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every name of each module, as one may be held in several places."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return names


def key_of(module: str, name: str) -> str:
    """The state dict's key for the tensor `name` of the module with that name."""
    return f"{module}.{name}" if module else name
