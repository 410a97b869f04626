"""Depthwise convolution and pooling: a window slides over each channel by itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from farm.backends.cpu.template import CpuTemplate
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.strides import ceil_div
from farm.ir.task import BYTES, Task
from farm.loops.addressing import pixel
from farm.loops.sums import Runs
from farm.operators import pool
from farm.operators.sliding import Sliding
from farm.operators.steps import instructions

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Expr, Index, Pointer, Register

_RUN = 256  # taps; a larger window is summed in runs


@dataclass(frozen=True)
class _Strip:
    """Neighbouring output pixels of one row. For each: the taps of a row that miss the padding,
    and how many taps an average counts."""

    taps: tuple[tuple[int, ...], ...]
    counted: tuple[int, ...]


class _Window(CpuTemplate):
    """A strip of `pixels` outputs by one vector of channels stays in registers.

    Each input is loaded once for all the pixels that it feeds. Strips at the edges get code of
    their own, and rows of padding are skipped, so the padding is never read.
    """

    knobs: ClassVar[Mapping[str, range]] = {"pixels": range(1, 17)}
    start: float = 0
    adds: ClassVar[bool] = True

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        self.image = task.inputs[0]
        op = task.operator
        assert isinstance(op, Sliding)
        self.strides, self.dilations, self.pads = op.strides, op.dilations, op.pads_before
        self.window = op.window if isinstance(op, pool.Pool) else task.inputs[1].shape[2:]
        counts_padding = isinstance(op, pool.AveragePool) and op.counts_padding
        self.dtype = task.dtype if task.dtype in BYTES else "float32"  # of the registers
        # The padding after the image, if an average counts padding.
        self.counted = op.pads_after if isinstance(op, pool.Pool) and counts_padding else None

    def choices(self) -> Iterable[Mapping[str, int]]:
        most = min(self.task.shape[2], 16, max(1, self.machine.registers - self.window[1] - 1))
        return [{"pixels": pixels} for pixels in range(1, most + 1)]

    def features(self, config: Config) -> dict[str, float]:
        batches, height, width, channels = self.task.shape
        pixels = config["pixels"]
        loads = (pixels - 1) * self.strides[1] + 2 * self.window[1]
        row = max(pixels * self.window[1] + loads / 2, 4 * self.window[1]) + 2
        strip = self.window[0] * row + pixels * instructions(self.task.epilogue) + 6
        strips = batches * height * ceil_div(width, pixels) * ceil_div(channels, self.machine.lanes)
        return {
            "estimate": 1000 + strips * strip / self.machine.threads,
            "result_size": math.log2(math.prod(self.task.shape)),
            "depth": math.log2(channels),
            "taps": math.prod(self.window),
        }

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        batches, height, width, channels = self.task.shape
        pixels = config["pixels"]
        for batch, y in e.grid(batches, height):
            top = e.let(y * self.strides[0] - self.pads[0])
            first = self._rows_above(e, top, 0)
            rows = e.let(self._rows_above(e, top, self.image.shape[1]) - first)
            starts = range(0, width, pixels)
            for strip, run in itertools.groupby(starts, lambda x: self._strip(x, pixels)):
                lefts = list(run)
                for number in e.loop(len(lefts)):
                    x = lefts[0] + number * pixels
                    edge = x * self.strides[1] - self.pads[1]
                    corner = pixel(inputs[0], self.image, batch, top, edge)
                    start, count = e.let((batch * height + y) * width + x), len(strip.taps)
                    ahead = e.smaller(start + width, batches * height * width - count)
                    for channel, lanes in e.vectors(channels, self.dtype):
                        # A strip is stored in an order that the CPU's own prefetcher can't follow.
                        finish.prefetch(ahead, channel * count, lanes * count)
                        sums = self._slide(e, inputs, strip, corner, first, rows, channel, lanes)
                        results = [
                            self._result(e, total.value, top, rows, strip, output, lanes)
                            for output, total in enumerate(sums)
                        ]
                        finish.rows([start + n for n in range(count)], channel, results, lanes)

    def _slide(
        self,
        e: Emitter,
        inputs: Sequence[Pointer],
        strip: _Strip,
        corner: Pointer,
        first_row: Index,
        rows: Index,
        channel: Index,
        lanes: int,
    ) -> list[Register]:
        """Combines the window's taps, for each output of the strip."""
        sums = [e.register(e.constant(self.start, lanes, self.dtype), lanes) for _ in strip.taps]
        runs = Runs(e, sums, self.adds and math.prod(self.window) > _RUN)
        for row in e.loop(rows, first_row):
            line = pixel(corner, self.image, 0, row * self.dilations[0], 0)
            weights = self._weights(e, inputs, row, channel, lanes)
            for number, (across, uses) in enumerate(self._uses(strip)):
                if number % _RUN == 0:
                    runs.end_run()
                place = pixel(line, self.image, 0, 0, across) + channel
                value = e.let(e.cast(place.load(lanes), self.dtype))
                for zero_point in inputs[2:]:
                    value = e.let(value - zero_point.widening().load(lanes, 0))
                for output, tap in uses:
                    sums[output].set(self._combine(e, sums[output].value, value, weights, tap))
        runs.finish()
        return sums

    def _rows_above(self, e: Emitter, top: Index, limit: int) -> Index:
        """How many of the window's rows lie above an input row."""
        dilation = self.dilations[0]
        count, _ = e.divide(e.larger(limit - top, 0) + (dilation - 1), dilation)
        return e.smaller(count, self.window[0])

    def _strip(self, first: int, pixels: int) -> _Strip:
        width = self.image.shape[2]
        places = [
            x * self.strides[1] - self.pads[1] + self.dilations[1] * np.arange(self.window[1])
            for x in range(first, min(first + pixels, self.task.shape[2]))
        ]
        taps = tuple(tuple(np.flatnonzero((p >= 0) & (p < width)).tolist()) for p in places)
        if self.counted:
            return _Strip(taps, tuple(int(sum(p < width + self.counted[1])) for p in places))
        return _Strip(taps, tuple(map(len, taps)))

    def _uses(self, strip: _Strip) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each input column of a strip, with the (output, tap) pairs that it feeds."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for output, taps in enumerate(strip.taps):
            for tap in taps:
                across = output * self.strides[1] + tap * self.dilations[1]
                uses.setdefault(across, []).append((output, tap))
        return sorted(uses.items())

    def _weights(
        self, e: Emitter, inputs: Sequence[Pointer], row: Index, channel: Index, lanes: int
    ) -> list[Expr]:
        return []

    def _combine(self, e: Emitter, total: Expr, value: Expr, weights: list[Expr], tap: int) -> Expr:
        raise NotImplementedError

    def _result(
        self, e: Emitter, total: Expr, top: Index, rows: Index, strip: _Strip, at: int, lanes: int
    ) -> Expr:
        return total


