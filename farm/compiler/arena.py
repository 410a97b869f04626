"""Places buffers in one block of memory, so that those in use at the same time lie apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from farm.ir.strides import ceil_div
from farm.loops.machine import CACHE_LINE


@dataclass(frozen=True)
class Lifetime:
    """A buffer's size, and the first and last calls that use it."""

    bytes: int
    first: int
    last: int


def aligned(size: int) -> int:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


def place(buffers: Mapping[int, Lifetime]) -> dict[int, int]:
    """Each buffer's offset. The largest go first, each into the lowest gap that holds it."""
    offsets: dict[int, int] = {}
    for buffer, life in sorted(buffers.items(), key=lambda item: -item[1].bytes):
        taken = sorted(
            (offset, offset + aligned(buffers[other].bytes))
            for other, offset in offsets.items()
            if buffers[other].first <= life.last and life.first <= buffers[other].last
        )
        free = 0
        for start, end in taken:
            if start - free >= life.bytes:
                break
            free = max(free, end)
        offsets[buffer] = free
    return offsets
