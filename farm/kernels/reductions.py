"""Sums and maxima along an axis, and the operators built on them: softmax and layer norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from farm.kernels import elementary
from farm.kernels.config import Config
from farm.kernels.sums import Runs
from farm.kernels.tail import offset_of
from farm.kernels.task import Operand
from farm.kernels.template import Template

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Expr, Index, Pointer
    from farm.kernels.tail import Finisher

    Combine = Callable[[Expr, Expr], Expr]

# Independent totals hide the latency of an addition, and round less than one long sum.
_CHAINS = 4
# A chain of more terms than the first is cut into runs of the second.
_LONGEST_CHAIN, _RUN = 64, 16


def _add(first: Expr, second: Expr) -> Expr:
    return first + second


def _rows(e: Emitter, operand: Operand, source: Pointer) -> Iterator[tuple[Index, Pointer]]:
    for (row,) in e.grid(math.prod(operand.shape[:-1])):
        yield row, source + e.let(offset_of(e, row, operand.shape[:-1], operand.strides[:-1]))


def _fold(
    e: Emitter, count: int, element: Callable[[Index, int], Expr], combine: Combine, start: float
) -> Expr:
    """Combines `element(index, lanes)` over `count` indices into one scalar."""
    lanes = e.machine.lanes
    chains = [e.register(e.constant(start, lanes), lanes) for _ in range(_CHAINS)]
    rounds, rest = divmod(count, _CHAINS * lanes)
    runs = Runs(e, chains, combine is _add and rounds > _LONGEST_CHAIN)
    for number in runs.loop(rounds, _RUN):
        for chain, total in enumerate(chains):
            value = e.let(element((number * _CHAINS + chain) * lanes, lanes))
            total.set(combine(total.value, value))
    for vector in e.loop(rest // lanes, rounds * _CHAINS):
        chains[0].set(combine(chains[0].value, e.let(element(vector * lanes, lanes))))
    runs.finish()
    merged = e.let(functools.reduce(combine, [total.value for total in chains]))
    parts = [e.lane(merged, lane) for lane in range(lanes)]
    if ragged := count % lanes:
        last = e.let(element(count - ragged, ragged))
        parts += [e.lane(last, lane) for lane in range(ragged)] if ragged > 1 else [last]
    while len(parts) > 1:
        parts = [*parts[2:], e.let(combine(parts[0], parts[1]))]
    return parts[0]


class Reduce(Template):
    """The sum or maximum over the middle axis of (outer, reduced, inner)."""

    name = "reduce"
    ops = ("sum", "max")

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        (operand,) = self.task.inputs
        outer, count, inner = operand.shape
        apart, down, across = operand.strides

        def larger(total: Expr, value: Expr) -> Expr:
            return e.keeping_nan(total, e.maximum(total, value))

        combine, start = (_add, 0.0) if self.task.op == "sum" else (larger, -math.inf)

        def along(line: Pointer) -> Expr:
            return _fold(e, count, lambda k, n: (line + k * down).load(n, down), combine, start)

        if inner == 1:
            for (row,) in e.grid(outer):
                finish(row, 0, along(inputs[0] + row * apart), 1)
            return

        lanes = self.machine.lanes
        whole, rest = divmod(inner, _CHAINS * lanes)
        for row, group in e.grid(outer, whole + bool(rest)):
            for is_whole in e.branch(group < whole if rest else True):
                width = _CHAINS * lanes if is_whole else rest
                vectors = [
                    (group * (_CHAINS * lanes) + offset, min(lanes, width - offset))
                    for offset in range(0, width, lanes)
                ]
                totals = [e.register(e.constant(start, used), used) for _, used in vectors]
                runs = Runs(e, totals, combine is _add and count > _LONGEST_CHAIN)
                for k in runs.loop(count, _RUN):
                    for total, (column, used) in zip(totals, vectors, strict=True):
                        place = inputs[0] + (row * apart + k * down + column * across)
                        total.set(combine(total.value, e.let(place.load(used, across))))
                runs.finish()
                for total, (column, used) in zip(totals, vectors, strict=True):
                    finish(row, column, total.value, used)


class Softmax(Template):
    """Along the last axis, whose stride is 1."""

    name = "softmax"
    ops = ("softmax",)

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        for row, line in _rows(e, self.task.inputs[0], inputs[0]):
            self._emit_row(e, row, line, finish)

    def _emit_row(self, e: Emitter, row: Index, line: Pointer, finish: Finisher) -> None:
        count = self.task.shape[-1]
        powers = e.stack(count, "powers") if count <= 8192 else e.workspace(count, "powers")
        top = _fold(e, count, lambda k, lanes: (line + k).load(lanes), e.maximum, -math.inf)
        for column, lanes in e.vectors(count):
            gap = e.let((line + column).load(lanes) - e.broadcast(top, lanes))
            # Masked scores become zeros here, since some CPUs are slow to underflow.
            lowest = e.constant(-elementary.EXP_LIMIT, lanes)
            power = elementary.scaled_exp(
                e, e.let(e.maximum(lowest, gap)), elementary.EXP_SHIFT, lanes
            )
            power = e.select(gap < lowest, e.constant(0, lanes), power)
            (powers + column).store(power, lanes)
        total = _fold(e, count, lambda k, lanes: (powers + k).load(lanes), _add, 0)
        scale = e.let(e.constant(1) / total)
        for column, lanes in e.vectors(count):
            finish(row, column, (powers + column).load(lanes) * e.broadcast(scale, lanes), lanes)


class LayerNorm(Template):
    """Zero mean and unit variance along the last axis; scale and bias are in the tail."""

    name = "layer_norm"
    ops = ("layer_norm",)

    def emit(self, e: Emitter, config: Config, inputs: Sequence[Pointer], finish: Finisher) -> None:
        for row, line in _rows(e, self.task.inputs[0], inputs[0]):
            self._emit_row(e, row, line, finish)

    def _emit_row(self, e: Emitter, row: Index, line: Pointer, finish: Finisher) -> None:
        count = self.task.shape[-1]
        first = e.let(line.load())

        def offset(column: Index, lanes: int) -> Expr:
            return (line + column).load(lanes) - e.broadcast(first, lanes)

        # Taken from the first value, a flat row's mean is exact. Its error would be magnified.
        mean = e.let(first + _fold(e, count, offset, _add, 0) / e.constant(count))

        def centred(column: Index, lanes: int) -> Expr:
            return e.let((line + column).load(lanes) - e.broadcast(mean, lanes))

        def squared(column: Index, lanes: int) -> Expr:
            value = centred(column, lanes)
            return value * value

        variance = _fold(e, count, squared, _add, 0) / e.constant(count)
        scale = e.let(e.constant(1) / e.sqrt(variance + e.constant(self.task["epsilon"])))
        for column, lanes in e.vectors(count):
            finish(row, column, centred(column, lanes) * e.broadcast(scale, lanes), lanes)
