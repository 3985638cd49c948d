"""gpt-oss's own layout: MXFP4 experts in stacks, and all else in float."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from qat.exporting.compressed_tensors.schemes import Scheme, input_widths, scheme_of
from qat.layers.base import quantized_layers
from qat.layers.huggingface.experts import ExpertsLayer
from qat_kernels import Packed

CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
SERVING = """\
The experts are in gpt-oss's own MXFP4 layout, so the folder serves wherever gpt-oss does.

```sh
vllm serve FOLDER
```

```python
model = transformers.GptOssForCausalLM.from_pretrained("FOLDER")
```

Both leave inputs in float on every GPU, by default. Where transformers has no MXFP4 kernels, it
decodes the experts to bf16.
"""


def applies_to(model: Any) -> bool:
    """Whether `model` is a gpt-oss that casts some of its experts."""
    is_gpt_oss = getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss"
    layers = quantized_layers(model).values()
    return is_gpt_oss and any(isinstance(x, ExpertsLayer) and x.quantizing for x in layers)


def check(model: Any) -> None:
    """Raise ValueError unless the layout can hold the model."""
    for name, module in model.named_modules():
        is_experts, casts = name.endswith(".experts"), getattr(module, "quantizing", False)
        if is_experts != casts or (is_experts and not _is_mxfp4(module)):
            raise ValueError(
                f"cannot export {name}: gpt-oss is served with all its experts in mxfp4_weights, "
                "and all else in float; prepare it so, or use format='packed'"
            )


def tensors(weights: Iterable[tuple[str, Packed]]) -> Iterator[tuple[str, Tensor]]:
    """The stacks, from each expert's packed matrix under the key of its parameter."""
    for key, pairs in groupby(weights, lambda pair: pair[0]):
        experts = [packed for _, packed in pairs]
        yield f"{key}_blocks", torch.stack([x.codes for x in experts]).unflatten(2, (-1, 16))
        yield f"{key}_scales", torch.stack([x.scales for x in experts])


def _is_mxfp4(layer: Any) -> bool:
    if layer.quantizers.weights_are_precast:
        return False
    try:
        schemes = {scheme_of(layer.spec, width) for width in input_widths(layer)}
    except ValueError:
        return False
    return schemes == {Scheme("mxfp4", "float")}
