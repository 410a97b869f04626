"""Transposed convolution, as one small convolution for each phase of the stride.

The output pixels of one phase all use the same few taps, so no zeros are inserted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from farm.backends.cpu.product import tiles
from farm.backends.cpu.product.tiled import TiledTemplate
from farm.backends.cpu.product.tiling import Problem
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.strides import ceil_div
from farm.ir.task import Task
from farm.loops.addressing import pixel
from farm.operators.conv import Deconv
from farm.operators.steps import instructions

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Expr, Index, Pointer


class Transposed(TiledTemplate):
    name = "deconv"
    ops = ("deconv",)

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        self.image, weights = task.inputs
        deconv = task.operator
        assert isinstance(deconv, Deconv)
        self.groups, self.strides, self.pads = deconv.groups, deconv.strides, deconv.pads_before
        channels, self.filters, *self.window = weights.shape
        # The weights are already spread out by these, with zeros between.
        self.dilations = deconv.dilations
        self.channels: int = channels // self.groups
        self.taps = tuple(map(ceil_div, self.window, self.strides))
        self.phases = (*self.strides, self.groups)
        self.cells = (task.shape[0], *map(ceil_div, task.shape[1:3], self.strides))

    def problem(self, knobs: Mapping[str, int]) -> Problem:
        return Problem(
            batches=math.prod(self.phases),
            rows=math.prod(self.cells),
            columns=self.filters,
            taps=math.prod(self.taps),
            depth=self.channels,
            epilogue_instructions=instructions(self.task.epilogue) + 10,
        )

    def packings(self, config: Config) -> Mapping[int, Packing]:
        """Taps that fall outside the image read zeros from behind the packed weights."""
        tiling, area = self.tiling(config), math.prod(self.window)

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for column, lanes, put in tiles.pack(e, tiling, packed):
                for group, k, y, x in e.grid(self.groups, self.channels, *self.window):
                    (up, phase_y), (back, phase_x) = self._tap(e, 0, y), self._tap(e, 1, x)
                    phase = (phase_y * self.strides[1] + phase_x) * self.groups + group
                    first = ((group * self.channels + k) * self.filters + column) * area
                    value = (weights + (first + y * self.window[1] + x)).load(lanes, area)
                    put(phase, up * self.taps[1] + back, k, value)

        return {1: Packing(tiling.packed_size + self.channels, tiling.problem.inner.right, emit)}

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, weights = inputs
        tiling, image = self.tiling(config), self.image
        _, height, width, _ = self.task.shape

        def left(phase: Index, row: Index) -> Callable[[Index], Pointer]:
            phase_y, phase_x, group = e.unravel(phase, self.phases)
            batch, cell_y, cell_x = e.unravel(row, self.cells)
            ahead_y, first_y = e.divide(phase_y + self.pads[0], self.strides[0])
            ahead_x, first_x = e.divide(phase_x + self.pads[1], self.strides[1])

            def at(tap: Index) -> Pointer:
                up, back = e.unravel(tap, self.taps)
                y, x = cell_y + ahead_y - up, cell_x + ahead_x - back
                place = pixel(source + group * self.channels, image, batch, y, x)
                inside = e.within(
                    (y, image.shape[1]),
                    (x, image.shape[2]),
                    *self._real_tap(e, 0, first_y + up * self.strides[0]),
                    *self._real_tap(e, 1, first_x + back * self.strides[1]),
                )
                return e.either(inside, place, weights + tiling.packed_size)

            return at

        def write(phase: Index, row: Index, column: Index, value: Expr, lanes: int) -> None:
            phase_y, phase_x, group = e.unravel(phase, self.phases)
            batch, cell_y, cell_x = e.unravel(row, self.cells)
            y, x = cell_y * self.strides[0] + phase_y, cell_x * self.strides[1] + phase_x
            with e.when(e.within((y, height), (x, width))):
                place = (batch * height + y) * width + x
                finish(place, group * self.filters + column, value, lanes)

        tiles.multiply(e, tiling, left, weights, write)

    def _tap(self, e: Emitter, axis: int, place: Index) -> tuple[Index, Index]:
        """Which tap, of which phase, the weight at a place in the window is."""
        stride = self.strides[axis]
        return e.divide(place, stride)[0], e.divide(place + -self.pads[axis] % stride, stride)[1]

    def _real_tap(self, e: Emitter, axis: int, place: Index) -> list[tuple[Index, int]]:
        """Bounds that hold unless the weight there only fills a gap, and would spread a NaN."""
        bounds = [(place, self.window[axis])] if self.window[axis] % self.strides[axis] else []
        return [*bounds, (e.divide(place, self.dilations[axis])[1], 1)]
