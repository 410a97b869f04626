"""Places buffers in one block of memory, so that those in use at the same time lie apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from farm.ir.program import WHOLE_MODEL, Program, buffer_bytes, lifetimes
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


def lay_out(program: Program) -> tuple[dict[int, int], int]:
    """The offset of each buffer that is written, but for the ports, and the size of them all."""
    sizes, shapes = buffer_bytes(program), {port.true_shape for port in program.outputs}
    ports = {port.buffer for port in (*program.inputs.values(), *program.outputs)}
    lives = {
        buffer: Lifetime(sizes[buffer], first, len(program.steps) if buffer in shapes else last)
        for buffer, (first, last) in lifetimes(program.steps).items()
        if buffer not in ports
    }
    offsets = place(lives, warm=f"buffers of {WHOLE_MODEL}" in program.choices)
    return offsets, max((at + aligned(sizes[b]) for b, at in offsets.items()), default=0)


def place(buffers: Mapping[int, Lifetime], warm: bool = False) -> dict[int, int]:
    """Each buffer's offset. The largest go first, each into the lowest gap that holds it.

    If `warm`, they go in the order of their use, each as near as it can to the last that was freed.
    """
    offsets: dict[int, int] = {}
    for buffer in sorted(buffers, key=lambda b: buffers[b].first if warm else -buffers[b].bytes):
        life = buffers[buffer]
        taken = sorted(
            (offset, offset + aligned(buffers[other].bytes))
            for other, offset in offsets.items()
            if buffers[other].first <= life.last and life.first <= buffers[other].last
        )
        freed = [other for other in offsets if warm and buffers[other].last < life.first]
        wanted = offsets[max(freed, key=lambda other: buffers[other].last)] if freed else 0
        offsets[buffer] = min(_places(taken, life.bytes, wanted), key=lambda at: abs(at - wanted))
    return offsets


def _places(taken: Sequence[tuple[int, int]], size: int, wanted: int) -> Iterator[int]:
    """In each gap that is large enough, the offset nearest to the one that is wanted."""
    free = 0
    for start, end in taken:
        if start - free >= size:
            yield min(max(free, wanted), start - aligned(size))
        free = max(free, end)
    yield free
