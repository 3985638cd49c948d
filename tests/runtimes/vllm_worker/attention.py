"""Stand-ins for attention, over one sequence and with no cache."""

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

from runtimes.vllm_worker.arithmetic import Inputs


def cache_casts(layer):
    """The casts of keys and of values. A scheme in the config turns vLLM's FP8 cache on."""
    if not layer.kv_cache_dtype.startswith("fp8"):
        return Inputs(), Inputs()
    return tuple(Inputs("fp8 static", 448 * float(x)) for x in (layer._k_scale, layer._v_scale))


def _attend(query, key, value, scale, cap=None, sinks=None):
    """Each operand is [tokens, heads, width]."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(query), 1)], -1)
    shares = scores.softmax(-1)[..., : len(key)]
    return torch.einsum("hqk,khd->qhd", shares, value.float()).flatten(1).to(query)


def _forward(layer, query, key, value, **_):
    cast_key, cast_value = cache_casts(layer)
    return _attend(
        query.reshape(len(query), layer.num_heads, -1),
        cast_key(key).reshape(len(key), layer.num_kv_heads, -1),
        cast_value(value).reshape(len(value), layer.num_kv_heads, -1),
        layer.impl.scale,
        getattr(layer.impl, "logits_soft_cap", None),
        getattr(layer.impl, "sinks", None),
    )


def _latent_forward(layer, query, latent, rotated_key, **_):
    expanded = layer.kv_b_proj(latent)[0].view(len(latent), layer.num_heads, -1)
    key, value = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    key = torch.cat([key, rotated_key.expand(-1, layer.num_heads, -1)], -1)
    return _attend(query, key, value, layer.scale)


def _absorb(layer):
    """To generate, vLLM keeps a copy of this weight, which it gets by multiplying by one."""
    projection = layer.kv_b_proj
    if hasattr(projection, "decoded"):
        projection.decoded = get_and_maybe_dequant_weights(projection)


def install():
    Attention.forward = _forward
    MLAAttention.forward = _latent_forward
    MLAAttention.process_weights_after_loading = _absorb
