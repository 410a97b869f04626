"""A node with a size that depends on the data, as the rule that imports it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.frontend.fixed import SHAPELESS, FixedImporter
from farm.frontend.lone_node import LoneNode
from farm.frontend.padded import Padded, Padding, Size, Tensor, padded
from farm.ir.graph import Value
from farm.operators.onnx_node import Part, Unsupported


@dataclass(frozen=True)
class OpenNode:
    """Its inputs are padded tensors, whether or not they have padding.

    As for an `OnnxNode`, the methods note what is `read`.
    """

    node: LoneNode
    inputs: Sequence[Tensor | None]
    padding: Padding
    # The inputs that are sequences, by position. They are None among the others.
    sequences: Mapping[int, tuple[Tensor, ...]]
    read: set[Part] = field(default_factory=set)

    @property
    def op(self) -> FixedImporter:
        return self.padding.op

    def __getitem__(self, position: int) -> Padded:
        tensor = self.optional(position)
        assert tensor
        return padded(tensor)

    def optional(self, position: int) -> Tensor | None:
        self.read.add(position)
        return self.inputs[position] if position < len(self.inputs) else None

    def inputs_from(self, first: int) -> list[Tensor | None]:
        return [self.optional(position) for position in range(first, len(self.inputs))]

    def dismiss(self, *parts: Part) -> None:
        self.read.update(parts)

    def get(self, attribute: str, default: Any = None) -> Any:
        self.read.add(attribute)
        return self.node.attributes.get(attribute, default)

    def axis(self, default: int) -> int:
        return int(self.get("axis", default) % len(self[0].sizes))

    def sizes(self, position: int) -> list[Size]:
        """An input of integers as a list, empty if it is left out."""
        return self.padding.numbers(self.optional(position))

    def numbers(self, position: int) -> list[int]:
        """The same, for one that has to be constant."""
        numbers = [size for size in self.sizes(position) if isinstance(size, int)]
        if len(numbers) < len(self.sizes(position)):
            raise Unsupported(SHAPELESS)
        return numbers

    def on(self, *values: Value) -> Sequence[Value]:
        """The node's own operator, on these in place of its first inputs."""
        self.read.update(self.node.attributes)  # The rule for fixed shapes checks these.
        rest = self.inputs_from(len(values))
        fixed = [each for each in rest if not isinstance(each, Padded)]
        if len(fixed) < len(rest):
            raise Unsupported(SHAPELESS)
        return self.op.results(self.node, [*values, *fixed])


OpenRule = Callable[[OpenNode], Tensor | Sequence[Tensor]]
