"""Any function of a byte, as a table of its 256 results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.operator import Arranger, Placed
from farm.ir.strides import Array, ceil_div, memory_order
from farm.ir.task import Task
from farm.operators.copy import Copy
from farm.operators.plain import PlainComputation

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Finish, Index, Pointer

ENTRIES = 256
_LANES, _REACH = 16, 64  # of one of NEON's instructions: its bytes, and its entries


@dataclass(frozen=True)
class Lookup(PlainComputation):
    """It takes uint8 values and the table."""

    name = "lookup"
    only_moves = True

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[1]

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        order = memory_order(inputs[0].view)
        return layout.call(self, [inputs[0].permute(order), inputs[1]]).unpermute(order)

    def meaning(self, *inputs: Array) -> Array:
        return np.asarray(inputs[1][inputs[0]])

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        table = inputs[1]

        def look_up(row: Index, column: Index, value: Expr, lanes: int) -> None:
            value = e.let(value)
            # Tests also run NEON's loops on other CPUs. This feature tells a real Arm core.
            if 1 < lanes <= _LANES and "dotprod" in e.machine.features:
                found = _in_registers(e, table, value, lanes)
            else:
                each = [e.lane(value, lane) for lane in range(lanes)] if lanes > 1 else [value]
                found = e.join([(table + e.cast(index, "int32")).load() for index in each])
            finish(row, column, found, lanes)

        Copy().emit(e, task, inputs, look_up)


def _in_registers(e: Emitter, table: Pointer, value: Expr, lanes: int) -> Expr:
    """Each instruction fills in the lanes whose index is within its quarter of the table."""
    index = e.let(e.pick(e.join([value] * ceil_div(_LANES, lanes)), range(_LANES)))
    found: list[Expr] = []
    for start in range(0, ENTRIES, _REACH):
        quarter = [(table + at).load(_LANES) for at in range(start, start + _REACH, _LANES)]
        name, own = "tbx4" if found else "tbl4", index ^ e.constant_like(start, index)
        found = [e.instruction(f"aarch64.neon.{name}", quarter[0], *found, *quarter, own)]
    return e.pick(e.let(found[0]), range(lanes))
