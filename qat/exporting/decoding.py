"""A quantized checkpoint's tensors, as the float checkpoint that they stand for would hold them.

transformers' own decoders round through bf16, and drop the global scale of NVFP4 experts.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from qat.exporting import rotation
from qat.model.families import DECODED_METHODS

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_SCALES = ("weight_scale", "weight_scale_inv")
# What describes a cast, and so is no part of the float model.
_DESCRIPTIONS = re.compile(
    r"\.(weight_(packed|shape|g_idx|scale_inv)|"
    r"(weight|input|output|[qkv])_((global_)?scale|zero_point))$"
)


class Decoder:
    """Decodes the tensors with these `keys`, which `read` gives, under a `quantization_config`.

    Attributes:
        groups: The config group of each quantized layer or stack, by its name in the files.
        decoded: The key of each decoded tensor, with that name.
        keys: Those of the float checkpoint.

    Raises:
        ValueError: The config asks for something that decoding the weights would leave out.
    """

    def __init__(
        self, config: dict[str, Any], keys: Collection[str], read: Callable[[str], Tensor]
    ) -> None:
        check_method(config)
        self.config, self._stored, self._read = config, keys, read
        if config["quant_method"] == "mxfp4":
            names = [key.removesuffix("_blocks") for key in keys if key.endswith("_blocks")]
            self.groups = {
                name: {"weights": _arguments(4, "group", group_size=32)} for name in names
            }
            self.decoded = {name: name for name in names}
            spent = {f"{name}_{leaf}" for name in names for leaf in ("blocks", "scales")}
        else:
            names = [key.rpartition(".")[0] for key in keys if key.endswith(_SCALES)]
            self.groups = {name: self._group(name) for name in names}
            self.decoded = {f"{name}.weight": name for name in names}
            spent = set(filter(_DESCRIPTIONS.search, keys))
            spent |= {f"{name}.{rotation.LEAF}" for name in names}
        self.keys = list(dict.fromkeys([*self.decoded, *(k for k in keys if k not in spent)]))

    def tensor(self, key: str, on_meta: bool = False) -> Tensor:
        """One of `keys`: in fp32 if it is decoded, and otherwise as it is stored."""
        if (name := self.decoded.get(key)) is None:
            x = self._read(key)
            if x.element_size() == 1 and x.dtype != torch.bool:
                raise ValueError(f"{key} holds codes in a layout that qat cannot decode")
            return x.to("meta") if on_meta else x
        if self.config["quant_method"] == "mxfp4":
            blocks, scales = self._read(f"{name}_blocks"), self._read(f"{name}_scales")
            if on_meta:
                return torch.empty(
                    len(blocks), 32 * blocks.shape[2], blocks.shape[1], device="meta"
                )
            values = e2m1_values(blocks) * _scale_values(scales)[..., None]
            return values.flatten(2).mT.contiguous()
        try:
            return self._weight(name, on_meta)
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"cannot decode {name}: {error}") from None

    def part(self, name: str, *leaves: str) -> Tensor | None:
        """The first of these tensors that the layer has."""
        keys = [key for leaf in leaves if (key := f"{name}.{leaf}") in self._stored]
        return self._read(keys[0]) if keys else None

    def _weight(self, name: str, on_meta: bool) -> Tensor:
        arguments = self.groups[name]["weights"]
        codes, shape = self.part(name, "weight_packed", "weight"), self.part(name, "weight_shape")
        kind = arguments["type"], arguments["num_bits"]
        if codes is None or codes.dim() != 2 or codes.dtype not in _STORAGE.get(kind, ()):
            raise ValueError(f"its tensors are not in a layout for {kind[0]}{kind[1]}")
        rows, width = len(codes), codes.shape[1] * 8 * codes.element_size() // kind[1]
        width = width if shape is None else int(shape[1])
        if on_meta:
            return torch.empty(rows, width, device="meta")
        values = _values(codes, kind[1])[:, :width]
        height, run = _block(arguments, rows, width)
        grid = -(-rows // height), -(-width // run)
        order = self.part(name, "weight_g_idx")
        if order is None or (order < 0).any():
            order = torch.arange(width) // run

        def spread(each: Tensor) -> Tensor:
            if each.numel() != grid[0] * grid[1] or (each.dim() == 2 and each.shape != grid):
                raise ValueError(f"its scales are {tuple(each.shape)}; its config needs {grid}")
            return each.reshape(grid)[torch.arange(rows) // height][:, order.long()]

        if not arguments.get("symmetric", True):
            zeros = self._read(f"{name}.weight_zero_point")
            is_packed = zeros.dtype == torch.int32
            zeros = _values(zeros.T, kind[1]).T[: grid[0]] if is_packed else zeros.float()
            values = values - spread(zeros)
        scales = _scale_values(self.part(name, *_SCALES))
        if arguments["strategy"] == "tensor_group":
            scales = scales / self._read(f"{name}.weight_global_scale").float()
        values, signs = values * spread(scales), self.part(name, rotation.LEAF)
        return values if signs is None else rotation.undone(values, signs)

    def _group(self, name: str) -> dict[str, Any]:
        if self.config["quant_method"] == "fp8":
            return _fp8_group(self.config)
        groups = [x for x in self.config["config_groups"].values() if x.get("weights")]
        for matches in (
            lambda target: target == name,
            lambda target: target.startswith("re:") and re.match(target[3:], name),
            lambda target: target == "Linear" or len(groups) == 1,
        ):
            if found := [group for group in groups if any(map(matches, group["targets"]))]:
                return found[0]
        raise ValueError(f"{name} is quantized, and no config group names it")


_STORAGE = {
    ("float", 8): (torch.float8_e4m3fn,),
    ("float", 4): (torch.uint8,),
    ("int", 8): (torch.int8, torch.int32),
    ("int", 4): (torch.int32,),
}


def check_method(config: dict[str, Any]) -> None:
    """Raise ValueError unless decoded weights are all that the model needs to run in float."""
    if (method := config.get("quant_method")) not in DECODED_METHODS:
        known = ", ".join(DECODED_METHODS)
        raise ValueError(f"its quant_method is {method!r}, and qat decodes {known}")
    transforms = config.get("transform_config") or {}
    if transforms.get("config_groups") and not rotation.is_ours(transforms):
        raise ValueError("its weights are rotated (transform_config) in a way that qat cannot undo")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are stored as {sparse}, which qat cannot decode")


def _arguments(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float", "strategy": strategy, **more}


def _fp8_group(config: dict[str, Any]) -> dict[str, Any]:
    """`quant_method: fp8` in the terms of compressed-tensors."""
    block, dynamic = config.get("weight_block_size"), config.get("activation_scheme") != "static"
    weights = _arguments(8, "block", block_structure=block) if block else _arguments(8, "tensor")
    strategy = "tensor" if not dynamic else "group" if block else "token"
    inputs = _arguments(8, strategy, group_size=block and block[1], dynamic=dynamic)
    return {"weights": weights, "input_activations": inputs}


def _block(arguments: dict[str, Any], rows: int, width: int) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    strategy = arguments["strategy"]
    if strategy in ("group", "tensor_group"):
        return 1, arguments["group_size"]
    blocks = {"tensor": (rows, width), "channel": (1, width)}
    return blocks[strategy] if strategy != "block" else tuple(arguments["block_structure"])


def _values(codes: Tensor, bits: int) -> Tensor:
    if codes.dtype == torch.uint8:
        return e2m1_values(codes)
    if codes.dtype != torch.int32:
        return codes.float()
    # Each word holds integers from its lowest bits up, with an offset.
    unsigned = codes.contiguous().view(torch.uint8)
    return (_nibbles(unsigned) if bits == 4 else unsigned).float() - 2 ** (bits - 1)


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def e2m1_values(codes: Tensor) -> Tensor:
    """The two e2m1 values in each byte, the low one first, in fp32."""
    return torch.tensor(_E2M1, dtype=torch.float32)[_nibbles(codes).int()]


def _scale_values(scales: Any) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
