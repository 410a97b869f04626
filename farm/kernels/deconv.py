"""Transposed convolution, as one small convolution for each phase of the stride.

The output pixels of one phase all use the same few taps, so no zeros are inserted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farm.kernels import product, tail
from farm.kernels.config import Config
from farm.kernels.conv import pixel, with_zeros
from farm.kernels.machine import Machine
from farm.kernels.product import Problem
from farm.kernels.strides import Array, ceil_div
from farm.kernels.task import Task
from farm.kernels.tiled import TiledTemplate

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Expr, Index, Pointer
    from farm.kernels.tail import Finisher


class Transposed(TiledTemplate):
    name = "deconv"
    ops = ("deconv",)

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        self.image, weights = task.inputs
        self.groups: int = task["groups"]
        self.strides, self.pads = task["strides"], task["pads"]
        channels, self.filters, *self.window = weights.shape
        # The weights are already spread out by these, with zeros between.
        self.dilations = task.get("dilations", (1, 1))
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
            tail_instructions=tail.instructions(self.task.tail) + 10,
        )

    def packed_size(self, config: Config) -> int:
        return self.tiling(config).packed_size + self.channels

    def pack(self, config: Config, weights: Array) -> Array:
        weights = weights.reshape(self.groups, self.channels, *weights.shape[1:])
        right = np.zeros((*self.phases, *self.taps, self.channels, self.filters), np.float32)
        for phase in itertools.product(*map(range, self.strides)):
            rows, columns = (
                slice((offset + pad) % stride, None, stride)
                for offset, pad, stride in zip(phase, self.pads, self.strides, strict=True)
            )
            used = weights[..., rows, columns].transpose(0, 3, 4, 1, 2)
            right[phase][:, : used.shape[1], : used.shape[2]] = used
        right = right.reshape(math.prod(self.phases), -1, self.channels, self.filters)
        return with_zeros(self.tiling(config).pack(right), self.channels)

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

        product.multiply(e, tiling, left, weights, write)

    def _real_tap(self, e: Emitter, axis: int, place: Index) -> list[tuple[Index, int]]:
        """Bounds that hold unless the weight there only fills a gap, and would spread a NaN."""
        bounds = [(place, self.window[axis])] if self.window[axis] % self.strides[axis] else []
        return [*bounds, (e.divide(place, self.dilations[axis])[1], 1)]
