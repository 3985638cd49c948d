"""The kernels of the wire formats. A tile is some whole groups, or a chunk of a long one."""

import triton
import triton.language as tl

from qat_kernels.lowering import wire
from qat_kernels.triton.codes import decode_values
from qat_kernels.triton.noise import random_fraction
from qat_kernels.triton.numbers import (
    FP32_MAX,
    INF,
    MAGNITUDE,
    NAN,
    SIGN,
    bits_of,
    constant,
    float_of,
    load_fp32,
    quotient,
    store_rounded,
    widened,
)
from qat_kernels.triton.places import multiple_of
from qat_kernels.triton.rounding import nearest_codes, round_scaled
from qat_kernels.triton.scales import e8m0_value, power_of_two_scales
from qat_kernels.triton.words import (
    for_each_word,
    joined,
    load_words,
    parted,
    store_in_fours,
    store_words,
)

_EPSILON = tl.constexpr(wire.FP8_EPSILON)
_TRAILER_WORDS = tl.constexpr(wire.FP8_TRAILER // 4)
_HIGHEST_EXPONENT = tl.constexpr(wire.MX4_HIGHEST_EXPONENT)
_LOWEST_THRESHOLD = tl.constexpr(wire.MX4_THRESHOLDS["stochastic"])


@triton.jit(do_not_specialize=["groups", "first_word", "last_word"])
def encode_groups(
    source: tl.tensor,
    result: tl.tensor,
    seed: tl.tensor,
    groups: tl.tensor,
    per_row: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    first_word: tl.tensor,
    last_word: tl.tensor,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    """STAGE is "encode" or "round_trip". A row's FP8 pad words count up from `first_word`."""
    program, group = tl.program_id(0), _group_size(group, TILING)
    number, row, index, start, room, inside = _groups(
        program, groups, per_row, group, length, TILING
    )
    exists, place = number < groups, tl.arange(0, TILING.span)[None, :]
    if TILING.chunked:
        largest, done = tl.zeros(place.shape, tl.int32), tl.zeros((), tl.int64)
        while done < group:
            x = _load_values(source + start, done + place, exists, group, room, inside, TILING)
            largest, done = tl.maximum(largest, bits_of(x) & MAGNITUDE), done + TILING.span
    else:
        x = _load_values(source + start, place, exists, group, room, inside, TILING)
        largest = bits_of(x) & MAGNITUDE
    amax = tl.max(largest, 1, keep_dims=True)
    if PLAN.kind == "mx4":
        encode, stored = _mx4_scales(amax, seed, row, index, PLAN)
    else:
        encode = quotient(PLAN.write.grid.largest, float_of(amax) + constant(_EPSILON))
        encode = tl.where(amax < INF, encode, float_of(tl.full((), NAN, tl.int32)))
        stored = encode

    where = number, exists, start, room, inside, group
    if TILING.chunked:
        done = tl.zeros((), tl.int64)
        while done < group:
            x = _load_values(source + start, done + place, exists, group, room, inside, TILING)
            _write(result, x * encode, stored, done, where, groups, PLAN, TILING, STAGE)
            done += TILING.span
    else:
        _write(result, x * encode, stored, 0, where, groups, PLAN, TILING, STAGE)

    if STAGE == "encode" and PLAN.kind != "mx4":
        trailer = _first_word(number, group) + group // 4
        pad_word = tl.where(index == per_row - 1, last_word, first_word + index).to(tl.int32)
        store_words(result, 0, trailer, bits_of(stored), exists, 4, TILING.aligned)
        store_words(result, 0, trailer + 1, pad_word, exists, 4, TILING.aligned)


@triton.jit(do_not_specialize=["groups"])
def decode_groups(
    source: tl.tensor,
    result: tl.tensor,
    groups: tl.tensor,
    per_row: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    READ: tl.constexpr = PLAN.read
    program, done, group = tl.program_id(0), 0, _group_size(group, TILING)
    if TILING.chunked:
        chunks = ((group - 1) // TILING.span + 1).to(tl.int32)
        program, done = program // chunks, (program % chunks).to(tl.int64) * TILING.span
    number, _, _, start, room, inside = _groups(program, groups, per_row, group, length, TILING)
    exists = number < groups
    if PLAN.kind == "mx4":
        # A thread reads the codes of the 16 bytes that it will write.
        CODES: tl.constexpr = 128 // result.dtype.element_ty.primitive_bitwidth
        first = number.to(tl.int64) * (group // 2 + 1)
        word = done // CODES + tl.arange(0, TILING.span // CODES)[None, :]
        words = load_words(source, first, word, exists, CODES // 2, False, group // 2)
        scales = load_words(source, first + group // 2, word * 0, exists, 1, False)
        values = decode_values(parted(words, 4, CODES, 4), e8m0_value(scales)[:, :, None], READ)
        values = tl.reshape(values, (TILING.count, TILING.span))
    else:
        first = _first_word(number, group)
        word = done // 4 + tl.arange(0, TILING.span // 4)[None, :]
        mask = _in_group(word, exists, group, TILING, 4)
        words = load_words(source, 0, first + word, mask, 4, TILING.aligned)
        scales = float_of(load_words(source, 0, first + group // 4, exists, 4, TILING.aligned))
        codes = tl.reshape(parted(words, 8, 4, 8), (TILING.count, TILING.span))
        values = _fp8_values(decode_values(codes, None, READ), scales, READ)
    place = done + tl.arange(0, TILING.span)[None, :]
    _store_values(result + start, values, place, exists, group, room, inside, TILING)


@triton.jit
def convert_bf16(
    source: tl.tensor,
    result: tl.tensor,
    numel: tl.tensor,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    ALIGNED: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    """With ALIGNED, the bytes start at an even address."""
    start, place = tl.program_id(0).to(tl.int64) * TILE, tl.arange(0, TILE)
    source += start * (2 if STAGE == "decode" else 1)
    result += start * (2 if STAGE == "encode" else 1)
    left = tl.minimum(numel - start, TILE).to(tl.int32)
    # A bound that is odd narrows every access, so only the last tile is given it.
    if WHOLE_TILES or left == TILE:
        _convert_bf16(source, result, place, place < TILE, PLAN, ALIGNED, STAGE)
    else:
        _convert_bf16(source, result, place, place < left, PLAN, ALIGNED, STAGE)


@triton.jit
def _convert_bf16(
    source: tl.tensor,
    result: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    if STAGE != "decode":
        stored = tl.load(source + place, mask)
        values = widened(stored)
        # Widening an fp16 NaN may lose its sign, which c10d keeps.
        sign = stored.to(tl.int16, bitcast=True) if stored.dtype == tl.float16 else bits_of(values)
        nan = sign.to(tl.int32) & SIGN | PLAN.write.grid.nan_code << 16
        halves = tl.where(values == values, bits_of(values) + 0x8000, nan) >> 16
    else:
        halves = load_words(source, 0, place, mask, 2, ALIGNED)
    if STAGE == "encode":
        store_words(result, 0, place, halves, mask, 2, ALIGNED)
    else:
        store_rounded(result + place, _saturated(float_of(halves << 16), PLAN.read.limit), mask)


@triton.jit
def _group_size(group: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    if TILING.exact:
        group = tl.full((), TILING.span, tl.int32)
    else:
        group = multiple_of(group, TILING.group_multiple)
    return group


@triton.jit
def _groups(
    program: tl.tensor,
    groups: tl.tensor,
    per_row: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each group of the tile: its number, its row, its place in the row, where its values
    start, and how many the row has from there on. Then, whether the tile ends inside `length`."""
    # Dividing is far cheaper in 32 bits, which `groups` has wherever it can.
    number = program.to(groups.dtype) * TILING.count + tl.arange(0, TILING.count)[:, None]
    row, index = number // per_row, number % per_row
    length = multiple_of(length, TILING.length_multiple)
    if TILING.short == "each row":
        column = index.to(tl.int64) * group
        start = row.to(tl.int64) * length + column
    else:
        column = number.to(tl.int64) * group
        start = column
    inside = (program.to(tl.int64) + 1) * TILING.count * group <= length
    return number, row, index, start, length - column, inside


@triton.jit
def _in_group(
    place: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    TILING: tl.constexpr,
    EVERY: tl.constexpr = 1,
) -> tl.tensor:
    """The mask of places that are counted in units of `EVERY` values."""
    if not TILING.exact:
        exists = exists & (place < group // EVERY)
    if TILING.used < TILING.span:
        exists = exists & (place < (TILING.used + EVERY - 1) // EVERY)
    return exists


@triton.jit
def _first_word(number: tl.tensor, group: tl.tensor) -> tl.tensor:
    return number.to(tl.int64) * (group // 4 + _TRAILER_WORDS)


@triton.jit
def _load_values(
    starts: tl.tensor,
    place: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    room: tl.tensor,
    inside: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """A bound that is odd narrows every access, so only the tiles that need it are given it."""
    mask = _in_group(place, exists, group, TILING)
    if TILING.short == "none":
        x = load_fp32(starts + place, mask)
    elif TILING.short == "each row":
        x = load_fp32(starts + place, mask & (place < room))
    elif inside:
        x = load_fp32(starts + place, mask)
    else:
        x = load_fp32(starts + place, mask & (place < room))
    return x


@triton.jit
def _store_values(
    starts: tl.tensor,
    values: tl.tensor,
    place: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    room: tl.tensor,
    inside: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    mask = _in_group(place, exists, group, TILING)
    if TILING.short == "none":
        store_rounded(starts + place, values, mask)
    elif TILING.short == "each row":
        store_rounded(starts + place, values, mask & (place < room))
    elif inside:
        store_rounded(starts + place, values, mask)
    else:
        store_rounded(starts + place, values, mask & (place < room))


@triton.jit
def _mx4_scales(
    amax: tl.tensor, seed: tl.tensor, row: tl.tensor, index: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies each group's values, and what multiplies its codes. Both may be NaN."""
    EMAX: tl.constexpr = PLAN.write.grid.emax
    bump_from = PLAN.write.threshold_bits
    if seed is not None:
        noise = (random_fraction(tl.load(seed), row, index) - 1).to(tl.float32)
        threshold = noise * constant(2.0**-24) + constant(_LOWEST_THRESHOLD)
        bump_from = bits_of(threshold) - bits_of(constant(1.0)) + 1
    highest = (_HIGHEST_EXPONENT + EMAX + 127) << 23
    encode, decode = power_of_two_scales(tl.minimum(amax, highest), bump_from, EMAX)
    nan = float_of(tl.full((), NAN, tl.int32))
    return tl.where(amax < INF, encode, nan), tl.where(amax < INF, decode, nan)


@triton.jit
def _write(
    result: tl.tensor,
    scaled: tl.tensor,
    stored: tl.tensor,
    done: tl.tensor,
    where: tl.tuple,
    groups: tl.tensor,
    PLAN: tl.constexpr,
    TILING: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    """Round the tile that starts `done` values into its groups, and store values or codes."""
    WRITE: tl.constexpr = PLAN.write
    READ: tl.constexpr = PLAN.read
    number, exists, start, room, inside, group = where
    if STAGE == "round_trip":
        if PLAN.kind == "mx4":
            values = round_scaled(scaled, stored, None, False, READ)
        else:
            values = _fp8_values(round_scaled(scaled, None, None, False, WRITE), stored, READ)
        place = done + tl.arange(0, TILING.span)[None, :]
        _store_values(result + start, values, place, exists, group, room, inside, TILING)
    else:
        words = joined(nearest_codes(scaled, WRITE), WRITE.grid.bits, 32 // WRITE.grid.bits)
        scales = for_each_word(bits_of(stored), scaled.shape[1], words.shape[1])
        words = tl.where(scales == NAN, 0, words)
        if PLAN.kind == "mx4":
            _store_mx4(result, words, scales >> 23, done, number, groups, group, TILING)
        else:
            word = done // 4 + tl.arange(0, words.shape[1])[None, :]
            mask = _in_group(word, exists, group, TILING, 4)
            word = _first_word(number, group) + word
            store_words(result, 0, word, words, mask, 4, TILING.aligned)


@triton.jit
def _store_mx4(
    result: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    number: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    first, in_words = tl.program_id(0).to(tl.int64) * TILING.count, 0
    if TILING.in_fours:
        store_in_fours(result, words, scales, first, groups // 4)
        in_words = groups // 4 * 4
    if TILING.bytewise and first + TILING.count > in_words:
        left = (number >= in_words) & (number < groups)
        start = number.to(tl.int64) * (group // 2 + 1)
        word = done // 8 + tl.arange(0, words.shape[1])[None, :]
        store_words(result, start, word, words, left, 4, False, group // 2)
        store_words(result, start + group // 2, word, scales, left & (word == 0), 1, False)


@triton.jit
def _fp8_values(elements: tl.tensor, scales: tl.tensor, READ: tl.constexpr) -> tl.tensor:
    """The correctly rounded quotients, in a quarter of the instructions that dividing takes.

    An element has four significant bits. Its quotient is therefore never within 2^-50 of a tie
    unless it is one, and the product in fp64 is closer than that.
    """
    quotients = elements.to(tl.float64) * (1.0 / scales.to(tl.float64))
    return _saturated(quotients.to(tl.float32), READ.limit)


@triton.jit
def _saturated(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Finite values no larger than `LIMIT`. NaN and Inf stay."""
    if LIMIT < FP32_MAX:
        largest = float_of(bits_of(values) & SIGN | bits_of(constant(LIMIT)))
        past = (tl.abs(values) > constant(LIMIT)) & (tl.abs(values) <= constant(FP32_MAX))
        values = tl.where(past, largest, values)
    return values
