"""From a pass of a wire codec to its one launch."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from triton import cdiv, next_power_of_2

from qat_kernels.lowering.wire import WireCall, WirePlan
from qat_kernels.triton.launch import Launcher
from qat_kernels.triton.tiling import LARGEST_TILE, TILE, WARP_TILE, is_sparse, used_of
from qat_kernels.triton.wire_kernels import convert_bf16, decode_groups, encode_groups


@dataclass(frozen=True)
class GroupTiling:
    """A tile of `count` groups, each given `span` places, a power of two.

    Attributes:
        used: As in `Side`.
        exact: Each group fills its span.
        chunked: A group is longer than its span.
        short: Which groups hold fewer values than codes: "none", the "last", or the last of
            "each row". Unless it is "each row", the kernels see the values as one long row.
        group_multiple: The largest power of two, up to 16, that divides the group.
        length_multiple: The same for the length of the rows, where each is short.
        aligned: The bytes start on a word's boundary.
        in_fours: MX4 groups are written four at a time, in whole words.
        bytewise: Some MX4 groups are not.
    """

    count: int
    span: int
    used: int
    exact: bool
    chunked: bool
    short: str
    group_multiple: int
    length_multiple: int
    aligned: bool
    in_fours: bool
    bytewise: bool


def wire(call: WireCall) -> None:
    """Carry out `call`."""
    stage, source, result, plan, rows, length, (per_row, group, _), seed = call
    offset = (source if stage == "decode" else result).data_ptr() % 4 * (stage != "round_trip")
    if plan.kind == "bf16":
        _bf16_launcher(stage, plan, rows * length, offset % 2 == 0)(source, result)
        return
    launch = _group_launcher(stage, plan, rows, length, per_row, group, offset == 0)
    if stage == "decode":
        launch(source, result)
    else:
        launch(source, result, seed)


@lru_cache(maxsize=4096)
def _bf16_launcher(stage: str, plan: WirePlan, numel: int, aligned: bool) -> Launcher:
    constants = plan, TILE, numel % TILE == 0, aligned, stage
    return Launcher(convert_bf16, cdiv(numel, TILE), 8, numel, *constants)


@lru_cache(maxsize=4096)
def _group_launcher(
    stage: str, plan: WirePlan, rows: int, length: int, per_row: int, group: int, aligned: bool
) -> Launcher:
    groups, padding = rows * per_row, per_row * group - length
    short = "none" if padding == 0 else "last" if rows == 1 else "each row"
    length *= 1 if short == "each row" else rows
    # Eight MX4 codes fill a word. Decoding measures nothing, so it need not hold a whole group.
    span = min(max(8, next_power_of_2(group)), TILE if stage == "decode" else LARGEST_TILE)
    used = used_of(span, group)
    count = max(1, (WARP_TILE if is_sparse(span, used) else TILE) // span)
    in_fours = stage == "encode" and plan.kind == "mx4" and aligned and group == span <= 256
    tiling = GroupTiling(
        count=count,
        span=span,
        used=used,
        exact=group == span,
        chunked=group > span,
        short=short,
        group_multiple=gcd(group, 16),
        length_multiple=gcd(length, 16) if short == "each row" else 1,
        aligned=aligned,
        in_fours=in_fours,
        bytewise=not in_fours or groups % 4 != 0,
    )
    # FP8 is decoded in fp64, which takes twice the registers.
    is_heavy = plan.kind != "mx4" and stage != "encode" and count > 1
    per_thread = 64 if is_sparse(span, used) else 16 if is_heavy else 32
    programs, warps = cdiv(groups, count), count * span // (32 * per_thread)
    sizes = groups, per_row, group, length
    if stage == "decode":
        return Launcher(decode_groups, programs * cdiv(group, span), warps, *sizes, plan, tiling)
    # FBGEMM counts from one further off where several rows fill their buckets exactly.
    words = 1 - per_row - (rows > 1 and padding == 0), padding * (plan.kind != "fp8_rowwise")
    return Launcher(encode_groups, programs, warps, *sizes, *words, plan, tiling, stage)
