"""Winograd's products, less those for outputs past the image's lower and right edges.

The last row of patches needs only the first rows of positions, and likewise the last column. So
the positions fall into up to four rectangles, and each has a product over its own patches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from farm.backends.cpu.product import tiles
from farm.backends.cpu.product.tiling import Tiling
from farm.backends.toom import Transforms
from farm.ir.strides import ceil_div

if TYPE_CHECKING:
    from farm.backends.cpu.product.planes import Planes
    from farm.loops.emitter import Emitter, Index, Pointer


@dataclass(frozen=True)
class Part:
    """Some rows and columns of the positions, and how much of the `grid` of patches needs them."""

    rows: range
    columns: range
    side: int
    patches: tuple[int, ...]
    grid: tuple[int, ...]

    @property
    def positions(self) -> list[int]:
        return [row * self.side + column for row in self.rows for column in self.columns]

    def tiling(self, whole: Tiling) -> Tiling:
        problem = replace(whole.problem, batches=len(self.positions), rows=math.prod(self.patches))
        return replace(whole, problem=problem)

    def multiply(
        self, e: Emitter, whole: Tiling, data: Planes, weights: Pointer, sums: Planes, later: int
    ) -> None:
        """Sums that aren't needed are 0, or transforming them could report an overflow."""

        def position(number: Index) -> Index:
            row, column = e.divide(number, len(self.columns))
            return (self.rows.start + row) * self.side + self.columns.start + column

        def at(planes: Planes, number: Index, row: Index) -> Pointer:
            batch, down, across = e.unravel(row, self.patches)
            patch = (batch * self.grid[1] + down) * self.grid[2] + across
            return planes.at(position(number), patch)

        for number in e.loop(len(self.positions) * (self.patches != self.grid)):
            for patch in e.loop(math.prod(self.grid)):
                _, down, across = e.unravel(patch, self.grid)
                is_needed = e.within((down, self.patches[1]), (across, self.patches[2]))
                for needed in e.branch(is_needed):
                    if not needed:
                        e.clear(sums.at(position(number), patch), sums.channels)
        tiles.multiply(
            e,
            self.tiling(whole),
            lambda number, row: lambda tap: at(data, number, row),
            weights,
            lambda number, row, column, value, lanes: (at(sums, number, row) + column).store(
                value, lanes
            ),
            following=later,
        )


def parts(transforms: Transforms, shape: Sequence[int]) -> list[Part]:
    """For a result of this shape."""
    size, side = transforms.size, transforms.side

    def stretches(length: int) -> Iterator[tuple[range, int]]:
        count = ceil_div(length, size)
        needed = transforms.needed(length % size or size) if count > 1 else side
        yield range(needed), count
        if needed < side:
            yield range(needed, side), count - 1

    grid = shape[0], ceil_div(shape[1], size), ceil_div(shape[2], size)
    return [
        Part(rows, columns, side, (shape[0], down, across), grid)
        for (rows, down), (columns, across) in itertools.product(*map(stretches, shape[1:3]))
    ]


def multiply(
    e: Emitter, whole: Tiling, parts: Sequence[Part], data: Planes, weights: Pointer, sums: Planes
) -> None:
    """The weights are packed part by part."""
    later = whole.packed_size
    for part in parts:
        size = part.tiling(whole).packed_size
        later -= size
        part.multiply(e, whole, data, weights, sums, later)
        weights += size
