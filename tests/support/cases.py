"""Random casts and awkward tensors, drawn from any `random.Random`."""

import torch

from qat import Cast, Format
from qat_kernels import cast as options
from qat_kernels.formats import FORMATS
from support import DTYPES

CUSTOM = [Format(3, 0), Format(4, 3, 15, "ieee"), Format(8, 10, specials="ieee"), Format.integer(3)]
BLOCKS = [None, "tensor", "row", 1, 4, 7, 16, 32, 48, 1500, (16, 16), (3, 5), (128, 128), (300, 70)]


def draw_cast(random, **fixed):
    element = fixed.pop("format", None) or random.choice([*FORMATS.values(), *CUSTOM])
    block = fixed["block"] if "block" in fixed else random.choice(BLOCKS)
    # The 16-bit scales share their code, so together they come up as often as each other one.
    scales = ["fp32", "e8m0", "e4m3fn", random.choice(["fp16", "bf16", "e5m7"])]
    scale = fixed.get("scale") or ("fp32" if block is None else random.choice(scales))
    rules = {"e4m3fn": [None, "mse"], "e8m0": [None, 1.3, *options.SCALE_RULES]}
    shared = block == "tensor" or scale == "e4m3fn"
    fields = {
        "block": block,
        "scale": scale,
        "scale_rounding": random.choice(rules.get(scale, [None])),
        "rounding": random.choice(options.ROUNDINGS),
        "overflow": random.choice(options.OVERFLOWS) if element.has_nan else "saturate",
        "gradient": random.choice(options.GRADIENTS),
        "amax": random.choice(["current", "current", 1.0, 1e-30]) if shared else "current",
    }
    return Cast(element, **(fields | fixed))


def draw_tensor(random, finite=False, large=False):
    size = random.randint
    shapes = [
        (size(1, 40), size(1, 200)),
        (size(1, 3000),),
        (3, size(1, 9), size(1, 40)),
        (2, 3, 4, 33),
    ]
    shape = random.choice([(2, 20000), (700, 70), (20, 2100), (2, 130, 160)] if large else shapes)
    generator = torch.Generator().manual_seed(size(0, 2**31))
    x = torch.randn(shape, generator=generator) * random.choice(
        [1, 1, 1e-3, 100, 1e-30, 1e-39, 1e37]
    )
    match random.choice(["plain", "heavy", "sparse", "ties", "bits", "special"]):
        case "heavy":
            x = x * torch.randn(shape, generator=generator).mul(4).exp()
        case "sparse":
            x = x * (torch.rand(shape, generator=generator) < 0.1)
        case "ties":
            x = torch.randint(-64, 65, shape, generator=generator) / 8
        case "bits":
            x = torch.randint(-(2**31), 2**31, shape, generator=generator).int().view(torch.float32)
        case "special":
            x.view(-1)[size(0, x.numel() - 1)] = random.choice(
                [torch.inf, -torch.inf, torch.nan, 3.4028234e38]
            )
    x = x.to(random.choice(DTYPES))
    x = x.nan_to_num(0) if finite else x
    match random.choice(["dense", "dense", "permuted", "permuted", "sliced", "expanded"]):
        case "permuted":
            return x.permute(random.sample(range(x.dim()), x.dim()))
        case "sliced":
            return x[..., ::2]
        case "expanded":
            return x[:1].expand(x.shape)
    return x
