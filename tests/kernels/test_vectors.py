"""Outputs recorded from microxcaling, FBGEMM and Transformer Engine."""

import math

import torch

from qat import Cast
from qat_kernels.functional import rotate
from support import assert_same_values, cast_on, device_of, vectors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def element(name):
    return name.split("_")[-1].replace("e4m3", "e4m3fn")


def outputs(recorded, *endings):
    found = [(key, key.split("/")) for key in recorded if key.endswith(endings)]
    assert len(found) >= 8
    return found


def test_microxcaling(backend):
    recorded = vectors("microxcaling_quantize")
    modes = {"even": "nearest_even", "nearest": "nearest_away", "floor": "toward_zero"}
    for key, (case, name, mode, axis) in outputs(recorded, "axis0", "axis-1"):
        cast = Cast(element(name), 32, "e8m0", rounding=modes[mode])
        assert_same_values(
            cast_on(backend, recorded[f"{case}/x"], cast, int(axis[4:])), recorded[key], key
        )


def test_fbgemm_mx_github(backend):
    recorded = vectors("fbgemm_mx_github")
    rules = {
        "floor": "floor",
        "ceil": "ceil",
        "even_pr2933": 1.5,
        "even_head": math.nextafter(1.75, 2),
    }
    for key, (case, rule, name) in outputs(recorded, "m1", "m2", "m3", "int8"):
        cast = Cast(element(name), 32, "e8m0", rules[rule], "nearest_away")
        assert_same_values(cast_on(backend, recorded[f"{case}/x"], cast), recorded[key], key)


def test_transformer_engine_nvfp4(backend):
    recorded = vectors("te_nvfp4")
    for key, (case, blocks, side, _) in outputs(recorded, "packed"):
        packed, scale, amax = (
            recorded[key.replace("packed", part)] for part in ("packed", "scale", "amax")
        )
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        scale = (scale.view(torch.float8_e4m3fn).float() * amax) * (1 / 2688)
        expected = E2M1[codes.long()] * scale.repeat_interleave(16, 1)

        x, dim = recorded[f"{case}/x"], 0 if side == "col" else 1
        if blocks.endswith("rht"):
            x = rotate(x.to(device_of(backend)), 16, dim, backend).cpu()
            assert_same_values(x.T, recorded[key.replace("packed", "transformed")], key)
        cast = Cast.preset("nvfp4", block=(16, 16) if blocks == "16x16" else 16)
        assert_same_values(cast_on(backend, x.float(), cast, dim).movedim(dim, 1), expected, key)


def test_transformer_engine_fp8_blocks(backend):
    recorded = vectors("te_fp8_blockwise")
    x = recorded["x"].float()
    keys = [key for key in recorded if key.endswith("codes")]
    assert len(keys) >= 6
    for key in keys:
        name, blocks, scale, _ = key.split("/")
        height = int(blocks.split("x")[0])
        decode = recorded[key.replace("codes", "scale_inv")]
        decode = decode.repeat_interleave(height, 0).repeat_interleave(128, 1)[
            : len(x), : x.shape[1]
        ]
        expected = recorded[key].view(getattr(torch, f"float8_{element(name)}")).float() * decode
        cast = Cast(element(name), (height, 128), *(("e8m0", "rceil") if scale == "pow2" else ()))
        assert_same_values(cast_on(backend, x, cast), expected, key)
