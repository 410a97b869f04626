"""Elementwise steps join the epilogue of the call that makes their input."""

import math
from collections.abc import Sequence

import numpy as np

from farm.ir import strides
from farm.ir.operator import Placed
from farm.ir.task import Step
from farm.operators.copy import Copy
from farm.operators.steps import STEPS
from farm.passes.drafts import Deferred, Drafts


def fuse(
    layout: Drafts, op: str, arguments: Sequence[Placed | float], dtype: str, lead: Placed
) -> Placed | None:
    """The step's result, if the call that makes `lead`, which has the result's shape, takes it."""
    producer = layout.producers[lead.buffer]
    if producer < layout.first_open:
        return None
    draft = layout.drafts[producer]
    if draft.source or len(draft.steps) >= layout.context.backend.longest_epilogue:
        return None
    given = [_widened(layout, a, lead) if isinstance(a, Deferred) else a for a in arguments]
    order = strides.memory_order(lead.view)
    names: list[str | float] = []
    operands = list(draft.operands)
    for argument in given:
        if argument is None:
            return None
        if not isinstance(argument, Placed):
            names.append(float(np.float32(argument)))
            continue
        value = argument.broadcast(lead.shape).permute(order)
        if value.buffer in draft.results:
            if not strides.is_dense(value.view):
                return None
            names.append(draft.results[value.buffer])
        elif math.prod(value.shape) != math.prod(draft.shape):
            return None
        elif operand := _in_reading_order(layout, value).viewed_as(draft.shape):
            names.append(f"e{len(operands)}")
            operands.append(operand)
        else:
            return None
    # A long step can push a product's tile out of the registers. Then a separate kernel is faster.
    is_open = STEPS[op].fitted and not isinstance(draft.operator, Copy)
    if is_open and layout.context.takes("tail", layout.origin, "apart"):
        return None
    result = layout.buffer(lead.permute(order).shape, dtype, producer)
    draft.results[result.buffer] = f"s{len(draft.steps)}"
    draft.steps.append(Step(op, tuple(names), dtype))
    draft.operands = operands
    if layout.origin not in draft.nodes:
        draft.nodes.append(layout.origin)
    return result.unpermute(order)


def _widened(layout: Drafts, value: Deferred, lead: Placed) -> Placed | None:
    """Once in each epilogue."""
    known, key = (
        layout.drafts[layout.producers[lead.buffer]].widened,
        (value, lead.shape, strides.memory_order(lead.view)),
    )
    if key not in known:
        known[key] = fuse(layout, value.step, value.arguments, value.dtype, lead)
    return known[key]


def _in_reading_order(layout: Drafts, value: Placed) -> Placed:
    """Constants are rearranged now, so that the kernel reads them as vectors."""
    if not value.view.constant:
        return value
    return layout.constant(layout.varying(value)).broadcast(value.shape)
