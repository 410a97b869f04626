"""A matrix product, and how a config cuts it into tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from farm.backends.cpu.product.inner import FLOAT32, InnerProduct
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.strides import ceil_div

KNOBS = {
    "rows": range(1, 31),  # the tile's height
    "vectors": range(1, 9),  # the tile's width
    "blocks": range(1, 2**20),  # the rows are cut into this many blocks, each meeting every panel
    "chunks": range(1, 65),  # the reduction is cut into this many
    "unroll": range(1, 9),
    "prefetch": range(2),  # fetch the next panel while this one is in use
}
_MOST_PARTIAL_SUMS = 64 * 1024  # bytes; they live on a thread's stack
# A float32 sum of more steps than the first is cut into runs of the second.
_LONGEST_SUM, _RUN = 5120, 256
# Float16 sums are cut into shorter runs, and only so many of those are added in float16.
_HALF_RUN, MOST_HALF_RUNS = 64, 36


@dataclass(frozen=True)
class Problem:
    """`batches` products of a (rows, taps * depth) matrix and a (taps * depth, columns) one.

    The depth is counted in steps of the `inner` product. If the left matrix `has_offset`, that is
    taken from each of its elements, and the columns' sums lie behind the packed weights. If it
    `flips`, its unsigned bytes are made signed as they are loaded. A `line` is how many rows are
    evenly spaced, if not all are: the pixels in a row of an image. A float16 sum is cut into runs
    of `half_run` steps, which are added in float32 if there are more than `half_runs`.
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
    flips: bool = False
    line: int = 0
    half_run: int = _HALF_RUN
    half_runs: int = 0

    @property
    def is_half(self) -> bool:
        return self.inner.total == "float16"

    @property
    def run(self) -> int:
        """The steps in each part of a long sum. Rounding errors grow with a sum's length."""
        return self.half_run if self.is_half else _RUN

    @property
    def runs(self) -> int:
        longest = {"float32": _LONGEST_SUM, "float16": self.half_run}.get(
            self.inner.total, math.inf
        )
        if self.taps * self.depth <= longest:
            return 1
        if self.depth <= self.run:
            return ceil_div(self.taps, self.run // self.depth)
        return self.taps * ceil_div(self.depth, self.run)

    @property
    def result(self) -> str:
        """The type of a finished sum."""
        return "float32" if self.is_half and self.runs > self.half_runs else self.inner.total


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
    def turns(self) -> int:
        """Of the inner loop, in one tap of a chunk."""
        return self.chunk_depth // self.unroll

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
        """Whether a row's values for several steps are loaded at once, and used lane by lane."""
        contiguous = self.problem.depth_stride == 1 and not self.problem.inner.paired
        return self.machine.by_lane and contiguous

    @property
    def stays_in_line(self) -> bool:
        """Whether each tile lies within a line, so that one address finds all its rows."""
        return self.by_lane and self.problem.line > 0 and self.problem.line % self.height == 0

    @property
    def steps_in_a_load(self) -> int:
        """Of a row of the left matrix."""
        inner = self.problem.inner
        return self.machine.vector_bytes // (inner.depth * inner.left_bytes) if self.by_lane else 1

    @property
    def registers(self) -> int:
        height, inner = self.height, self.problem.inner
        if inner.paired:
            pairs = ceil_div(height, 2)
            return 2 * pairs * self.vectors + max(2 * pairs, 2 * self.vectors) + pairs + 1
        held = height + self.vectors if self.by_lane else min(height, self.vectors) + 1
        return height * self.vectors + held + inner.scratch + self.problem.flips

    def is_possible(self) -> bool:
        partial_sums = self.block_tiles * self.height * self.vectors * self.machine.vector_bytes
        divides = self.problem.depth % self.chunks == 0 and not self.problem.is_half
        return self.chunks == 1 or (divides and partial_sums <= _MOST_PARTIAL_SUMS)
