"""A product of a few float rows and weights that stay in 8 or 4 bits until they are multiplied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from farm.host.lazy import np
from farm.ir.operator import Arranger, Computation, Placed
from farm.ir.strides import Array
from farm.ir.task import Attribute, Shape, Task, shape_text

MOST_ROWS = 8  # With more, the arithmetic takes longer than fetching float weights does.


@dataclass(frozen=True)
class WeightOnlyMatmul(Computation):
    """It takes (rows, depth), unsigned weights as (depth, columns), their scales and zero points.

    The last two are (blocks, columns), where a block is a multiple of 8 along the depth.
    """

    name = "coded_matmul"
    is_inexact = True
    bits: int

    def attributes(self) -> dict[str, Attribute]:
        return {"bits": self.bits}

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][0], shapes[1][1]

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        return layout.call(self, [inputs[0], *map(layout.dense, inputs[1:])])

    def meaning(self, *inputs: Array) -> Array:
        left, quantised, scales, zeros = inputs
        blocks = quantised.reshape(len(scales), -1, quantised.shape[1])
        weights = (blocks - zeros[:, None]) * scales[:, None]
        return np.asarray(left @ weights.reshape(quantised.shape))

    def flops(self, task: Task) -> int:
        return 2 * math.prod(task.shape) * task.inputs[0].shape[-1]

    def label(self, task: Task) -> str:
        return f"{self.bits}-bit matmul {shape_text(task.inputs[0].shape)}>{task.shape[-1]}"

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        left, quantised, scales, zeros = drawn
        scales = scales * 3 / 2**self.bits / math.sqrt(task.inputs[0].shape[-1])
        return [left, quantised % 2**self.bits, scales, zeros % 2**self.bits]
