"""A task: farm's own description of one fused kernel."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

Shape = tuple[int, ...]
Attribute = int | float | str | Shape


@dataclass(frozen=True)
class Operand:
    """A strided window on a flat buffer of `size` elements. A stride of 0 broadcasts."""

    shape: Shape
    strides: Shape
    size: int
    offset: int = 0
    dtype: str = "float32"
    constant: bool = False

    @staticmethod
    def dense(shape: Shape, dtype: str = "float32", constant: bool = False) -> "Operand":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Operand(shape, strides, math.prod(shape), 0, dtype, constant)


@dataclass(frozen=True)
class Step:
    """One elementwise operation of a tail.

    An argument is a number or a name: "x" for the main operator's result, "e0" for the tail's
    first operand, "s0" for the first step's result.
    """

    op: str
    arguments: tuple[str | float, ...]


@dataclass(frozen=True)
class Tail:
    """Elementwise work fused behind an operator. Its operands have the result's shape."""

    operands: tuple[Operand, ...] = ()
    steps: tuple[Step, ...] = ()
    outputs: tuple[str, ...] = ("x",)


@dataclass(frozen=True)
class Task:
    """An operator with its shapes and tail; free of weights, names, packing and TVM's version.

    Every output is dense, with the shape `shape`.
    """

    op: str
    inputs: tuple[Operand, ...]
    shape: Shape
    attributes: tuple[tuple[str, Attribute], ...] = ()
    tail: Tail = Tail()

    @cached_property
    def id(self) -> str:
        text = json.dumps(self.to_json(), sort_keys=True, separators=(",", ":"))
        return f"{self.op}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def __getitem__(self, attribute: str) -> Any:
        return dict(self.attributes)[attribute]

    def get(self, attribute: str, default: Attribute) -> Any:
        return dict(self.attributes).get(attribute, default)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "attributes": dict(self.attributes)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Task":
        """Rebuilds what `to_json` gave. Data from outside needs validating first."""
        tail = data["tail"]
        return Task(
            data["op"],
            tuple(map(_operand, data["inputs"])),
            tuple(data["shape"]),
            tuple(sorted(_with_tuples(data["attributes"]).items())),
            Tail(
                tuple(map(_operand, tail["operands"])),
                tuple(Step(**_with_tuples(step)) for step in tail["steps"]),
                tuple(tail["outputs"]),
            ),
        )


def _operand(data: dict[str, Any]) -> Operand:
    return Operand(**_with_tuples(data))


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
