"""The update of a stored amax, as one program."""

import triton
import triton.language as tl

from qat_kernels.lowering import call
from qat_kernels.triton.numbers import INF, bits_of, constant

_DECAY = tl.constexpr(call.AMAX_DECAY)
_REPLAY_WORDS = tl.constexpr(2 * call.REPLAYABLE_PASSES)


# One compiled kernel serves every expert of a layer.
@triton.jit(do_not_specialize=["row"])
def update_row(
    current: tl.tensor,
    stored: tl.tensor,
    result: tl.tensor,
    pass_id: tl.tensor,
    replay: tl.tensor,
    row: tl.tensor,
    LENGTH: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """The arguments are `AmaxUpdate`'s, and `result` gets the amax that was stored before."""
    amax, place = tl.load(current), tl.arange(0, LENGTH)
    cells = stored + row * LENGTH + place
    values = tl.load(cells)
    largest = tl.max(values)
    before = tl.where(largest > 0, largest, amax)
    tl.store(result, before)

    if pass_id is not None:
        word = tl.arange(0, _REPLAY_WORDS)
        words = replay + word
        newest = tl.where(word == 0, tl.load(pass_id), bits_of(before).to(tl.int64))
        pairs = tl.where(word < 2, newest, tl.load(words - 2, word >= 2, other=0))
        tl.debug_barrier()  # every thread has read before any overwrites its neighbour's value
        tl.store(words, pairs)

    if RULE != "read":
        if RULE == "delayed":
            values = tl.where(place == 0, amax, tl.load(cells - 1, place > 0, other=0.0))
        elif RULE == "running":
            values = tl.maximum(values * constant(_DECAY), amax)
        else:
            values = tl.maximum(values, amax)
        tl.debug_barrier()
        tl.store(cells, values, (bits_of(amax) > 0) & (bits_of(amax) < INF))
