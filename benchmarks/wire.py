"""Each wire codec against a copy of its input, and beside the originals that are installed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from casts import ONE_PASS, sources
from timing import interleaved
from torch import Tensor

from qat import wire

Step = Callable[[Tensor], Tensor]
# The most time over a copy that each step should take on a CPU.
CODECS = {
    wire.PaddedFP8Rowwise(): {"encode": 2, "round trip": 2},
    wire.FP8Rowwise(): {},
    wire.MX4(): {"encode": 2, "round trip": 2},
    wire.BF16(): {"round trip": 1.5},
}


def codec_rows(size: int, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    calls = 10 if device.type == "cuda" else 1
    for dtype, x in sources(size, device).items():
        for codec, targets in CODECS.items():
            data = codec.encode(x)
            steps = {
                "encode": partial(codec.encode, x),
                "decode": partial(codec.restore, data, size, x.dtype, check=False),
                "round trip": partial(codec, x),
            }
            times = interleaved({"copy": x.clone, **steps}, device, rounds, calls)
            for step in steps:
                moved = x.nbytes + (x.nbytes if step == "round trip" else data.nbytes)
                yield {
                    "case": f"{codec.name}, {step}",
                    "dtype": dtype,
                    "copy ms": times["copy"] * 1e3,
                    "value": times[step] / times["copy"],
                    "target": ONE_PASS * moved / (2 * x.nbytes) if x.is_cuda else targets.get(step),
                }


def original_rows(size: int, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """In fp32, which is all that they take on a CPU."""
    x = torch.randn(size, size, device=device)
    for name, codec, encode, decode in _originals():
        steps = {
            "encode": (partial(codec.encode, x), partial(encode, x)),
            "decode": (partial(codec.decode, codec.encode(x)), partial(decode, encode(x))),
            "round trip": (partial(codec, x), lambda e=encode, d=decode: d(e(x))),
        }
        for step, (ours, theirs) in steps.items():
            times = interleaved({"ours": ours, "theirs": theirs}, device, rounds)
            yield {
                "case": f"{name}, {step}",
                "ours ms": times["ours"] * 1e3,
                "theirs over ours": times["theirs"] / times["ours"],
            }


def _originals() -> Iterator[tuple[str, wire.Codec, Step, Step]]:
    c10d = torch.ops.quantization
    yield "c10d bf16", wire.BF16(), c10d._FloatToBfloat16Quantized, c10d._Bfloat16QuantizedToFloat
    if find_spec("fbgemm_gpu") is not None:
        from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32

        yield "FBGEMM MX4", wire.MX4(), fp32_to_mx4, mx4_to_fp32
