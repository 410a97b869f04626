"""The register-tiled matrix product behind convolutions and matmul.

A tile of `rows` by `vectors` accumulators stays in registers for a whole reduction. The left
matrix is read in place, a scalar at a time; the right one is packed in panels of the tile's width,
in the order of their use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.backends.cpu.product.accumulators import PairedTile, Tile
from farm.backends.cpu.product.inner import FLOAT32, InnerProduct
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.strides import ceil_div

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Index, Pointer

    # (batch, row) -> (tap -> where that row's values for the tap start)
    Left = Callable[[Index, Index], Callable[[Index], Pointer]]
    # (batch, row, column, value, lanes)
    Write = Callable[[Index, Index, Index, Expr, int], None]
    # (batch, tap, k, value): stores a vector of the right matrix's row k
    Put = Callable[[Index, Index, Index, Expr], None]
    # (batch, row, column, count): these results will be written after the reduction
    Announce = Callable[[Index, Index, Index, int], None]

KNOBS = {
    "rows": range(1, 31),  # the tile's height
    "vectors": range(1, 9),  # the tile's width
    "blocks": range(1, 2**20),  # the rows are cut into this many blocks, each meeting every panel
    "chunks": range(1, 65),  # the reduction is cut into this many
    "unroll": range(1, 9),
    "prefetch": range(2),  # fetch the next panel while this one is in use
}
_MOST_PARTIAL_SUMS = 64 * 1024  # bytes; they live on a thread's stack


@dataclass(frozen=True)
class Problem:
    """`batches` products of a (rows, taps * depth) matrix and a (taps * depth, columns) one.

    The depth is counted in steps of the `inner` product. If the left matrix `has_offset`, that is
    taken from each of its elements, and the columns' sums lie behind the packed weights.
    """

    batches: int
    rows: int
    columns: int
    taps: int
    depth: int
    epilogue_instructions: int = 1
    depth_stride: int = 1
    inner: InnerProduct = FLOAT32
    has_offset: bool = False
    gives_bytes: bool = False


@dataclass(frozen=True)
class Tiling:
    """A config's knobs, worked out for one problem."""

    problem: Problem
    machine: Machine
    rows: int
    vectors: int
    blocks: int = 1
    chunks: int = 1
    unroll: int = 1
    prefetch: int = 0

    @staticmethod
    def of(problem: Problem, machine: Machine, config: Config) -> Tiling:
        knobs = {name: value for name, value in config.knobs if name in KNOBS}
        return Tiling(problem, machine, **knobs)

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.rows, self.rows)

    @property
    def height(self) -> int:
        """Tiles share the rows evenly: 49 rows are 4 of 6 and 5 of 5, not 8 of 6 and a slow 1."""
        return ceil_div(self.problem.rows, self.tiles)

    @property
    def tall_tiles(self) -> int:
        """How many have the full height; the others are a row shorter.

        Where it costs under 1%, all are tall and the last overlaps: that halves the code.
        """
        spare = self.tiles * self.height - self.problem.rows
        return self.tiles if spare * 100 < self.problem.rows else self.tiles - spare

    @property
    def block_tiles(self) -> int:
        return ceil_div(self.tiles, self.blocks)

    @property
    def block_count(self) -> int:
        return ceil_div(self.tiles, self.block_tiles)

    @property
    def lanes(self) -> int:
        """How many totals fit a register."""
        return self.machine.vector_bytes // self.problem.inner.total_bytes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_size(self) -> int:
        """How many packed weights one step of the reduction takes."""
        return self.width * self.problem.inner.depth

    @property
    def panels(self) -> int:
        return ceil_div(self.problem.columns, self.width)

    @property
    def chunk_depth(self) -> int:
        return self.problem.depth // self.chunks

    @property
    def chunk_size(self) -> int:
        return self.problem.taps * self.chunk_depth * self.step_size

    @property
    def packed_size(self) -> int:
        return self.problem.batches * self.panels * self.chunks * self.chunk_size

    @property
    def sums_size(self) -> int:
        """The bytes of the columns' sums."""
        return self.problem.has_offset * self.problem.batches * self.panels * self.width * 4

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_size * self.problem.inner.right_bytes

    @property
    def packed_bytes(self) -> int:
        return self.packed_size * self.problem.inner.right_bytes

    @property
    def prefetch_pace(self) -> int:
        """Weights for each turn of the inner loop."""
        return ceil_div(self.unroll * self.step_size, self.block_tiles)

    @property
    def by_lane(self) -> bool:
        contiguous = self.problem.depth_stride == 1 and not self.problem.inner.paired
        return self.machine.by_lane and contiguous and self.unroll == self.machine.lanes

    @property
    def registers(self) -> int:
        height, inner = self.height, self.problem.inner
        if inner.paired:
            pairs = ceil_div(height, 2)
            return 2 * pairs * self.vectors + max(2 * pairs, 2 * self.vectors) + pairs + 1
        held = height + self.vectors if self.by_lane else min(height, self.vectors) + 1
        return height * self.vectors + held + inner.scratch

    def is_possible(self) -> bool:
        partial_sums = self.block_tiles * self.height * self.vectors * self.machine.vector_bytes
        inner = self.problem.inner
        divides = self.problem.depth % self.chunks == 0 and inner.total == inner.result
        return self.chunks == 1 or (divides and partial_sums <= _MOST_PARTIAL_SUMS)


