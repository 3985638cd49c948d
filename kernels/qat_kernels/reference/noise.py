"""Random numbers that depend only on a seed and a position, from the Philox4x32 generator."""

import torch
from torch import Tensor

from qat_kernels.lowering.plan import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_WORD = 0xFFFFFFFF


def philox(seed: Tensor, row: Tensor, column: Tensor, rounds: int = PHILOX_ROUNDS) -> Tensor:
    """Four random 32-bit words, in a new last dimension, for each int64 (row, column)."""
    key0, key1 = _halves(seed)
    a, b, c, d = *_halves(column), *_halves(row)
    for _ in range(rounds):
        low0, high0 = _halves(a * PHILOX_MULTIPLIERS[0])
        low1, high1 = _halves(c * PHILOX_MULTIPLIERS[1])
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = (key0 + PHILOX_KEY_STEPS[0]) & _WORD, (key1 + PHILOX_KEY_STEPS[1]) & _WORD
    return torch.stack(torch.broadcast_tensors(a, b, c, d), dim=-1)


def element_noise(seed: Tensor, rows: Tensor, length: int, first: Tensor | int = 0) -> Tensor:
    """A number in (0, 1) for each element of the numbered rows. One Philox call gives eight."""
    groups = torch.arange(-(-length // 8), device=seed.device) + first // 8
    words = philox(seed, rows[:, None], groups)
    halves = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(1)[:, :length]
    return (halves.float() + 0.5) / 2**16


def block_noise(seed: Tensor, rows: Tensor, blocks: int, first: Tensor | int = 0) -> Tensor:
    """A number in [0, 1) for each block. Negative columns keep it apart from the elements'."""
    columns = ~(torch.arange(blocks, device=seed.device) + first)
    return (philox(seed, rows[:, None], columns)[..., 0] >> 9).float() / 2**23


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, (value >> 32) & _WORD
