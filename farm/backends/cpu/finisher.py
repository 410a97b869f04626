"""Applies a task's tail to a result that is still in registers, and stores the outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.ir.strides import is_dense
from farm.ir.task import Step, Task, in_kernels
from farm.loops.addressing import offset_of
from farm.loops.machine import Machine
from farm.operators.steps import STEPS, emit_step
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
        self._outputs = outputs

    def prefetch(self, row: Index, column: Index, count: int) -> None:
        """Starts fetching these results' places and residuals, if they are too many to be in L2."""
        operands = zip(self._task.tail.operands, self._operands, strict=True)
        residuals = [start for operand, start in operands if is_dense(operand)]
        size = math.prod(self._task.shape)
        starts = (*residuals, *self._outputs)
        if large := [s for s in starts if size * s.itemsize >= _LEAST_WORTH_PREFETCHING]:
            place = self._e.let(row * self._task.shape[-1] + column)
        for start in large:
            for line in range(0, count, start.line):
                self._e.prefetch(start + (place + line))

    def __call__(self, row: Index, column: Index, value: Expr, lanes: int) -> None:
        e, tail = self._e, self._task.tail
        dtypes = self._task.dtypes
        # Each value as float32 and, where that may not hold it, in its own type.
        exact = {"x": e.cast(value := e.let(value), in_kernels(dtypes["x"]))}
        values = {"x": e.let(e.cast(value, "float32"))} if tail.steps else {}
        for number, (operand, start) in enumerate(zip(tail.operands, self._operands, strict=True)):
            stride = operand.strides[-1]
            offset = offset_of(e, row, operand.shape[:-1], operand.strides[:-1]) + column * stride
            exact[f"e{number}"] = (start + offset).load(lanes, stride)
            values[f"e{number}"] = e.let((start.widening() + offset).load(lanes, stride))

        def own(name: str) -> Expr:
            return exact[name] if name in exact else e.narrowed(values[name], dtypes[name])

        for number, step in enumerate(tail.steps):
            kind, name = STEPS[step.op], f"s{number}"
            if kind.typed:
                result = kind.emit(e, *(e.opaque(own(str(a))) for a in step.arguments), lanes)
                exact[name] = e.let(emit_as_type(e, result, step.dtype, lanes))
                values[name] = e.let(e.cast(exact[name], "float32"))
            else:
                values[name] = e.let(emit_step(e, step, values, lanes))
        for name, output in zip(tail.outputs, self._outputs, strict=True):
            match tail.steps[int(name[1:])] if name != "x" else None:
                case Step("clamp", (str(wide), 0, 255), "uint8") if _saturates(e.machine, lanes):
                    stored = _saturated(e, values[wide], lanes)
                case _:
                    stored = own(name)
            (output + (row * self._task.shape[-1] + column)).store(stored, lanes)


def _saturates(machine: Machine, lanes: int) -> bool:
    is_x86 = not {"avx2", "avx512bw"}.isdisjoint(machine.features)
    return (is_x86 or machine.by_lane) and lanes % machine.lanes == 0


def _saturated(e: Emitter, value: Expr, lanes: int) -> Expr:
    """Rounds to bytes. The instructions that narrow also clamp, which saves a third of a tail."""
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
