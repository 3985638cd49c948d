"""What a model that was prepared with `kv_cache=` has stored for its keys and values."""

from torch import Tensor, nn

from qat.layers.base import quantized_layers
from qat.layers.huggingface.kv_cache import QuantKVCache


def kv_amax(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """The stored amax of the keys and of the values, by the name of each attention layer.

    Each is an fp32 scalar on the model's device, which may be meta, and is zero until training or
    calibration fills it. A cache's scale is amax / 448. Layers that do not cast now are left out.
    """
    return {
        name.rpartition(".")[0]: (
            layer.amax_buffers["k_input_amax"],
            layer.amax_buffers["v_input_amax"],
        )
        for name, layer in quantized_layers(model).items()
        if isinstance(layer, QuantKVCache) and layer.quantizing
    }
