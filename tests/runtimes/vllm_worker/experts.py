"""Stand-ins for the kernels of experts. Routing, loading and the merging of scales are vLLM's."""

from unittest.mock import Mock

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.oracle.base import (
    MoEKernelOracle,
    RequantizationSourceExperts,
)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_mxfp8 as mxfp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.utils import fp8_utils

from runtimes.vllm_worker.arithmetic import Inputs, e2m1, integers, kind_of, scaled, settings

PRODUCTS = ("w13", "w2")


def _float(method, part):
    return part("weight").float(), Inputs()


def _fp8(method, part):
    weight, scale = part("weight"), part("weight_scale")
    if method.block_quant:
        if settings["deep_gemm"]:
            fp8_utils.requant_weight_ue8m0_inplace(weight, scale)
        return scaled(weight, scale, method.weight_block_size), Inputs("fp8 1x128")
    values = weight.float() * scale.view(len(scale), -1, 1)
    if method.static_input_scales:
        return values, Inputs("fp8 static", 448 * float(part("input_scale")))
    by_token = method.input_quant.strategy == "token"
    return values, Inputs("fp8 token" if by_token else "fp8 over all experts")


def _mxfp8(method, part):
    kind = "float" if method.moe.moe_backend == "marlin" else "mxfp8"  # Marlin casts no inputs
    return scaled(part("weight"), part("weight_scale")), Inputs(kind)


def _mxfp4(method, part):
    packed = part("weight_packed" if isinstance(method, mxfp4.PackedMxfp4MoEMethod) else "weight")
    kind = kind_of(method.activation_key)
    # Asked for any FP8 input, Blackwell takes the one kernel that has MXFP8's.
    return scaled(e2m1(packed), part("weight_scale")), Inputs("mxfp8" if "fp8" in kind else kind)


def _nvfp4(method, part):
    values = scaled(e2m1(part("weight")), part("weight_scale"))
    values *= part("weight_scale_2").view(-1, 1, 1)
    if method.use_a16:
        return values, Inputs()
    # FlashInfer's kernels, which Blackwell takes first, have one input scale for all experts.
    return values, Inputs("nvfp4", 448 * 6 * float(part("input_scale").max()))


def _integers(method, part):
    return scaled(integers(part("weight_packed"), method.num_bits), part("weight_scale")), Inputs()


def _stand_in(cls, decode, merges_scales=False):
    process = cls.process_weights_after_loading

    def decoding(method, layer):
        if merges_scales:
            process(method, layer)
            method.moe_kernel = None
        layer.decoded, layer.inputs = {}, {}
        for name in PRODUCTS:
            layer.decoded[name], layer.inputs[name] = decode(
                method, lambda part, name=name: getattr(layer, f"{name}_{part}").data
            )

    cls.process_weights_after_loading = decoding
    cls.get_fused_moe_quant_config = lambda self, layer: None
    cls.is_monolithic = False


def _activation(name, x):
    if name == "swigluoai":
        gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    gate, up = x.chunk(2, -1)
    return {"silu": functional.silu, "gelu": functional.gelu}[name](gate) * up


def _forward(layer, x, topk_weights, topk_ids, **_):
    def product(name, expert, x):
        bias = getattr(layer, f"{name}_bias", None)
        y = layer.inputs[name](x) @ layer.decoded[name][expert].to(x).T
        return y if bias is None else y + bias[expert]

    result = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        gain = topk_weights[tokens, slots, None].to(x)
        before, after = (gain, 1) if layer.apply_router_weight_on_input else (1, gain)
        hidden = _activation(layer.activation.value, product("w13", expert, x[tokens] * before))
        result.index_add_(0, tokens, product("w2", expert, hidden) * after)
    return result


def install():
    # vLLM can build experts with no kernel, for those that it only means to quantize again.
    MoEKernelOracle.maybe_skip_for_requantization_source = classmethod(
        lambda cls: (cls.placeholder_backend, RequantizationSourceExperts)
    )
    fp8.convert_to_fp8_moe_kernel_format = lambda **given: [
        given[name] for name in ("w13", "w2", "w13_scale", "w2_scale")
    ]
    nvfp4.convert_to_nvfp4_moe_kernel_format = lambda **given: [
        given[name]
        for n in ("13", "2")
        for name in (f"w{n}", f"w{n}_scale", f"w{n}_scale_2", f"a{n}_scale")
    ]
    nvfp4.make_nvfp4_moe_kernel = Mock()
    _stand_in(UnquantizedFusedMoEMethod, _float)
    _stand_in(fp8.CompressedTensorsW8A8Fp8MoEMethod, _fp8, merges_scales=True)
    _stand_in(nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod, _nvfp4, merges_scales=True)
    _stand_in(mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod, _mxfp8)
    _stand_in(mxfp4.PackedMxfp4MoEMethod, _mxfp4)
    _stand_in(mxfp4.GptOssMxfp4MoEMethod, _mxfp4)
    _stand_in(wna16.CompressedTensorsWNA16MoEMethod, _integers)
    RoutedExperts.forward_modular = _forward
