"""What the casts add to a model: a training step, the bytes that it holds, and generation."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from timing import interleaved
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import qat

Row = dict[str, Any]
STEP_TARGETS = {"mxfp4": 1.12, "fp8": 1.18, "nvfp4": 1.2, "nvfp4_pretrain": 1.3}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
TOY = {"hidden_size": 288, "intermediate_size": 64, "vocab_size": 100}


def step_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    """Forward and backward of four blocks in bf16. Below a `size` of 4096 the model is a toy."""
    on_gpu = device.type == "cuda"
    blocks = _llama(size, 4, device).model
    del blocks.embed_tokens
    tokens = (16, 1024) if on_gpu else (2, min(size // 4, 256))
    x = torch.randn(*tokens, blocks.config.hidden_size, device=device, dtype=torch.bfloat16)
    ours = {spec: qat.prepare(copy.deepcopy(blocks), spec) for spec in STEP_TARGETS}
    models = {"float": blocks, **ours}
    steps = {name: partial(_step, model, x.requires_grad_()) for name, model in models.items()}
    times = interleaved(steps, device, rounds)
    held = {name: _held_bytes(model, x) for name, model in models.items()}
    for spec, target in STEP_TARGETS.items():
        yield {
            "case": spec,
            "float ms": times["float"] * 1e3,
            "value": times[spec] / times["float"],
            "target": None if on_gpu else target,
            "weights and saved bytes": held[spec] / held["float"],
        }
    theirs = {name: partial(_step, model, x) for name, model in _torchao_models(blocks)}
    times = interleaved({"float": steps["float"], **theirs}, device, max(rounds // 4, 1))
    for name in theirs:
        yield {
            "case": name,
            "float ms": times["float"] * 1e3,
            "value": times[name] / times["float"],
        }


def generation_rows(size: int, device: torch.device, rounds: int) -> Iterator[Row]:
    """Greedy generation of 16 tokens in bf16, after a prompt of 16, by a calibrated model."""
    model = _llama(size, 30, device).eval()
    prompt = torch.randint(model.config.vocab_size, (1, 16), device=device)

    def generate(model: Any) -> Callable[[], object]:
        return partial(model.generate, prompt, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    for spec in ("mxfp4", "fp8", "nvfp4"):
        once = qat.calibrate(qat.prepare(copy.deepcopy(model), spec), [prompt])
        each_time = copy.deepcopy(once)
        with qat.cached_weights(once):
            models = {"float": model, "once": once, "each time": each_time}
            times = interleaved({name: generate(m) for name, m in models.items()}, device, rounds)
        yield {
            "case": spec,
            "float ms": times["float"] * 1e3,
            "value": times["once"] / times["float"],
            "target": 1.3,
            "cast for each token": times["each time"] / times["float"],
        }


def _llama(size: int, depth: int, device: torch.device) -> Any:
    """Random weights in the shape of SmolLM2-135M."""
    shape, depth = (SMOLLM2, depth) if size >= 4096 else (TOY, 1)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**shape, **heads, num_hidden_layers=depth, tie_word_embeddings=True)
    return LlamaForCausalLM(config).to(device, torch.bfloat16)


def _step(blocks: nn.Module, x: Tensor) -> None:
    y = blocks(inputs_embeds=x, use_cache=False).last_hidden_state
    torch.autograd.grad(y, [x, *blocks.parameters()], x)


def _torchao_models(blocks: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The same blocks under torchao's QAT. Its NVFP4 needs a Blackwell GPU, and is left out."""
    if find_spec("torchao") is None:
        return
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode
    from torchao.prototype.qat import MXFakeQuantizeConfig
    from torchao.quantization import PerRow, quantize_
    from torchao.quantization.qat import Float8FakeQuantizeConfig, QATConfig

    configs = {
        "torchao, mxfp4": MXFakeQuantizeConfig(scaling_mode=ScaleCalculationMode.EVEN),
        "torchao, fp8 by rows": Float8FakeQuantizeConfig(granularity=PerRow()),
    }
    for name, config in configs.items():
        model = copy.deepcopy(blocks)
        quantize_(model, QATConfig(activation_config=config, weight_config=config, step="prepare"))
        yield name, model


def _held_bytes(blocks: nn.Module, x: Tensor) -> int:
    storages = {weight.data_ptr(): weight.nbytes for weight in blocks.parameters()}

    def note(saved: Tensor) -> Tensor:
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        blocks(inputs_embeds=x, use_cache=False)
    return sum(storages.values())
