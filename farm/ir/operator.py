"""What every operator defines. The operators themselves are in `farm.operators`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from farm.host.lazy import np
from farm.ir.strides import Array
from farm.ir.task import Attribute, Shape, Task

if TYPE_CHECKING:
    from farm.passes.layout import Layout, Placed


@dataclass(frozen=True)
class Operator(ABC):
    """What a node of a graph does. Its fields are its attributes."""

    @abstractmethod
    def result_shape(self, shapes: Sequence[Shape]) -> Shape: ...

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[0]

    def results(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[tuple[Shape, str]]:
        return [(self.result_shape(shapes), self.result_dtype(dtypes))]

    @abstractmethod
    def arrange(self, layout: Layout, *inputs: Placed) -> Placed | Sequence[Placed]:
        """Given where its inputs lie in memory, makes the views and calls that give its result."""

    @property
    def is_jump(self) -> bool:
        """Whether an input's last bit can change its result by a whole step, as for Floor."""
        return False

    @property
    def is_inexact(self) -> bool:
        """Whether nobody can count on its result's last bit, whatever goes in."""
        return False


@dataclass(frozen=True)
class Computation(Operator):
    """An operator that becomes a task. Stored tasks know it by `name` and `attributes`."""

    name: ClassVar[str]
    # It computes nothing, so its result has its input's type. Others read any type as float32.
    only_moves: ClassVar[bool] = False

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[0] if self.only_moves else "float32"

    def arrange(self, layout: Layout, *inputs: Placed) -> Placed | Sequence[Placed]:
        return layout.call(self, inputs)

    @abstractmethod
    def meaning(self, *inputs: Array) -> Array:
        """The result in plain NumPy. Kernels are checked against it."""

    @abstractmethod
    def flops(self, task: Task) -> int: ...

    def bytes_read(self, task: Task) -> int:
        return sum(operand.distinct_bytes for operand in task.inputs)

    def label(self, task: Task) -> str:
        return f"{self.name} {shape_text(task.shape)}"

    def test_data(self, task: Task, noise: list[Array], random: np.random.Generator) -> list[Array]:
        """Flat inputs to check a kernel with. `noise` has floats of about 1, or any bytes."""
        return noise

    def spread(self, task: Task) -> float:
        """About how large its result is on those."""
        return 128 if task.inputs[0].itemsize == 1 else 1

    def attributes(self) -> dict[str, Attribute]:
        """Its fields as a task stores them. Leave a new one out wherever it has its default."""
        return {}

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any], shape: Shape) -> Self:
        """The reverse, for a task whose result has this shape."""
        return cls(**attributes)


def elementwise_flops(task: Task) -> int:
    """For an operator whose own work is slight: one for each result and step of the epilogue."""
    return math.prod(task.shape) * max(1, len(task.epilogue.steps))


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "1"
