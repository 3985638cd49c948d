"""One folder through vLLM's loader, and a report of what the model then holds."""

import contextlib
import tempfile

import torch
from vllm import distributed
from vllm.config import CompilationConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

from runtimes.vllm_worker import attention, experts, linear
from runtimes.vllm_worker.arithmetic import Inputs


def install():
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
    registry._run_in_subprocess = lambda function: function()
    torch.ops._C.gelu_new = torch.ops._C.gelu_quick = None  # looked up, and never called
    for stand_ins in (linear, experts, attention):
        stand_ins.install()


def serve(folder, tokens, arguments):
    """The report, and the tensors that it names. `arguments` are those of `vllm serve`."""
    engine = EngineArgs(model=folder, skip_tokenizer_init=True, enforce_eager=True, **arguments)
    config = VllmConfig(
        model_config=engine.create_model_config(),
        kernel_config=KernelConfig(moe_backend=engine.moe_backend),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
    with set_current_vllm_config(config), _one_rank(), torch.no_grad():
        model, unloaded = _load(config)
        report, tensors = _describe(model)
        report["unloaded"] = unloaded
        if tokens and _can_run(model, config.model_config):
            tensors["logits"] = _logits(model, config, torch.tensor(tokens))
    return report, tensors


@contextlib.contextmanager
def _one_rank():
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel(1, 1)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _load(config):
    loader = get_model_loader(config.load_config)
    # vLLM expects one model in a process, and a later matrix may get the address of an earlier one.
    linear.rotation.HadamardTransform.scaled_data_ptrs.clear()
    with set_default_torch_dtype(config.model_config.dtype):
        torch.use_deterministic_algorithms(True)  # fills `torch.empty` with NaN
        try:
            model = loader.create_model(config, config.model_config)
        finally:
            torch.use_deterministic_algorithms(False)
        before = {name: _bytes(values).clone() for name, values in _from_the_file(model)}
        loader.load_weights(model, config.model_config)
        unloaded = [
            name
            for name, values in _from_the_file(model)
            if (name in before and torch.equal(_bytes(values), before[name]))
            or values.float().isnan().any()
        ]
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model.eval(), unloaded


def _bytes(values):
    return values.data.reshape(-1).view(torch.uint8)


def _parameters(model):
    """With the matrix of each part of a rotated layer, which vLLM keeps out of sight."""
    for name, values in model.named_parameters():
        parts = getattr(values, "partitions", None)
        yield from ((f"{name}_{i}", x) for i, x in parts.items()) if parts else [(name, values)]


def _from_the_file(model):
    """The parameters that a checkpoint must fill."""
    for name, values in _parameters(model):
        path, _, leaf = name.rpartition(".")
        if values.numel() and not _is_optional(model.get_submodule(path), leaf):
            yield name, values


def _is_optional(layer, name):
    if isinstance(layer, Attention | MLAAttention) and name.endswith(("_scale", "_point")):
        return not (name in ("k_scale", "v_scale") and layer.kv_cache_dtype.startswith("fp8"))
    is_input_scale = isinstance(layer, RoutedExperts) and name.endswith("input_global_scale")
    return is_input_scale and layer.quant_method.use_a16


def _describe(model):
    layers, caches, tensors, decoded = {}, {}, {}, set()
    for name, layer in model.named_modules():
        method = type(getattr(layer, "scheme", getattr(layer, "quant_method", None))).__name__
        if isinstance(layer, RoutedExperts):
            held = {f"{name}.{x}": (layer.decoded[x], layer.inputs[x]) for x in experts.PRODUCTS}
        elif hasattr(layer, "decoded"):
            held = {name: (layer.decoded, layer.inputs)}
        elif isinstance(layer, LinearBase | VocabParallelEmbedding | torch.nn.Linear):
            held = {name: (layer.weight, Inputs())}
        else:
            if isinstance(layer, Attention | MLAAttention):
                caches[name] = attention.cache_casts(layer)
            continue
        decoded.add(name)
        looks_up = isinstance(layer, VocabParallelEmbedding) and not isinstance(
            layer, ParallelLMHead
        )
        for key, (weight, inputs) in held.items():
            layers[key], tensors[key] = (method, inputs, looks_up), weight
    for name, values in _parameters(model):
        path, _, leaf = name.rpartition(".")
        is_cache_scale = path in caches and leaf.endswith(("_scale", "_point"))
        if not is_cache_scale and (path not in decoded or leaf.endswith("bias")):
            tensors[name] = values
    report = {"model_class": type(model).__name__, "layers": layers, "caches": caches}
    return report, tensors


def _can_run(model, config):
    """Recurrent layers and encoders have no stand-in."""
    is_recurrent = any(isinstance(layer, MambaBase) for layer in model.modules())
    return config.runner_type == "generate" and not (is_recurrent or config.is_encoder_decoder)


def _logits(model, config, tokens):
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:
        positions = positions.expand(3, -1)
    with set_forward_context(None, config, num_tokens=len(tokens)):
        hidden = model(input_ids=tokens, positions=positions, intermediate_tensors=None)
        return model.compute_logits(hidden)