def pack(e: Emitter, tiling: Tiling, packed: Pointer) -> Iterator[tuple[Index, int, Put]]:
    """Loops over the right matrix's vectors of columns: (first column, lanes, how to store them).

    They are laid out as (batches, panels, chunks, taps, depth, width, the inner product's depth).
    """
    problem, deep = tiling.problem, tiling.problem.inner.depth

    def putter(column: Index, lanes: int) -> Put:
        panel, across = e.divide(column, tiling.width)

        def put(batch: Index, tap: Index, k: Index, value: Expr) -> None:
            step, within = e.divide(k, deep)
            chunk, step = e.divide(step, tiling.chunk_depth) if tiling.chunks > 1 else (0, step)
            start = ((batch * tiling.panels + panel) * tiling.chunks + chunk) * problem.taps + tap
            place = (start * tiling.chunk_depth + step) * tiling.step_size + across * deep + within
            (packed + place).store(e.cast(value, packed.dtype), lanes, deep)

        return put

    for column, lanes in e.vectors(problem.columns):
        yield column, lanes, putter(column, lanes)
    for batch, panel, vector in e.grid(
        problem.batches, tiling.panels, tiling.vectors * problem.has_offset
    ):
        number, lanes = batch * tiling.panels + panel, tiling.lanes
        total = e.register(e.constant(0, lanes, "int32"), lanes)
        for step, within in e.grid(problem.taps * problem.depth, deep):
            first = (number * problem.taps * problem.depth + step) * tiling.step_size
            weights = (packed + (first + vector * lanes * deep + within)).load(lanes, deep)
            total.set(total.value + e.cast(weights, "int32"))
        place = packed + (tiling.packed_size + (number * tiling.vectors + vector) * lanes * 4)
        place.store(e.reinterpret(total.value, "int8"), lanes * 4)


