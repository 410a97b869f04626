"""The order in which the matrix unit reads its matrices, and how the left one gets into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.backends.cpu.sme.unit import OuterProduct
from farm.ir.strides import ceil_div

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Index, Pointer

_LANES = 4  # words in a NEON register


@dataclass(frozen=True)
class Run:
    """The values of one row and tap, `stride` apart. If not `is_inside`, they are padding."""

    start: Index
    stride: int
    is_inside: Expr = True


@dataclass(frozen=True)
class Panels:
    """Panels of `width` lines. A line has `depth` values for each of its `taps`, in whole words."""

    outer: OuterProduct
    width: int
    taps: int
    depth: int

    @property
    def steps(self) -> int:
        """The words of a line."""
        return self.taps * ceil_div(self.depth, self.outer.depth)

    def count(self, lines: int) -> int:
        return ceil_div(lines, self.width)

    def words(self, lines: int) -> int:
        return self.count(lines) * self.width * self.steps

    def word_at(self, e: Emitter, line: Index, tap: Index, step: Index) -> Index:
        panel, across = e.divide(line, self.width)
        return (panel * self.steps + tap * (self.steps // self.taps) + step) * self.width + across

    def gather(
        self,
        e: Emitter,
        source: Pointer,
        zero: Expr,
        row: Callable[[Index], Callable[[Index], Run]],
        top: Index,
        rows: Index,
        panels: Pointer,
    ) -> None:
        """Transposes `rows` rows from `top` on into panels, four rows by four words at a time.

        `zero` stands for 0 in the source. The rest of the last panel stays as it is, since its sums
        are never read.
        """
        for four in e.loop(e.divide(rows + (_LANES - 1), _LANES)[0]):
            lines = [row(top + e.smaller(four * _LANES + n, rows - 1)) for n in range(_LANES)]
            for tap in e.loop(self.taps):
                loads = [self._loader(e, source, zero, line(tap)) for line in lines]
                start = panels + e.let(self.word_at(e, four * _LANES, tap, 0))
                whole, rest = divmod(self.depth, at_once := _LANES * self.outer.depth)
                for first, turns, count in ((0, whole, at_once), (whole, int(rest > 0), rest)):
                    for turn in e.loop(turns, first):
                        words = _transposed(e, [load(turn * at_once, count) for load in loads])
                        for step, word in enumerate(words[: ceil_div(count, self.outer.depth)]):
                            (start + (turn * _LANES + step) * self.width).store(word, _LANES)

    def _loader(
        self, e: Emitter, source: Pointer, zero: Expr, run: Run
    ) -> Callable[[Index, int], Expr]:
        """From a run's first value and a count to a register of words, filled up with zeros."""
        dtype, lanes = self.outer.left, _LANES * self.outer.depth
        # Padding reads the first pixel and masks it, which takes no branch.
        is_inside, ones = run.is_inside, e.constant(-1, 1, "int32")
        start = e.let(e.select(is_inside, e.cast(run.start, "int32"), e.zero_like(ones)))
        mask = e.broadcast(e.let(e.select(is_inside, ones, e.zero_like(ones))), _LANES)

        def load(first: Index, count: int) -> Expr:
            value = e.cast((source + (start + first * run.stride)).load(count, run.stride), dtype)
            if dtype == "int16":
                value -= e.broadcast(e.cast(zero, dtype), count)
            if count < lanes:
                value = e.join([value, e.constant(0, lanes - count, dtype)])
            words = e.reinterpret(value, "int32")
            if is_inside is not True:
                words &= mask
                if dtype == "uint8":
                    words |= e.reinterpret(e.broadcast(zero, lanes), "int32") & ~mask
            return e.let(words)

        return load


def _transposed(e: Emitter, rows: Sequence[Expr]) -> list[Expr]:
    """Of four by four words: rows are interleaved by words, and then by pairs of words."""
    columns = []
    for n in (0, 2):
        pairs = [e.pick(e.join(rows[at : at + 2]), [n, n + 4, n + 1, n + 5]) for at in (0, 2)]
        both = e.let(e.join(pairs))
        columns += [e.pick(both, [at, at + 1, at + 4, at + 5]) for at in (0, 2)]
    return columns
