"""An ONNX node as its lowering sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farm.compiler.graph import Graph, NotNative, Value
from farm.kernels.task import Shape


@dataclass(frozen=True)
class Node:
    """`inputs` holds None for an optional input that is left out; `shapes` are the outputs'.

    `feeds_a_jump` says that the result is later rounded, compared or the like.
    """

    graph: Graph
    inputs: Sequence[Value | None]
    shapes: Sequence[Shape]
    attributes: Mapping[str, Any]
    feeds_a_jump: bool

    def __getitem__(self, position: int) -> Value:
        """An input that templates can compute with."""
        value = self.optional(position)
        if value is None or value.view.dtype != "float32":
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

    def numbers(self, position: int) -> list[Any]:
        """A constant input as a flat list, empty if it is left out."""
        value = self.optional(position)
        return list(self.graph.array(value).ravel().tolist()) if value else []


Lowering = Callable[[Node], Value | Sequence[Value]]