class DepthwiseTemplate(_Window):
    """Bytes are multiplied in float32 too, which holds their sums exactly."""

    name = "depthwise"
    ops = ("depthwise",)

    def packings(self, config: Config) -> Mapping[int, Packing]:
        """As (vectors of channels, taps, lanes)."""
        channels, step, taps = self.task.shape[3], self.machine.lanes, math.prod(self.window)

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for channel, lanes in e.vectors(channels):
                for tap in e.loop(taps):
                    value = (weights.widening() + (channel * taps + tap)).load(lanes, taps)
                    (packed + (channel * taps + tap * step)).store(value, lanes)

        return {1: Packing(ceil_div(channels, step) * step * taps, "float32", emit)}

    def _weights(
        self, e: Emitter, inputs: Sequence[Pointer], row: Index, channel: Index, lanes: int
    ) -> list[Expr]:
        step = self.machine.lanes
        start = inputs[1] + (channel * math.prod(self.window) + row * (self.window[1] * step))
        return [e.let((start + tap * step).load(lanes)) for tap in range(self.window[1])]

    def _combine(self, e: Emitter, total: Expr, value: Expr, weights: list[Expr], tap: int) -> Expr:
        return e.fma(value, weights[tap], total)


class MaxPoolTemplate(_Window):
    name = "max_pool"
    ops = ("max_pool",)
    adds = False

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        self.start = np.iinfo(self.dtype).min if self.dtype in BYTES else -math.inf

    def _combine(self, e: Emitter, total: Expr, value: Expr, weights: list[Expr], tap: int) -> Expr:
        larger = e.maximum(total, value)
        return larger if self.dtype in BYTES else e.keeping_nan(total, larger)


class AveragePoolTemplate(_Window):
    name = "average_pool"
    ops = ("average_pool",)

    def _combine(self, e: Emitter, total: Expr, value: Expr, weights: list[Expr], tap: int) -> Expr:
        return total + value

    def _result(
        self, e: Emitter, total: Expr, top: Index, rows: Index, strip: _Strip, at: int, lanes: int
    ) -> Expr:
        if self.counted:
            rows = self._rows_above(e, top, self.image.shape[1] + self.counted[0])
        count = e.cast(e.larger(rows * strip.counted[at], 1), "float32")
        return total / e.broadcast(count, lanes)
