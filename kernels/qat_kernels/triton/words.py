"""Codes side by side in words, and words in memory at any address."""

import triton
import triton.language as tl


@triton.jit
def joined(codes: tl.tensor, SLOT: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each line's codes, `COUNT` to a word, lowest bit first."""
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] // COUNT, COUNT))
    return tl.sum(codes << (tl.arange(0, COUNT) * SLOT), 2)


@triton.jit
def parted(
    words: tl.tensor, SLOT: tl.constexpr, COUNT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The codes of each word, in a new last dimension."""
    return (words[:, :, None] >> (tl.arange(0, COUNT) * SLOT)) & ((1 << BITS) - 1)


@triton.jit
def for_each_word(column: tl.tensor, CODES: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """A column, repeated. Made as `joined` makes words, it lies in the threads that hold them."""
    copies = tl.broadcast_to(column, (column.shape[0], CODES))
    return tl.max(tl.reshape(copies, (column.shape[0], WORDS, CODES // WORDS)), 2)


@triton.jit
def _word_pointers(
    data: tl.tensor, start: tl.tensor, index: tl.tensor, BYTES: tl.constexpr
) -> tl.tensor:
    word: tl.constexpr = tl.int32 if BYTES == 4 else tl.int16 if BYTES == 2 else tl.uint8
    # Counted in words, so that Triton sees which are consecutive.
    return data.to(tl.pointer_type(word)) + (start // BYTES + index)


@triton.jit
def store_words(
    data: tl.tensor,
    start: tl.tensor,
    index: tl.tensor,
    words: tl.tensor,
    mask: tl.tensor,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    end: tl.tensor = None,
) -> None:
    """Store words of `BYTES` bytes, numbered from the byte `start` of `data`.

    Unless they are `ALIGNED`, they go byte by byte, and stop `end` bytes after `start`.
    """
    if ALIGNED and BYTES != 3:
        pointers = _word_pointers(data, start, index, BYTES)
        tl.store(pointers, words.to(pointers.dtype.element_ty), mask)
    else:
        for byte in tl.static_range(BYTES):
            place = index * BYTES + byte
            inside = mask if end is None else mask & (place < end)
            pointers = _word_pointers(data, start, place, 1)
            tl.store(pointers, (words >> (8 * byte)).to(tl.uint8), inside)


@triton.jit
def load_words(
    data: tl.tensor,
    start: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    end: tl.tensor = None,
) -> tl.tensor:
    """The inverse of `store_words`, as int32."""
    if ALIGNED and BYTES != 3:
        words = tl.load(_word_pointers(data, start, index, BYTES), mask, other=0).to(tl.int32)
    else:
        words = 0
        for byte in tl.static_range(BYTES):
            place = index * BYTES + byte
            inside = mask if end is None else mask & (place < end)
            part = tl.load(_word_pointers(data, start, place, 1), inside, other=0)
            words |= part.to(tl.int32) << (8 * byte)
    return words


@triton.jit
def store_in_fours(
    data: tl.tensor, words: tl.tensor, scales: tl.tensor, first: tl.tensor, fours: tl.tensor
) -> None:
    """MX4 groups from number `first` on, as far as the tensor's last whole four.

    The scale's byte moves each group one byte further off a word's boundary, so four groups fill
    whole words. Each of those takes its low bytes from the word before it.
    """
    GROUPS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    SHAPE: tl.constexpr = (GROUPS // 4, 4 * WORDS)
    is_last = tl.arange(0, WORDS)[None, :] == WORDS - 1
    words = words.to(tl.uint32)
    ends = tl.reshape(tl.where(is_last, words >> 8 | scales.to(tl.uint32) << 24, words), SHAPE)
    place = tl.arange(0, 4 * WORDS)[None, :]
    before = tl.gather(ends, tl.broadcast_to(tl.maximum(place - 1, 0), SHAPE), 1)
    shift = (place // WORDS * 8).to(tl.uint32)
    # Two shifts, because one of 32 bits is undefined.
    shifted = tl.reshape(words, SHAPE) << shift | before >> 8 >> (24 - shift)

    four = tl.arange(0, GROUPS // 4)[:, None]
    data = data.to(tl.pointer_type(tl.uint32)) + first // 4 * (4 * WORDS + 1)
    pointers = data + (four * (4 * WORDS + 1) + place)
    exists = four < tl.minimum(fours - first // 4, GROUPS).to(tl.int32)
    tl.store(pointers, shifted, exists)
    tl.store(pointers + 1, ends, exists & (place == 4 * WORDS - 1))