def multiply(
    e: Emitter,
    tiling: Tiling,
    left: Left,
    right: Pointer,
    write: Write,
    announce: Announce | None = None,
    following: Index = 0,
    offset: Expr | None = None,
) -> None:
    """`following` counts the weights behind `right`'s that a later product will use."""
    problem = tiling.problem
    # A block of rows stays in L2 while the panels pass it, and a panel's chunk stays in the
    # nearest cache while the block's tiles pass that.
    for batch, block, panel in e.grid(problem.batches, tiling.block_count, tiling.panels):
        first = block * tiling.block_tiles
        count = tiling.block_tiles
        if tiling.tiles % count:
            count = e.smaller(count, tiling.tiles - first)
        tile_size = tiling.height * tiling.width
        room = tiling.block_tiles * tile_size
        partial = e.stack(room, problem.inner.total, "partial") if tiling.chunks > 1 else None
        for widths in panel_widths(e, tiling, panel):
            initial = _initial_sums(e, tiling, right, batch * tiling.panels + panel, offset)
            for chunk in e.loop(tiling.chunks):
                number = (batch * tiling.panels + panel) * tiling.chunks + chunk
                start = e.let(number * tiling.chunk_size)
                for tile in e.loop(count):
                    ahead = right + _prefetch_start(e, tiling, start, tile, following)
                    for row, height in _tile_rows(e, tiling, first + tile):
                        kind = PairedTile if problem.inner.paired else Tile
                        sums = kind(e, tiling, height, widths, initial)
                        if partial:
                            with e.when(chunk > 0):
                                sums.load(partial + tile * tile_size)
                        if announce:
                            for line in e.loop(height):
                                announce(batch, row + line, panel * tiling.width, sum(widths))
                        rows = [left(batch, row + line) for line in range(height)]
                        sums.accumulate(rows, chunk * tiling.chunk_depth, right + start, ahead)
                        for done in e.branch(chunk >= tiling.chunks - 1):
                            if done:
                                sums.finish(write, batch, row, panel * tiling.width)
                            elif partial:
                                sums.store(partial + tile * tile_size)


def _initial_sums(
    e: Emitter, tiling: Tiling, right: Pointer, panel: Index, offset: Expr | None
) -> Callable[[int], Expr]:
    """What a vector of a row's sums starts from: 0, or what makes up for the left one's offset."""
    lanes = tiling.lanes
    if offset is None:
        return lambda vector: e.constant(0, lanes, tiling.problem.inner.total)
    initial = e.stack(tiling.width, "int32", "initial")
    for at in range(0, tiling.width, lanes):
        sums = (right + (tiling.packed_size + (panel * tiling.width + at) * 4)).load(lanes * 4)
        (initial + at).store(e.reinterpret(sums, "int32") * e.broadcast(-offset, lanes), lanes)
    return lambda vector: (initial + vector * lanes).load(lanes)


def _prefetch_start(
    e: Emitter, tiling: Tiling, chunk_start: Index, tile: Index, following: Index
) -> Index:
    """Where this tile's share of the next chunk begins.

    Weights come from memory. Spreading the next chunk's loads over all of this chunk's tiles
    hides them behind arithmetic; otherwise the first tile waits for every one.
    """
    if not tiling.prefetch:
        return 0
    share = tiling.problem.taps * (tiling.chunk_depth // tiling.unroll) * tiling.prefetch_pace
    last = following + tiling.packed_size - share
    return e.smaller(chunk_start + tiling.chunk_size + tile * share, last)


def panel_widths(e: Emitter, tiling: Tiling, panel: Index) -> Iterator[list[int]]:
    """The lanes in use in each of the panel's vectors; the last panel may be narrower."""
    lanes = tiling.lanes
    whole, rest = divmod(tiling.problem.columns, tiling.width)
    for is_whole in e.branch(panel < whole if rest else True):
        width = tiling.width if is_whole else rest
        yield [min(lanes, width - start) for start in range(0, width, lanes)]


def _tile_rows(e: Emitter, tiling: Tiling, tile: Index) -> Iterator[tuple[Index, int]]:
    """A tile's first row and its height."""
    height, tall = tiling.height, tiling.tall_tiles
    if tall == tiling.tiles:
        yield e.smaller(tile * height, tiling.problem.rows - height), height
        return
    for is_tall in e.branch(tile < tall):
        yield (tile * height, height) if is_tall else (tile * (height - 1) + tall, height - 1)
