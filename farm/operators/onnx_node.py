"""An ONNX node as the rule that imports it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from farm.ir.graph import GraphBuilder, Value
from farm.ir.strides import Array
from farm.ir.task import BYTES, Shape

FLOATS = ("float32", "float16")


class NotNative(Exception):
    """No operator of farm's covers this node, so it goes to TVM's importer."""


@dataclass(frozen=True)
class OnnxNode:
    """A node's inputs, with None for one that is left out, and its outputs' `shapes` and `dtype`.

    The rule `accepts` inputs of these types.
    """

    graph: GraphBuilder
    inputs: Sequence[Value | None]
    shapes: Sequence[Shape]
    dtype: str
    attributes: Mapping[str, Any]
    accepts: tuple[str, ...] = FLOATS

    def __getitem__(self, position: int) -> Value:
        """An input that templates can compute with."""
        value = self.optional(position)
        if value is None or value.dtype not in self.accepts:
            raise NotNative
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int) -> int:
        return int(self.get("axis", default) % len(self[0].shape))

    def array(self, position: int) -> Array:
        """An input that has to be constant."""
        value = self.optional(position)
        if value is None or value not in self.graph.constants:
            raise NotNative
        return self.graph.constants[value]

    def numbers(self, position: int) -> list[Any]:
        """A constant input as a flat list, empty if it is left out."""
        return list(self.array(position).ravel().tolist()) if self.optional(position) else []


Rule = Callable[[OnnxNode], Value | Sequence[Value]]


def also_on_bytes(rule: Rule) -> Rule:
    return lambda node: rule(replace(node, accepts=FLOATS + BYTES))
