"""The register-tiled matrix product behind convolutions and matmul.

A tile of `rows` by `vectors` accumulators stays in registers for a whole reduction. The left
matrix is read in place, a scalar at a time; the right one is packed in panels of the tile's width,
in the order of their use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from farm.backends.cpu.product.accumulators import PairedTile, Tile
from farm.backends.cpu.product.half_tile import HalfTile
from farm.backends.cpu.product.tiling import Tiling

if TYPE_CHECKING:
    from farm.backends.cpu.product.accumulators import Rows, Write
    from farm.loops.emitter import Emitter, Expr, Index, Pointer

    # (batch, row) -> (tap -> where that row's values for the tap start)
    Left = Callable[[Index, Index], Callable[[Index], Pointer]]
    # (batch, tap, k, value): stores a vector of the right matrix's row k
    Put = Callable[[Index, Index, Index, Expr], None]
    # (batch, row, column, count): these results will be written after the reduction
    Announce = Callable[[Index, Index, Index, int], None]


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
    spacing: int = 0,
) -> None:
    """`following` counts the weights behind `right`'s that a later product will use.

    `spacing` is that of the left matrix's rows within one of the problem's lines.
    """
    problem = tiling.problem
    kind = PairedTile if problem.inner.paired else HalfTile if problem.is_half else Tile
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
                        sums = kind(e, tiling, height, widths, initial)
                        if partial:
                            with e.when(chunk > 0):
                                sums.load(partial + tile * tile_size)
                        if announce:
                            for line in e.loop(height):
                                announce(batch, row + line, panel * tiling.width, sum(widths))
                        rows = _rows(e, tiling, left, batch, row, height, spacing)
                        sums.accumulate(rows, chunk * tiling.chunk_depth, right + start, ahead)
                        for done in e.branch(chunk >= tiling.chunks - 1):
                            if done:
                                sums.finish(write, batch, row, panel * tiling.width)
                            elif partial:
                                sums.store(partial + tile * tile_size)


def _rows(
    e: Emitter, tiling: Tiling, left: Left, batch: Index, row: Index, height: int, spacing: int
) -> Rows:
    if tiling.stays_in_line:
        first = left(batch, row)
        return lambda tap: (start + n * spacing for start in [first(tap)] for n in range(height))
    rows = [left(batch, row + line) for line in range(height)]
    return lambda tap: (each(tap) for each in rows)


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
    share = tiling.problem.taps * tiling.turns * tiling.prefetch_pace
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
