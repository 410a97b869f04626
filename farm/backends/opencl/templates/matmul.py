"""Matrix products: (..., rows, depth) times weights, or times a batch of computed matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from farm.backends.opencl.finisher import Finisher
from farm.backends.opencl.product import ProductTemplate
from farm.backends.opencl.source import GpuProgram, Memory, lanes_left
from farm.backends.opencl.template import Knobs
from farm.backends.opencl.tiles import Panels, Problem
from farm.backends.signature import Packing
from farm.ir.config import Config

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Pointer


class Matmul(ProductTemplate):
    name = "gpu_matmul"
    ops = ("matmul",)

    @property
    def has_weights(self) -> bool:
        right = self.task.inputs[1]
        return right.constant and len(right.shape) == 2

    def problem(self, knobs: Knobs) -> Problem:
        *batches, depth, columns = self.task.inputs[1].shape
        rows = math.prod(self.task.shape[:-1]) // math.prod(batches)
        return Problem(math.prod(batches), rows, columns, 1, depth)

    def packings(self, config: Config) -> Mapping[int, Packing]:
        panels, right = self.panels(dict(config.knobs)), self.task.inputs[1]

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for k, column in e.grid(*right.shape):
                value = (weights + (k * right.shape[1] + column)).load()
                (packed + panels.place(e, 0, 0, k, column)).store(value)

        return {1: Packing(panels.size, right.dtype, emit)} if self.has_weights else {}

    def emit(
        self, program: GpuProgram, knobs: Knobs, inputs: Sequence[Memory], finish: Finisher
    ) -> None:
        operand, rows = self.task.inputs[0], self.problem(knobs).rows
        right = (
            inputs[1] if self.has_weights else self._pack(program, self.panels(knobs), inputs[1])
        )
        f = program.kernel()

        def left(batch: str, row: str) -> Callable[[str], tuple[str, None]]:
            flat = f"{batch} * {rows} + {row}"
            start = f.offset_of(flat, operand.shape[:-1], operand.strides[:-1], operand.offset)
            return lambda tap: (start, None)

        def write(batch: str, row: str, column: str, value: str, count: str | None) -> None:
            finish(f, f"{batch} * {rows} + {row}", column, value, count)

        self.multiply(program, f, knobs, (inputs[0], right), left, write, operand.strides[-1])

    def _pack(self, program: GpuProgram, panels: Panels, source: Memory) -> Memory:
        """Slices beyond the last repeat it."""
        f, right, problem = program.kernel(), self.task.inputs[1], panels.problem
        packed = program.buffer(right.dtype, panels.size, "scratch")
        (quad,) = f.grid((panels.size // 4,), (self.usual_group,))
        shape = problem.batches, panels.count, problem.depth, panels.slices
        batch, panel, k, own = f.unravel(quad, shape)
        column = f.let(
            f"min({panel} * {panels.width} + 4 * {own}, {(problem.columns - 1) // 4 * 4})"
        )
        *_, down, across = right.strides
        start = f"{right.offset} + {k} * {down} + {column} * {across}"
        at = f.offset_of(batch, right.shape[:-2], right.strides[:-2], start)
        value = f.load_quad(source, at, across, lanes_left(column, problem.columns), "float")
        f.store_quad(packed, f"4 * {quad}", value)
        return packed
