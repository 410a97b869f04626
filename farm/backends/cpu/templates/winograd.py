"""Winograd's convolution, for 3x3 windows with a stride of 1.

The image is cut into patches of `size` by `size` outputs. In the transformed domain each of a
patch's (size + 2)^2 positions is one matrix product over the channels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from farm.backends.cpu.product import planes, tiles
from farm.backends.cpu.product.planes import PlanarTemplate, Planes
from farm.backends.cpu.product.tiles import Problem
from farm.backends.cpu.templates import toom
from farm.backends.signature import Packing
from farm.ir.config import Config
from farm.ir.strides import ceil_div
from farm.ir.task import Task
from farm.loops.addressing import pixel
from farm.loops.machine import Machine
from farm.operators.conv import Conv

if TYPE_CHECKING:
    from farm.backends.cpu.finisher import Finisher
    from farm.loops.emitter import Emitter, Index, Pointer

_FEWEST_CHANNELS = 8
# Larger patches round five times worse, and over more channels they near the error limit.
_LARGEST_PRECISE_SIZE = 4
_MOST_CHANNELS_FOR_LARGE_SIZES = 256


class Winograd(PlanarTemplate):
    name = "winograd"
    ops = ("conv",)
    knobs: ClassVar[Mapping[str, range]] = {**planes.KNOBS, "size": toom.SIZES}
    patches_in_a_pass = (12, 18, 30, 60)

    def __init__(self, task: Task, machine: Machine) -> None:
        super().__init__(task, machine)
        assert isinstance(task.operator, Conv)
        self.conv = task.operator

    def applies(self) -> bool:
        image, weights, *_ = self.task.inputs
        if image.dtype != "float32":
            return False
        plain = self.conv.strides == self.conv.dilations == (1, 1) and self.conv.groups == 1
        wide = min(weights.shape[:2]) >= _FEWEST_CHANNELS and image.strides[3] == 1
        return plain and wide and weights.shape[2:] == (3, 3)

    def patch_grid(self, size: int) -> tuple[int, int, int]:
        batches, height, width, _ = self.task.shape
        return batches, ceil_div(height, size), ceil_div(width, size)

    def variants(self) -> Iterable[Mapping[str, int]]:
        if not self.applies():
            return
        narrow = self.task.inputs[0].shape[3] <= _MOST_CHANNELS_FOR_LARGE_SIZES
        for size in toom.SIZES if narrow else range(toom.SIZES.start, _LARGEST_PRECISE_SIZE + 1):
            for passes in self.pass_counts(math.prod(self.patch_grid(size))):
                yield {"size": size, "passes": passes}

    def problem(self, knobs: Mapping[str, int]) -> Problem:
        filters, channels, _, _ = self.task.inputs[1].shape
        rows = ceil_div(math.prod(self.patch_grid(knobs["size"])), knobs["passes"])
        return Problem((knobs["size"] + 2) ** 2, rows, filters, taps=1, depth=channels)

    def accepts(self, config: Config) -> bool:
        return self.applies() and super().accepts(config)

    def is_precise(self, config: Config) -> bool:
        return config["size"] <= _LARGEST_PRECISE_SIZE

    def transform_cycles(self, config: Config) -> float:
        return 3 + 0.5 * config["size"]

    def packings(self, config: Config) -> Mapping[int, Packing]:
        """Pixels in the padding read zeros from behind the packed weights."""
        tiling, size = self.tiling(config), config["size"]
        channels = tiling.problem.depth

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for column, lanes, put in tiles.pack(e, tiling, packed):
                for k in e.loop(channels):
                    window = weights + (column * channels + k) * 9
                    taps = [(window + tap).load(lanes, channels * 9) for tap in range(9)]
                    for position, value in enumerate(toom.transform_weights(e, size, taps)):
                        put(position, 0, k, value)

        return {1: Packing(tiling.packed_size + channels, tiling.problem.inner.right, emit)}

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, weights = inputs
        tiling, size = self.tiling(config), config["size"]
        problem = tiling.problem
        for first in planes.passes(e, math.prod(self.patch_grid(size)), problem):
            data = Planes.allocate(e, problem, problem.depth, problem.inner.left)
            sums = Planes.allocate(e, problem, problem.columns, problem.inner.total)
            for (patch,) in e.grid(problem.rows):
                self._load_patch(e, size, source, weights + tiling.packed_size, data, first, patch)
            planes.multiply(e, tiling, data, weights, sums)
            for (patch,) in e.grid(problem.rows):
                self._store_patch(e, size, sums, finish, first, patch)

    def _load_patch(
        self,
        e: Emitter,
        size: int,
        source: Pointer,
        zeros: Pointer,
        data: Planes,
        first: Index,
        patch: Index,
    ) -> None:
        image, side = self.task.inputs[0], size + 2
        batch, down, across = e.unravel(first + patch, self.patch_grid(size))
        top, edge = down * size - self.conv.pads_before[0], across * size - self.conv.pads_before[1]
        # Columns, then rows in place. Channels are innermost, so every access is a stream.
        for column in e.loop(side):
            x = edge + column
            starts = [
                e.either(
                    e.within((top + row, image.shape[1]), (x, image.shape[2])),
                    pixel(source, image, batch, top + row, x),
                    zeros,
                )
                for row in range(side)
            ]
            places = [data.at(row * side + column, patch) for row in range(side)]
            _transform(e, toom.transform_data, size, starts, places, data.channels)
        for row in e.loop(side):
            places = [data.at(row * side + column, patch) for column in range(side)]
            _transform(e, toom.transform_data, size, places, places, data.channels)

    def _store_patch(
        self, e: Emitter, size: int, sums: Planes, finish: Finisher, first: Index, patch: Index
    ) -> None:
        _, height, width, _ = self.task.shape
        side = size + 2
        batch, down, across = e.unravel(first + patch, self.patch_grid(size))
        for column in e.loop(side):
            places = [sums.at(row * side + column, patch) for row in range(side)]
            _transform(e, toom.transform_result, size, places, places[:size], sums.channels)
        for row in e.loop(e.smaller(size, height - down * size) if height % size else size):
            start = e.let((batch * height + down * size + row) * width + across * size)
            places = [sums.at(row * side + column, patch) for column in range(side)]
            for channel, lanes in e.vectors(sums.channels):
                values = [e.let((place + channel).load(lanes)) for place in places]
                for column, value in enumerate(toom.transform_result(e, size, values)):
                    always = column < (width % size or size)
                    with e.when(always or across * size + column < width):
                        finish(start + column, channel, value, lanes)


def _transform(
    e: Emitter,
    transform: toom.Transform,
    size: int,
    sources: Sequence[Pointer],
    destinations: Sequence[Pointer],
    channels: int,
) -> None:
    for channel, lanes in e.vectors(channels):
        values = [e.let((source + channel).load(lanes)) for source in sources]
        for place, value in zip(destinations, transform(e, size, values), strict=True):
            (place + channel).store(value, lanes)
