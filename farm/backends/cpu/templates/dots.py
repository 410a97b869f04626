"""A depthwise convolution of bytes by NEON's `sdot`, which adds four products to each lane.

A lane is a channel, and its four bytes come from four rows of one column. So each input column is
interleaved once, and then serves all the outputs of a strip that it feeds.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.backends.signature import Packing
from farm.ir.strides import ceil_div
from farm.ir.task import Shape, Task

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Index, Pointer

CHANNELS, _ROWS = 8, 4  # at once
_LARGEST_WINDOW = 8  # All its taps are unrolled.


def suits(task: Task, features: Sequence[str]) -> bool:
    weights = task.inputs[1]
    fits = task.shape[3] % CHANNELS == 0 and max(weights.shape[2:]) <= _LARGEST_WINDOW
    return "dotprod" in features and weights.dtype == "int8" and fits


@dataclass(frozen=True)
class Dots:
    """Its weights lie as (vectors of channels, groups of rows, columns, channels, rows)."""

    window: Shape

    @property
    def groups(self) -> list[range]:
        height = self.window[0]
        return [range(top, min(top + _ROWS, height)) for top in range(0, height, _ROWS)]

    def packing(self, channels: int) -> Packing:
        height, width = self.window

        def emit(e: Emitter, weights: Pointer, packed: Pointer) -> None:
            for vector, row, column in e.grid(channels // CHANNELS, height, width):
                source = weights + ((vector * CHANNELS * height + row) * width + column)
                group, within = e.divide(row, _ROWS)
                place = packed + (self._place(vector * CHANNELS, group, column) + within)
                place.store(source.load(CHANNELS, height * width), CHANNELS, _ROWS)

        return Packing(channels * ceil_div(height, _ROWS) * _ROWS * width, "int8", emit)

    def weights(
        self, e: Emitter, packed: Pointer, channel: Index, group: int, inside: Sequence[Expr]
    ) -> list[Expr]:
        """For each column. They are 0 for the group's rows that aren't `inside` the image."""
        masks = (
            e.select(is_inside, e.constant(255 << 8 * at, 1, "uint32"), e.constant(0, 1, "uint32"))
            for at, is_inside in enumerate(inside)
        )
        word = e.let(sum(masks, e.constant(0, 1, "uint32")))
        mask = e.reinterpret(e.broadcast(word, CHANNELS), "int8")
        places = (packed + self._place(channel, group, column) for column in range(self.window[1]))
        return [e.let(place.load(CHANNELS * _ROWS) & mask) for place in places]

    def _place(self, channel: Index, group: Index, column: Index) -> Index:
        width = self.window[1]
        return (channel * len(self.groups) * width + (group * width + column) * CHANNELS) * _ROWS


def signed(e: Emitter, value: Expr) -> Expr:
    """Bytes less 128."""
    return e.let(e.reinterpret(value ^ e.constant_like(128, value), "int8"))


def interleaved(e: Emitter, rows: Sequence[Expr]) -> Expr:
    """Signed, and with the last row again in place of any that are missing."""

    def zipped(first: Expr, second: Expr) -> Expr:
        order = zip(range(CHANNELS), range(CHANNELS, 2 * CHANNELS), strict=True)
        return e.pick(e.join([first, second]), list(itertools.chain(*order)))

    a, b, c, d = [*rows, *[rows[-1]] * _ROWS][:_ROWS]
    pairs = (e.reinterpret(signed(e, zipped(*pair)), "int16") for pair in ((a, b), (c, d)))
    return e.let(e.reinterpret(zipped(*pairs), "int8"))


def add_dots(e: Emitter, total: Expr, values: Expr, weights: Expr) -> Expr:
    parts = []
    for at in (0, CHANNELS // 2):
        own = e.pick(total, range(at, at + 4))
        sides = (e.pick(side, range(_ROWS * at, _ROWS * (at + 4))) for side in (values, weights))
        parts.append(e.instruction("aarch64.neon.sdot", own, own, *sides))
    return e.join(parts)
