"""Stand-ins for the kernels of linear layers. Each does what Blackwell's is asked to do."""

import sys
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.transform import module as rotation
from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from runtimes.vllm_worker.arithmetic import (
    Inputs,
    e2m1,
    integers,
    kind_of,
    scaled,
    settings,
    to_fp8,
)


class Kernel:
    """Decodes what the scheme has made of a layer, and multiplies in float."""

    def __init__(self, decode, kind="float"):
        self.decode, self.kind, self.config = decode, kind, SimpleNamespace()

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        amax = None
        if self.kind == "fp8 static":
            amax = 448 * float(layer.input_scale)
        elif self.kind == "nvfp4":
            amax = 448 * 6 * float(layer.input_global_scale)
        layer.decoded, layer.inputs = self.decode(layer), Inputs(self.kind, amax)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(layer.inputs(x), layer.decoded.to(x), bias)


def _fp8_weight(layer):
    if layer.weight_block_size is None:
        return layer.weight.T.float() * layer.weight_scale.view(-1, 1)
    return scaled(layer.weight, layer.weight_scale, layer.weight_block_size)


def _fp8_weight_for_fp8_inputs(layer):
    if layer.weight_block_size is not None and settings["deep_gemm"]:
        fp8_utils.requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale.data)
    return _fp8_weight(layer)


def _mx(values, key):
    kind = kind_of(kernels._resolve_linear_activation_key(key))
    return Kernel(lambda layer: scaled(values(layer.weight), layer.weight_scale), kind)


def _mxfp4(activation_quant_key):
    if activation_quant_key not in (None, quant_utils.kMxfp4Dynamic):
        raise ValueError("only Humming's kernels may take FP8 inputs")
    return _mx(e2m1, activation_quant_key)


def _nvfp4_weight(layer):
    return scaled(e2m1(layer.weight), layer.weight_scale) * layer.weight_global_scale


def _integer_kernel(config, **_):
    bits = config.weight_type.size_bits
    return Kernel(lambda layer: scaled(integers(layer.weight_packed, bits), layer.weight_scale))


_integer_kernel.supports_batch_invariance = lambda: False

# What the schemes call to get a kernel.
_FACTORIES = {
    "init_fp8_linear_kernel": lambda activation_quant_key, **_: Kernel(
        _fp8_weight_for_fp8_inputs, kind_of(activation_quant_key)
    ),
    "init_wfp8_a16_linear_kernel": lambda **_: Kernel(_fp8_weight),
    "init_mxfp8_linear_kernel": lambda activation_quant_key=quant_utils.kMxfp8Dynamic, **_: _mx(
        torch.Tensor.float, activation_quant_key
    ),
    "init_mxfp4_linear_kernel": _mxfp4,
    "init_nvfp4_linear_kernel": lambda use_a16: Kernel(
        _nvfp4_weight, "float" if use_a16 else "nvfp4"
    ),
    "choose_mp_linear_kernel": lambda config: _integer_kernel,
}


def install():
    for name, module in list(sys.modules.items()):
        if name.startswith(schemes.__name__):
            vars(module).update({key: _FACTORIES[key] for key in _FACTORIES.keys() & vars(module)})
    _custom_ops.scaled_fp8_quant = lambda x, scale: (to_fp8(x, scale), scale)
    rotation.dispatch_unquantized_gemm = lambda: utils.default_unquantized_gemm
    # Float weights stay as they were loaded, and are not repacked for this processor.
    for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        method.process_weights_after_loading = lambda self, layer: None
        method.apply = lambda self, layer, x, bias=None: utils.default_unquantized_gemm(
            layer, x, layer.weight, bias
        )
