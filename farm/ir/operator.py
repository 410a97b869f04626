"""What every operator defines. The operators themselves are in `farm.operators`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from farm.host.lazy import Array, np
from farm.ir import strides
from farm.ir.program import Control
from farm.ir.task import Operand, Shape, Task, TaskOperator


@dataclass(frozen=True)
class Placed:
    """A strided view of a flat buffer."""

    buffer: int
    view: Operand

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def permute(self, order: Sequence[int]) -> Placed:
        return replace(self, view=strides.permute(self.view, order))

    def unpermute(self, order: Sequence[int]) -> Placed:
        return self.permute(np.argsort(order).tolist())

    def broadcast(self, shape: Shape) -> Placed:
        return replace(self, view=strides.broadcast(self.view, shape))

    def viewed_as(self, shape: Shape) -> Placed | None:
        view = strides.reshape(self.view, shape)
        return replace(self, view=view) if view else None

    @property
    def distinct(self) -> int:
        """How many elements it has, not counting those that are broadcast."""
        return math.prod(n for n, s in zip(self.shape, self.view.strides, strict=True) if s)


class Arranger(Protocol):
    """What an operator makes its buffers and calls with. `passes.layout` documents the methods."""

    def buffer(self, shape: Shape, dtype: str) -> Placed: ...
    def constant(self, array: Array) -> Placed: ...
    def copy(self, value: Placed) -> Placed: ...
    def dense(self, value: Placed) -> Placed: ...
    def contiguous_rows(self, value: Placed) -> Placed: ...
    def reshape(self, value: Placed, shape: Shape) -> Placed: ...
    def control(self, step: Control) -> None: ...
    def apply(self, step: str, arguments: Sequence[Placed | float], dtype: str) -> Placed: ...
    def call(
        self, operator: Computation, inputs: Sequence[Placed], shape: Shape | None = None
    ) -> Placed: ...
    def call_function(
        self,
        operator: Computation,
        source: bytes,
        inputs: Sequence[Placed],
        types: Sequence[tuple[Shape, str]],
    ) -> list[Placed]: ...


@dataclass(frozen=True)
class Operator(ABC):
    """What a node of a graph does. Its fields are its attributes."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[0]

    def results(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[tuple[Shape, str]]:
        return [(self.result_shape(shapes), self.result_dtype(dtypes))]

    @abstractmethod
    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed | Sequence[Placed]:
        """Given where its inputs lie in memory, makes the views and calls that give its result."""

    @property
    def is_discontinuous(self) -> bool:
        """Whether an input's last bit can change its result by a whole step, as for Floor."""
        return False

    @property
    def is_inexact(self) -> bool:
        """Whether it approximates its result, so that the last bit may differ between runtimes."""
        return False


@dataclass(frozen=True)
class Computation(TaskOperator, Operator):
    """An operator that becomes a task."""

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed | Sequence[Placed]:
        return layout.call(self, inputs)

    def flops(self, task: Task) -> int:
        """By default its own work is slight: one for each result and step of the epilogue."""
        return math.prod(task.shape) * max(1, len(task.epilogue.steps))
