"""Values that have a place in memory, and calls that are still being put together."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from farm.ir import strides
from farm.ir.operator import Computation
from farm.ir.task import Operand, Shape, Step


@dataclass(frozen=True)
class Placed:
    """A strided view of a flat buffer."""

    buffer: int
    view: Operand

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def permute(self, order: Sequence[int]) -> "Placed":
        return replace(self, view=strides.permute(self.view, order))

    def unpermute(self, order: Sequence[int]) -> "Placed":
        return self.permute(np.argsort(order).tolist())

    def broadcast(self, shape: Shape) -> "Placed":
        return replace(self, view=strides.broadcast(self.view, shape))

    def viewed_as(self, shape: Shape) -> "Placed | None":
        view = strides.reshape(self.view, shape)
        return replace(self, view=view) if view else None

    @property
    def distinct(self) -> int:
        """How many elements it has, not counting those that are broadcast."""
        return math.prod(n for n, s in zip(self.shape, self.view.strides, strict=True) if s)


@dataclass(frozen=True)
class Deferred(Placed):
    """A narrow buffer, and the step with which each epilogue that reads it widens it."""

    step: str
    constants: tuple[Placed | float, ...]
    dtype: str

    @property
    def arguments(self) -> list[Placed | float]:
        return [Placed(self.buffer, self.view), *self.constants]


@dataclass
class Draft:
    """A call whose epilogue can still grow. `results` names each buffer that it could write."""

    operator: Computation
    inputs: list[Placed]
    shape: Shape
    nodes: list[str]
    results: dict[int, str] = field(default_factory=dict)
    operands: list[Placed] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    source: bytes | None = None
    widened: dict[Hashable, Placed | None] = field(default_factory=dict)  # deferred values
