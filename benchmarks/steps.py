"""What the casts add to a training step: its time, and the bytes held for the backward pass."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from timing import interleaved
from torch import Tensor, nn
from torch.nn import functional

import qat


class Block(nn.Module):
    """A Llama block with grouped queries, less the rotary embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, width // n, bias=False) for n in (1, 3, 3, 1)
        )
        self.gate, self.up = (nn.Linear(width, width * 8 // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 8 // 3, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (
            layer(normed).unflatten(2, (-1, 64)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class LanguageModel(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.RMSNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.blocks(self.embedding(ids)) @ self.embedding.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def step_rows(size: int, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """From a `size` of 4096 the model has SmolLM2-135M's shape. Below that it is a toy."""
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    shape = (576, 30, 49152) if size >= 4096 else (192, 1, 100)
    model = LanguageModel(*shape).to(device, dtype)
    ids = torch.randint(shape[2], (16, 1024) if on_gpu else (2, 256), device=device)
    models = {"float": model, "mxfp4": qat.prepare(copy.deepcopy(model), None, {"blocks": "mxfp4"})}
    held = {name: _held_bytes(m, ids) for name, m in models.items()}
    times = interleaved(
        {name: _step(m, partial(m, ids)) for name, m in models.items()}, device, rounds
    )
    target = None if on_gpu else 1.15
    yield {
        "case": "Llama step, mxfp4, time",
        "float ms": times["float"] * 1e3,
        "value": times["mxfp4"] / times["float"],
        "target": target,
    }
    yield {
        "case": "Llama step, mxfp4, weights and saved bytes",
        "value": held["mxfp4"] / held["float"],
        "target": 1.05,
    }

    width = size // (2 if on_gpu else 4)
    x = torch.randn(width, width, device=device, dtype=dtype, requires_grad=True)
    specs = "mxfp4", "fp8", "nvfp4", "mxfp8_pretrain", "nvfp4_pretrain"
    layers = {
        spec: qat.layers.QuantLinear(width, width, False, device, dtype, spec=spec)
        for spec in (None, *specs)
    }
    steps = {
        str(spec): _step(layer, lambda layer=layer: layer(x).square().mean())
        for spec, layer in layers.items()
    }
    times = interleaved(steps, device, 3 * rounds)
    for spec in specs:
        yield {
            "case": f"{width}-wide Linear step, {spec}, time",
            "float ms": times["None"] * 1e3,
            "value": times[spec] / times["None"],
        }


def _step(model: nn.Module, loss: Callable[..., Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _held_bytes(model: nn.Module, ids: Tensor) -> int:
    storages = {weight.data_ptr(): weight.nbytes for weight in model.parameters()}

    def note(x: Tensor) -> Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(ids)
    return sum(storages.values())
