"""Applies a task's tail to a result that is still in registers, and stores the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from farm.kernels import elementary
from farm.kernels.machine import CACHE_LINE
from farm.kernels.strides import is_dense, merge_axes
from farm.kernels.task import Shape, Step, Tail, Task

if TYPE_CHECKING:
    from farm.kernels.emitter import Emitter, Expr, Index, Pointer

_STEPS: dict[str, Callable[..., Expr]] = {
    "add": lambda e, a, b, lanes: a + b,
    "sub": lambda e, a, b, lanes: a - b,
    "mul": lambda e, a, b, lanes: a * b,
    "div": lambda e, a, b, lanes: a / e.opaque(b),
    "max": lambda e, a, b, lanes: e.keeping_nan(a, e.maximum(a, b)),
    "min": lambda e, a, b, lanes: e.keeping_nan(a, e.minimum(a, b)),
    "sqrt": lambda e, x, lanes: e.sqrt(x),
    "half_power": elementary.half_power,
    "prelu": lambda e, x, slope, lanes: e.select(x < e.constant(0, lanes), x * slope, x),
    "sigmoid": elementary.sigmoid,
    "erf": elementary.erf,
    "tanh": elementary.tanh,
}
_FEWEST_WORTH_PREFETCHING = 64 * 1024  # floats
_LONG_STEPS = {"sigmoid", "erf", "tanh"}


def instructions(tail: Tail) -> int:
    """Roughly how many vector instructions the tail takes for each vector of the result."""
    steps = sum(20 if step.op in _LONG_STEPS else 1 for step in tail.steps)
    return steps + len(tail.operands) + len(tail.outputs)


def offset_of(e: Emitter, flat: Index, shape: Shape, strides: Shape) -> Index:
    """Where the element with a given flat index lies."""
    extents, (steps,) = merge_axes(shape, strides)
    indices = e.unravel(flat, extents)
    return sum(index * step for index, step in zip(indices, steps, strict=True) if step)


def _apply(e: Emitter, step: Step, values: Mapping[str, Expr], lanes: int) -> Expr:
    match step.op, step.arguments:
        case "max" | "min", (float(bound), str(name)) | (str(name), float(bound)):
            # With the bound first, a NaN passes through at no cost.
            extreme = e.maximum if step.op == "max" else e.minimum
            return extreme(e.constant(bound, lanes), values[name])
        case "prelu", (str(name), -1.0):
            return e.absolute(values[name])  # Stored tasks spell Abs so. It must also turn -0.
    arguments = [values[a] if isinstance(a, str) else e.constant(a, lanes) for a in step.arguments]
    if 0 in step.arguments:
        arguments = list(map(e.opaque, arguments))
    return _STEPS[step.op](e, *arguments, lanes)


class Finisher:
    """A result's place is a row, the flat index over all axes but the last, and a column."""

    def __init__(
        self, e: Emitter, task: Task, operands: Sequence[Pointer], outputs: Sequence[Pointer]
    ) -> None:
        self._e = e
        self._task = task
        self._operands = operands
        self._outputs = outputs

    def prefetch(self, row: Index, column: Index, count: int) -> None:
        """Starts fetching these results' places and residuals, if they are too many to be in L2."""
        size = math.prod(self._task.shape)
        if size < _FEWEST_WORTH_PREFETCHING:
            return
        operands = zip(self._task.tail.operands, self._operands, strict=True)
        residuals = [start for operand, start in operands if is_dense(operand)]
        place = self._e.let(row * self._task.shape[-1] + column)
        for start in (*residuals, *self._outputs):
            for line in range(0, count, CACHE_LINE):
                self._e.prefetch(start + (place + line))

    def __call__(self, row: Index, column: Index, value: Expr, lanes: int) -> None:
        e, tail = self._e, self._task.tail
        values = {"x": e.let(value)}
        for number, (operand, start) in enumerate(zip(tail.operands, self._operands, strict=True)):
            stride = operand.strides[-1]
            offset = offset_of(e, row, operand.shape[:-1], operand.strides[:-1]) + column * stride
            values[f"e{number}"] = e.let((start + offset).load(lanes, stride))
        for number, step in enumerate(tail.steps):
            values[f"s{number}"] = e.let(_apply(e, step, values, lanes))
        for name, output in zip(tail.outputs, self._outputs, strict=True):
            (output + (row * self._task.shape[-1] + column)).store(values[name], lanes)
