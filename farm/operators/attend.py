"""Attention as one operator, which `passes/attention.py` makes of its parts."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from farm.host.lazy import np
from farm.ir.operator import Arranger, Computation, Placed
from farm.ir.strides import Array
from farm.ir.task import Attribute, Shape, Step, Task, shape_text
from farm.operators.softmax import Softmax
from farm.operators.steps import STEPS

SCORE_STEPS = ("add", "sub", "mul", "div", "max", "min", "tanh", "where", "convert")


@dataclass(frozen=True)
class Attend(Computation):
    """softmax(queries @ keys) @ values, where the keys are transposed already.

    The scores first go through `steps`, as through an epilogue whose operands are the further
    inputs.
    Those have the scores' rows and columns, in any shape. With `zeroes_nan`, a softmax that is NaN
    counts as zeros.
    """

    name = "attention"
    is_inexact = True
    steps: tuple[Step, ...] = ()
    zeroes_nan: int = 0

    def attributes(self) -> dict[str, Attribute]:
        steps = json.dumps([[step.op, *step.arguments] for step in self.steps])
        return {"steps": steps, "zeroes_nan": self.zeroes_nan}

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any], shape: Shape) -> Self:
        steps = (Step(op, tuple(arguments)) for op, *arguments in json.loads(attributes["steps"]))
        return cls(tuple(steps), attributes["zeroes_nan"])

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][:-1], shapes[2][-1])

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        return layout.call(self, [layout.contiguous_rows(inputs[0]), *inputs[1:]])

    def meaning(self, *inputs: Array) -> Array:
        queries, keys, values, *operands = inputs
        scores = queries @ keys
        known = {f"e{number}": each.reshape(scores.shape) for number, each in enumerate(operands)}
        known["x"] = scores
        for number, step in enumerate(self.steps):
            arguments = (known[a] if isinstance(a, str) else a for a in step.arguments)
            scores = known[f"s{number}"] = STEPS[step.op].meaning(*arguments)
        shares = Softmax().meaning(scores)
        return np.asarray((np.nan_to_num(shares) if self.zeroes_nan else shares) @ values)

    def flops(self, task: Task) -> int:
        queries, keys, *_ = task.inputs
        return 2 * (math.prod(queries.shape) + math.prod(task.shape)) * keys.shape[-1]

    def label(self, task: Task) -> str:
        return f"attention {shape_text(task.inputs[0].shape)} over {task.inputs[1].shape[-1]}"

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        """Scores near 1, whatever multiplies them."""
        factors = [a for s in self.steps if s.op == "mul" for a in s.arguments if type(a) is float]
        scale = math.sqrt(task.inputs[0].shape[-1]) * max(abs(math.prod(factors)), 0.01)
        divides = any(step.op == "div" for step in self.steps)
        operands = [1 + np.abs(each) if divides else each for each in drawn[3:]]
        return [drawn[0] / scale, *drawn[1:3], *operands]
