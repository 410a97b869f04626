"""Winograd's convolution, for 3x3 windows with a stride of 1.

The image is cut into patches of `size` by `size` outputs. In the transformed domain each of a
patch's (size + 2)^2 positions is one matrix product over the channels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from farm.kernels import planes, toom
from farm.kernels.config import Config
from farm.kernels.conv import pixel, with_zeros
from farm.kernels.planes import PlanarTemplate, Planes
from farm.kernels.product import Problem
from farm.kernels.strides import Array, ceil_div

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Index, Pointer
    from farm.kernels.tail import Finisher

_FEWEST_CHANNELS = 8
# Larger patches round five times worse, and over more channels they near the error limit.
_LARGEST_PRECISE_SIZE = 4
_MOST_CHANNELS_FOR_LARGE_SIZES = 256


class Winograd(PlanarTemplate):
    name = "winograd"
    ops = ("conv",)
    knobs: ClassVar[Mapping[str, range]] = {**planes.KNOBS, "size": toom.SIZES}
    patches_in_a_pass = (12, 18, 30, 60)

    def applies(self) -> bool:
        task = self.task
        image, weights = task.inputs
        plain = task["strides"] == task["dilations"] == (1, 1) and task["groups"] == 1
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

    def packed_size(self, config: Config) -> int:
        tiling = self.tiling(config)
        return tiling.packed_size + tiling.problem.depth

    def pack(self, config: Config, weights: Array) -> Array:
        filters, channels, _, _ = weights.shape
        matrix = toom.transforms(config["size"]).weights
        taps = weights.transpose(2, 3, 1, 0).reshape(9, -1).astype(np.float64)
        right = np.zeros((len(matrix) ** 2, channels * filters), np.float32)
        for position, factors in enumerate(np.kron(matrix, matrix)):
            # Not BLAS, whose rounding depends on the host: a library is the same wherever built.
            right[position] = np.einsum("t,tw->w", factors, taps)
        packed = self.tiling(config).pack(right.reshape(-1, 1, channels, filters))
        return with_zeros(packed, channels)

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        source, weights = inputs
        tiling, size = self.tiling(config), config["size"]
        problem = tiling.problem
        for first in planes.passes(e, math.prod(self.patch_grid(size)), problem):
            data = Planes.allocate(e, problem, problem.depth)
            sums = Planes.allocate(e, problem, problem.columns)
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
        top, edge = down * size - self.task["pads"][0], across * size - self.task["pads"][1]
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
                for column, value in enumerate(toom.transform_result(e, size, values, lanes)):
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
        for place, value in zip(destinations, transform(e, size, values, lanes), strict=True):
            (place + channel).store(value, lanes)
