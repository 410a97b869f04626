"""What convolutions and matrix products share: their types, and data to check them on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from farm.host.lazy import np
from farm.ir.operator import Computation
from farm.ir.strides import Array
from farm.ir.task import Attribute, Task

SMALL_PAIR = 128
SMALL_SUM = 2**25


@dataclass(frozen=True)
class Product(Computation):
    """Sums of inputs times weights. Of floats they are float32; of integers, exact and int32.

    An integer input is uint8, less a zero point: a third input with one element, if it isn't 0.
    Weights are int8 or int16. With `small_pairs`, no two of them that a kernel takes together add
    up to more than `SMALL_PAIR`. With `small_sums`, no input can take a sum to `SMALL_SUM`.

    One of float16 that is `guarded` runs in a library that reports an overflow. Only then may a
    kernel hold more in float16 than a short run of a sum.
    """

    is_inexact = True
    small_pairs: int = field(default=0, kw_only=True)
    small_sums: int = field(default=0, kw_only=True)
    guarded: int = field(default=0, kw_only=True)

    def attributes(self) -> dict[str, Attribute]:
        facts = "small_pairs", "small_sums", "guarded"
        return {**super().attributes(), **{name: 1 for name in facts if getattr(self, name)}}

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "int32" if dtypes[0] == "uint8" else "float32"

    def meaning(self, *inputs: Array) -> Array:
        left, weights, *zero_point = inputs
        return self.sums(left - zero_point[0].item() if zero_point else left, weights)

    def sums(self, left: Array, weights: Array) -> Array:
        raise NotImplementedError

    def depth(self, task: Task) -> int:
        """How many terms a sum has."""
        return math.prod(task.inputs[1].shape) // task.shape[-1]

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        if task.dtype == "int32":
            largest = self._largest_weight(task)
            weights = random.integers(-largest, largest + 1, drawn[1].size)
            return [drawn[0], weights, *drawn[2:]]
        # Results near 1, as in a network, so that a clipping epilogue doesn't hide them.
        return [drawn[0], drawn[1] / math.sqrt(self.depth(task))]

    def spread(self, task: Task) -> float:
        if task.dtype != "int32":
            return 1
        return 70 * self._largest_weight(task) * math.sqrt(self.depth(task))

    def _largest_weight(self, task: Task) -> int:
        largest = (
            SMALL_PAIR // 2 if self.small_pairs else 127 if task.inputs[1].itemsize == 1 else 255
        )
        return max(
            1, min(largest, SMALL_SUM // (255 * self.depth(task)) if self.small_sums else 255)
        )


def precision_label(task: Task) -> str:
    """Goes before a product's name."""
    return {"uint8": "int8 ", "float16": "float16 "}.get(task.inputs[0].dtype, "")
