"""What a task computes, in plain NumPy and double precision, and data to check it on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farm.ir.strides import Array, window
from farm.ir.task import Task
from farm.operators.steps import STEPS


def evaluate(task: Task, buffers: Sequence[Array]) -> list[Array]:
    """The flat outputs, from the flat buffers of the inputs and then the tail's operands."""
    operands = (*task.inputs, *task.tail.operands)
    arrays = [window(buffer, operand) for buffer, operand in zip(buffers, operands, strict=True)]
    count = len(task.inputs)
    values = {f"e{number}": _widened(array) for number, array in enumerate(arrays[count:])}
    inputs = arrays[:count] if task.operator.only_moves else map(_widened, arrays[:count])
    with np.errstate(all="ignore"):
        values["x"] = _widened(task.operator.meaning(*inputs)).reshape(task.shape)
        for number, step in enumerate(task.tail.steps):
            arguments = [values[a] if isinstance(a, str) else a for a in step.arguments]
            values[f"s{number}"] = STEPS[step.op].meaning(*arguments)
        outputs = zip(task.tail.outputs, task.output_dtypes, strict=True)
        return [values[name].astype(dtype, order="C").ravel() for name, dtype in outputs]


def seeded_buffers(task: Task) -> list[Array]:
    """Flat inputs, then operands of the tail, on which a wrong kernel shows."""
    random, count = np.random.default_rng(0), len(task.inputs)
    positive = any(STEPS[step.op].needs_positive for step in task.tail.steps)
    operands = (*task.inputs, *task.tail.operands)
    noise: list[Array] = [
        random.uniform(0.5, 1, o.size) if positive else random.standard_normal(o.size, np.float32)
        for o in operands
    ]
    noise[:count] = task.operator.test_data(task, noise[:count], random)
    return [array.astype(o.dtype, copy=False) for array, o in zip(noise, operands, strict=True)]


def _widened(array: Array) -> Array:
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array
