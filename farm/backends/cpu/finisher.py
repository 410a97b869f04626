"""Applies a task's epilogue to a result that is still in registers, and stores the outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.ir.machine import Machine
from farm.ir.task import Operand, Step, Task, in_kernels
from farm.loops.addressing import offset_of
from farm.operators.steps import STEPS, emit_step, vectors_at_once
from farm.operators.typed_steps import emit_as_type

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Index, Pointer

_LEAST_WORTH_PREFETCHING = 256 * 1024  # bytes


class Finisher:
    """The end of a kernel. A result's place is a row, over all axes but the last, and a column."""

    def __init__(
        self, e: Emitter, task: Task, operands: Sequence[Pointer], outputs: Sequence[Pointer]
    ) -> None:
        self._e = e
        self._task = task
        self._operands = operands
        self._outputs, self._windows = outputs, task.outputs

    def prefetch(self, row: Index, column: Index, count: int) -> None:
        """Starts fetching these results' places and residuals, if they are too many to be in L2."""
        task, e = self._task, self._e
        operands = zip(task.epilogue.operands, self._operands, strict=True)
        residuals = [(operand, start) for operand, start in operands if _is_residual(operand)]
        for operand, start in (*residuals, *zip(self._windows, self._outputs, strict=True)):
            if math.prod(task.shape) * start.itemsize >= _LEAST_WORTH_PREFETCHING:
                place = e.let(_place(e, operand, row, column))
                for line in range(0, count, start.line):
                    e.prefetch(start + (place + line))

    def __call__(self, row: Index, column: Index, value: Expr, lanes: int) -> None:
        self._finish([row], column, [value], lanes)

    def rows(
        self, rows: Sequence[Index], column: Index, results: Sequence[Expr], lanes: int
    ) -> None:
        """The same columns of several rows. A long epilogue takes some of them at once."""
        at_once = vectors_at_once(self._task.epilogue) if lanes == self._e.machine.lanes else 1
        for at in range(0, len(results), at_once):
            self._finish(rows[at : at + at_once], column, results[at : at + at_once], lanes)

    def _finish(
        self, rows: Sequence[Index], column: Index, results: Sequence[Expr], width: int
    ) -> None:
        e, epilogue, lanes = self._e, self._task.epilogue, width * len(rows)
        dtypes = self._task.dtypes
        # Each value as float32 and, where that may not hold it, in its own type.
        exact = {"x": e.cast(value := e.let(e.join(results)), in_kernels(dtypes["x"]))}
        values = {"x": e.let(e.cast(value, "float32"))} if epilogue.steps else {}
        for number, (operand, start) in enumerate(
            zip(epilogue.operands, self._operands, strict=True)
        ):
            places = [start + _place(e, operand, row, column) for row in rows]
            loaded = e.join([place.load(width, operand.strides[-1]) for place in places])
            exact[f"e{number}"], values[f"e{number}"] = loaded, e.let(e.cast(loaded, "float32"))

        def own(name: str) -> Expr:
            return exact[name] if name in exact else e.narrowed(values[name], dtypes[name])

        for number, step in enumerate(epilogue.steps):
            kind, name = STEPS[step.op], f"s{number}"
            if kind.typed:
                result = kind.emit(e, *(e.opaque(own(str(a))) for a in step.arguments), lanes)
                exact[name] = e.let(emit_as_type(e, result, step.dtype, lanes))
                values[name] = e.let(e.cast(exact[name], "float32"))
            else:
                values[name] = e.let(emit_step(e, step, values, lanes))
        for name, window, output in zip(
            epilogue.outputs, self._windows, self._outputs, strict=True
        ):
            match epilogue.steps[int(name[1:])] if name != "x" else None:
                case Step("clamp", (str(wide), 0, 255), "uint8") if _saturates(e.machine, lanes):
                    stored = _saturated(e, values[wide], lanes)
                case _:
                    stored = own(name)
            stored = e.let(stored) if len(rows) > 1 else stored
            for number, row in enumerate(rows):
                own_lanes = range(number * width, (number + 1) * width)
                part = e.pick(stored, own_lanes) if len(rows) > 1 else stored
                (output + _place(e, window, row, column)).store(part, width, window.strides[-1])


def _place(e: Emitter, operand: Operand, row: Index, column: Index) -> Index:
    start = offset_of(e, row, operand.shape[:-1], operand.strides[:-1])
    return start + column * operand.strides[-1]


def _is_residual(operand: Operand) -> bool:
    shape, strides = operand.shape, operand.strides
    return strides[-1] == 1 and all(s for n, s in zip(shape, strides, strict=True) if n > 1)


def _saturates(machine: Machine, lanes: int) -> bool:
    is_x86 = not {"avx2", "avx512bw"}.isdisjoint(machine.features)
    return (is_x86 or machine.by_lane) and lanes % machine.lanes == 0


def _saturated(e: Emitter, value: Expr, lanes: int) -> Expr:
    """Rounds to bytes. The instructions that narrow also clamp, which saves a third of the work."""
    if e.machine.by_lane:
        rounded = e.instruction("roundeven", value, value)
        return e.instruction("fptoui.sat", e.constant(0, lanes, "uint8"), rounded)
    # x86 turns NaN, and whatever is too large, into the most negative number.
    value, step = e.let(e.minimum(e.constant(255, lanes), value)), e.machine.lanes
    like = e.constant(0, step, "int32")
    as_set, unmasked = e.constant(4, 1, "int32"), e.constant(-1, 1, "int16")
    name, *more = (
        ("avx.cvt.ps2dq.256",)
        if step == 8
        else ("avx512.mask.cvtps2dq.512", like, unmasked, as_set)
    )
    parts = (e.pick(value, range(at, at + step)) for at in range(0, lanes, step))
    whole = e.join([e.instruction(f"x86.{name}", like, part, *more) for part in parts])
    return e.cast(e.clamp(whole, e.zero_like(whole), e.constant_like(255, whole)), "uint8")
