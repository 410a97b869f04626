"""Matrix products: (..., rows, depth) times weights, or times a batch of computed matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from farm.backends.cpu.product import tiles
from farm.backends.cpu.product.staging import Staging
from farm.backends.cpu.product.tiled import TiledTemplate
from farm.backends.cpu.product.tiles import Problem, Tiling
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.ir.task import Operand
from farm.loops import addressing
from farm.loops.addressing import offset_of

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Index, Pointer


class MatmulTemplate(TiledTemplate):
    name = "matmul"
    ops = ("matmul",)

    @property
    def has_weights(self) -> bool:
        right = self.task.inputs[1]
        return right.constant and len(right.shape) == 2

    @property
    def is_staged(self) -> bool:
        """Whether the left matrix is first copied, as the inner product can't read it in place."""
        left, deep = self.task.inputs[0], self.inner.depth
        is_whole = deep == 1 or (left.strides[-1] == 1 and left.shape[-1] % deep == 0)
        return not (left.dtype == self.inner.left and is_whole)

    def problem(self, knobs: Mapping[str, int]) -> Problem:
        left, right, *_ = self.task.inputs
        batches, stride = math.prod(right.shape[:-2]), 1 if self.is_staged else left.strides[-1]
        return self.whole_problem(batches, right.shape[-1], 1, left.shape[-1], stride)

    def packings(self, config: Config) -> Mapping[int, Packing]:
        tiling, (depth, columns) = self.tiling(config), self.task.inputs[1].shape[-2:]

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for column, lanes, put in tiles.pack(e, tiling, packed):
                for k in e.loop(depth):
                    put(0, 0, k, (weights + (k * columns + column)).load(lanes))

        packing = Packing(tiling.packed_size + tiling.sums_size, self.inner.right, emit)
        return {1: packing} if self.has_weights else {}

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, right, *zero_point = inputs
        tiling, operand = self.tiling(config), self.task.inputs[0]
        rows, staging = tiling.problem.rows, Staging(e, self.inner, zero_point)
        if self.is_staged:
            depth, copy = operand.shape[-1], staging.workspace(math.prod(operand.shape))
            for row, line in addressing.rows(e, operand, source):
                staging.copy(line, copy + row * depth, depth, operand.strides[-1])
            source, operand = copy, Operand.dense(operand.shape)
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
            offset=staging.offset,
        )

    def _pack_while_running(self, e: Emitter, tiling: Tiling, source: Pointer) -> Pointer:
        problem, right = tiling.problem, self.task.inputs[1]
        down, across = right.strides[-2:]
        packed = e.workspace(tiling.packed_size, self.inner.right, "packed")
        (whole, rest), deep = divmod(problem.columns, tiling.width), self.inner.depth
        for batch, panel in e.grid(problem.batches, tiling.panels):
            matrix = source + offset_of(e, batch, right.shape[:-2], right.strides[:-2])
            start = packed + (batch * tiling.panels + panel) * (problem.depth * tiling.step_size)
            for is_whole in e.branch(panel < whole if rest else True):
                # Stale values in the unused lanes could be denormal, and so slow.
                if not is_whole or right.shape[-2] % deep:
                    e.clear(start, problem.depth * tiling.step_size)
                for k in e.loop(right.shape[-2]):
                    origin = matrix + (k * down + panel * (tiling.width * across))
                    step, within = e.divide(k, deep)
                    line = start + (step * tiling.step_size + within)
                    for column, lanes in e.vectors(tiling.width if is_whole else rest):
                        value = e.cast((origin + column * across).load(lanes, across), line.dtype)
                        (line + column * deep).store(value, lanes, deep)
        return packed
