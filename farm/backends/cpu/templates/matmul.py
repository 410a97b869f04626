"""Matrix products: (..., rows, depth) times weights, or times a batch of computed matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from farm.backends.cpu.product import tiles
from farm.backends.cpu.product.tiled import TiledTemplate
from farm.backends.cpu.product.tiles import Problem, Tiling
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.loops.addressing import offset_of
from farm.operators.steps import instructions

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Index, Pointer


class Matmul(TiledTemplate):
    name = "matmul"
    ops = ("matmul",)

    @property
    def has_weights(self) -> bool:
        right = self.task.inputs[1]
        return right.constant and len(right.shape) == 2

    def problem(self, knobs: Mapping[str, int]) -> Problem:
        left, right = self.task.inputs
        batches = math.prod(right.shape[:-2])
        return Problem(
            batches=batches,
            rows=math.prod(left.shape[:-1]) // batches,
            columns=right.shape[-1],
            taps=1,
            depth=left.shape[-1],
            tail_instructions=instructions(self.task.tail),
            depth_stride=left.strides[-1],
        )

    def packings(self, config: Config) -> Mapping[int, Packing]:
        tiling, (depth, columns) = self.tiling(config), self.task.inputs[1].shape[-2:]

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for column, lanes, put in tiles.pack(e, tiling, packed):
                for k in e.loop(depth):
                    put(0, 0, k, (weights + (k * columns + column)).load(lanes))

        packing = Packing(tiling.packed_size, tiling.problem.inner.right, emit)
        return {1: packing} if self.has_weights else {}

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, right = inputs
        tiling, operand = self.tiling(config), self.task.inputs[0]
        rows = tiling.problem.rows
        if not self.has_weights:
            right = self._pack_while_running(e, tiling, right)

        def left(batch: Index, row: Index) -> Callable[[Index], Pointer]:
            shape, strides = operand.shape[:-1], operand.strides[:-1]
            if tiling.problem.batches == 1:
                offset = offset_of(e, row, shape, strides)
            else:
                offset = offset_of(e, batch, shape[:-1], strides[:-1]) + row * strides[-1]
            return lambda tap: source + offset

        tiles.multiply(
            e,
            tiling,
            left,
            right,
            lambda batch, row, column, value, lanes: finish(
                batch * rows + row, column, value, lanes
            ),
            lambda batch, row, column, count: finish.prefetch(batch * rows + row, column, count),
        )

    def _pack_while_running(self, e: Emitter, tiling: Tiling, source: Pointer) -> Pointer:
        problem, right = tiling.problem, self.task.inputs[1]
        down, across = right.strides[-2:]
        packed = e.workspace(tiling.packed_size, source.dtype, "packed")
        whole, rest = divmod(problem.columns, tiling.width)
        for batch, panel in e.grid(problem.batches, tiling.panels):
            matrix = source + offset_of(e, batch, right.shape[:-2], right.strides[:-2])
            for is_whole in e.branch(panel < whole if rest else True):
                for k in e.loop(problem.depth):
                    origin = matrix + (k * down + panel * (tiling.width * across))
                    number = (batch * tiling.panels + panel) * problem.depth + k
                    line = packed + number * tiling.width
                    if not is_whole:
                        # Stale values in the unused lanes could be denormal, and so slow.
                        e.clear(line, tiling.width)
                    for column, lanes in e.vectors(tiling.width if is_whole else rest):
                        (line + column).store((origin + column * across).load(lanes, across), lanes)
        return packed
