"""Which part of a tensor each Triton program takes.

A program's tile holds whole blocks where they fit, so that one pass measures and rounds them.
A larger block is cut into chunks, whose programs meet in a table over several passes.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from triton import cdiv, next_power_of_2

from qat_kernels.lowering.layout import Layout

TILE = 4096  # 32 elements for each thread of four warps
LARGEST_TILE = 16384
WARP_TILE = 2048  # what one warp can hold
# Narrower tiles would not fill a 128-byte line of bf16.
_NARROWEST = 64


@dataclass(frozen=True)
class Side:
    """One side of a tile: `count` blocks, each given `span` places, a power of two.

    Attributes:
        exact: Each block fills its span, so the places are consecutive.
        chunked: A block is longer than its span, so several programs share it.
        grouped: The places fall in aligned groups of eight, which can share one Philox call.
        huge: Offsets in the tensor need 64 bits, which take twice the registers.
        used: The places of a span that a block can reach, in whole eighths. Where a thread's
            turn lies past them, the compiler drops its work.
    """

    count: int
    span: int
    exact: bool
    chunked: bool
    grouped: bool
    huge: bool
    used: int

    @property
    def places(self) -> int:
        return self.count * self.span

    def programs(self, size: int, block: int) -> int:
        return cdiv(cdiv(size, block), self.count) * cdiv(block, self.span)


@dataclass(frozen=True)
class Tiling:
    """How the programs cover the layout that `as_tiled` gives.

    Attributes:
        slices: For a stack, whether its slices are the "batches" or the "lines". Otherwise empty.
        short: The tensor's memory ends before its last matrix does.
        in_pairs: Each thread takes two columns of sixteen lines, and not sixteen bytes of a line.
            Random bits triple the registers that an element needs, and this halves the elements.
        width_multiple: The largest power of two, up to 16, that divides the width.
        block_multiple: The same for a block's width.
    """

    lines: Side
    columns: Side
    batched: bool
    across: bool
    whole: bool
    slices: str
    short: bool
    in_pairs: bool
    width_multiple: int
    block_multiple: int

    @property
    def one_pass(self) -> bool:
        return not (self.whole or self.lines.chunked or self.columns.chunked)

    def programs(self, layout: Layout) -> tuple[int, int]:
        """How many programs cover one matrix, down and along."""
        down = self.lines.programs(layout.lines, layout.block_lines)
        return down, self.columns.programs(layout.width, layout.block_width)

    @property
    def warps(self) -> int:
        if self.across:
            # Each thread works out a scale per column, which more lines then share.
            per_thread = 32 if self.in_pairs else 64
        else:
            per_thread = 64 if is_sparse(self.columns.span, self.columns.used) else 32
        return max(1, self.lines.places * self.columns.places // (32 * per_thread))

    @property
    def in_eights(self) -> bool:
        """Whether to load eight consecutive elements into each thread, one by one.

        Rows that are not aligned cannot be read in vectors. Triton would give a thread single
        elements, each with a scale to work out for itself.
        """
        is_small = 1 < self.columns.span <= 128 and self.lines.places * self.columns.places >= 256
        return not self.across and self.width_multiple <= 2 and is_small

    def hands(self, bits: int) -> int:
        """Among how many threads Triton deals the lines of blocks that run across them.

        This follows its rule for coalescing. Were that to change, only the speed would.
        """
        vector = min(2 if self.in_pairs else 128 // bits, self.width_multiple)
        threads = 32 * self.warps * vector // self.columns.places
        return max(1, min(threads, self.lines.places)) if self.across else 1


def as_tiled(layout: Layout) -> Layout:
    """Slices of one line become the lines of one matrix, so that a tile can hold many."""
    if layout.stacked and layout.lines == 1:
        return layout._replace(batches=1, lines=layout.batches, whole=False, stacked=False)
    return layout


@lru_cache(maxsize=4096)
def tiling_of(layout: Layout, run: int = 0, stochastic: bool = False) -> Tiling:
    """With `run`, the tile is long enough in the cast's direction to rotate that many."""
    slices = "" if not layout.stacked else "lines" if layout.lines == 1 else "batches"
    layout = as_tiled(layout)
    line_span, column_span = map(next_power_of_2, (layout.block_lines, layout.block_width))
    narrowest = min(_NARROWEST, next_power_of_2(layout.width))
    run_lines, narrowest = (run, narrowest) if layout.across else (0, max(narrowest, run))
    if layout.whole or line_span * max(column_span, narrowest) > LARGEST_TILE:
        # A run that stays within one warp is rotated with no barrier.
        widest = WARP_TILE // max(run_lines, 16) if run_lines else TILE // min(line_span, 32)
        width = _least_waste(layout.block_width, narrowest, max(widest, narrowest))
        column_span = min(column_span, width)
        line_span = min(line_span, max(TILE // max(column_span, narrowest), run_lines))

    # Blocks across lines get a tile that one warp can hold, which spares barriers.
    tile = WARP_TILE if layout.across and line_span >= layout.block_lines else TILE
    used = used_of(column_span, layout.block_width)
    if not layout.across and is_sparse(column_span, used):
        tile = WARP_TILE
    # Across lines, eight of them share each Philox call.
    fewest_lines = min(8, next_power_of_2(layout.lines)) if layout.across else 1
    lines = max(line_span, fewest_lines, run_lines)
    width = max(column_span, narrowest)
    if column_span >= layout.block_width:
        padded_width = cdiv(layout.width, layout.block_width) * column_span
        width = _least_waste(padded_width, width, max(width, tile // lines))
    if line_span >= layout.block_lines:
        padded_lines = cdiv(layout.lines, layout.block_lines) * line_span
        lines = max(line_span, run_lines, min(tile // width, next_power_of_2(padded_lines)))
    huge = layout.numel > 2**30
    return Tiling(
        _side(layout.lines, layout.block_lines, line_span, lines, huge, line_span),
        _side(layout.width, layout.block_width, column_span, width, huge, used),
        batched=layout.batches > 1,
        across=layout.across,
        whole=layout.whole,
        slices=slices,
        short=layout.missing > 0,
        in_pairs=stochastic and layout.across and max(line_span, run) <= 16 and 2 <= width <= 128,
        width_multiple=gcd(layout.width, 16),
        block_multiple=gcd(layout.block_width, 16),
    )


def holds_runs(layout: Layout, run: int) -> bool:
    """Whether each run of the cast's dimension lies whole, and aligned, in one tile."""
    tiling = tiling_of(layout, run)
    side = tiling.lines if layout.across else tiling.columns
    block = layout.block_lines if layout.across else layout.block_width
    fits = tiling.lines.places * tiling.columns.places <= LARGEST_TILE
    return fits and (side.exact or block % run == side.span % run == 0)


def _side(size: int, block: int, span: int, places: int, huge: bool, used: int) -> Side:
    count = 1 if block > span else places // span
    aligned = block == span or (span >= 8 and (block % 8 == 0 or block == size))
    return Side(count, span, block == span, block > span, aligned and count * span >= 8, huge, used)


def used_of(span: int, block: int) -> int:
    """The places that `block` elements take of `span`, rounded up to an eighth of it."""
    return min(span, block + -block % max(1, span // 8))


def is_sparse(span: int, used: int) -> bool:
    """Whether to give a block few threads, whose last turns can then be dropped."""
    return span >= 512 and used < span


def _least_waste(size: int, smallest: int, largest: int) -> int:
    """The largest power of two in range whose multiples cover `size` within a sixteenth."""
    width = largest
    while width > smallest and -size % width > size // 16:
        width //= 2
    return width
