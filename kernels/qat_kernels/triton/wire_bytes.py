"""Codes and scales as 32-bit words, and those words in the bytes of a wire format."""

import triton
import triton.language as tl


@triton.jit
def joined(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each row's codes in words, lowest bit first."""
    COUNT: tl.constexpr = 32 // BITS
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] // COUNT, COUNT))
    return tl.sum(codes << (tl.arange(0, COUNT) * BITS), 2)


@triton.jit
def for_each_word(column: tl.tensor, CODES: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """A column, repeated. Made as `joined` makes words, it lies in the threads that hold them."""
    copies = tl.broadcast_to(column, (column.shape[0], CODES))
    return tl.max(tl.reshape(copies, (column.shape[0], WORDS, CODES // WORDS)), 2)


@triton.jit
def parted(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The lowest `COUNT` codes of each word, in a new last dimension."""
    return (words[:, :, None] >> (tl.arange(0, COUNT) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def load_words(
    data: tl.tensor, word: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    if ALIGNED:
        words = tl.load(data.to(tl.pointer_type(tl.int32)) + word, mask)
    else:
        words = load_bytes(data + 4 * word, tl.where(mask, 4, 0), 4)
    return words


@triton.jit
def store_words(
    data: tl.tensor, word: tl.tensor, words: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    if ALIGNED:
        tl.store(data.to(tl.pointer_type(tl.int32)) + word, words, mask)
    else:
        store_bytes(data + 4 * word, words, tl.where(mask, 4, 0), 4)


@triton.jit
def load_bytes(pointers: tl.tensor, room: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """A number from `BYTES` bytes at any address, or from `room` bytes if that is fewer."""
    words = tl.zeros(pointers.shape, tl.int32)
    for byte in tl.static_range(BYTES):
        words |= tl.load(pointers + byte, byte < room, other=0).to(tl.int32) << (8 * byte)
    return words


@triton.jit
def store_bytes(
    pointers: tl.tensor, words: tl.tensor, room: tl.tensor, BYTES: tl.constexpr
) -> None:
    for byte in tl.static_range(BYTES):
        tl.store(pointers + byte, (words >> (8 * byte)).to(tl.uint8), byte < room)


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
