"""Long sums, whose error must not grow with their length.

A float32 total that takes many like terms rounds the same way each time, and drifts by up to a
quarter of an ulp for each. So a long sum is cut into runs, and the runs are added in float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farm.kernels.strides import ceil_div

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Index, Register


class Runs:
    """Float64 totals behind the registers `sums`. Unless `is_long`, it adds no code."""

    def __init__(self, e: Emitter, sums: Sequence[Register], is_long: bool) -> None:
        self._e = e
        self._totals = [
            (short, e.register(e.cast(e.constant(0, short.lanes), "float64"), short.lanes))
            for short in (sums if is_long else ())
        ]
        self.end_run()

    def loop(self, count: int, run: int) -> Iterator[Index]:
        """A loop that ends a run after every `run` turns, and after its last."""
        e = self._e
        if not self._totals:
            yield from e.loop(count)
            return
        for number in e.loop(ceil_div(count, run)):
            yield from e.loop(e.smaller(run, count - number * run), number * run)
            self.end_run()

    def end_run(self) -> None:
        for short, total in self._totals:
            total.set(total.value + self._e.cast(short.value, "float64"))
            short.set(self._e.constant(0, short.lanes))

    def finish(self) -> None:
        """Leaves the whole sums in the registers."""
        self.end_run()
        for short, total in self._totals:
            short.set(self._e.cast(total.value, "float32"))
