"""An ONNX node that TVM's importer has lowered, since no operator of farm's covers it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from farm.host.lazy import np
from farm.ir.operator import Arranger, Computation, Operator, Placed
from farm.ir.source import ImportedFunction
from farm.ir.strides import Array
from farm.ir.task import Attribute, Operand, Shape, Task, shape_text


@dataclass(frozen=True)
class Imported(Computation):
    """What a task keeps of such a node: its ONNX `operator`, and a digest of the `node`.

    `form` is "mended" where farm has replaced TVM's own form, whose traces don't suit it.
    """

    name = "onnx"
    operator: str
    node: str
    form: str = ""

    def attributes(self) -> dict[str, Attribute]:
        mended = {"form": self.form} if self.form else {}
        return {"operator": self.operator, "node": self.node, **mended}

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[0]

    def meaning(self, *inputs: Array) -> Array:
        raise TypeError("An imported node means what ONNX Runtime makes of it.")

    def label(self, task: Task) -> str:
        return f"{self.operator} {shape_text(task.shape)}"

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        def draw(operand: Operand) -> Array:
            if operand.dtype.startswith("float"):
                return random.uniform(0.5, 1, operand.size)
            if self.operator in ("Div", "Mod"):
                return random.integers(1, 9, operand.size)
            # The only integers that are sure to be valid indices are -1 and 0.
            return random.integers(operand.dtype.startswith("int") * -1, 1, operand.size)

        return list(map(draw, task.inputs))


@dataclass(frozen=True)
class ImportedNode(Operator):
    """Such a node in a graph, with the `function` that computes it on dense tensors."""

    stored: Imported
    function: ImportedFunction
    types: tuple[tuple[Shape, str], ...]
    discontinuous: bool

    def results(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[tuple[Shape, str]]:
        return list(self.types)

    def arrange(self, layout: Arranger, *inputs: Placed) -> Sequence[Placed]:
        dense = [*map(layout.dense, inputs), *map(layout.constant, self.function.constants)]
        return layout.call_function(self.stored, self.function.to_bytes(), dense, self.types)

    @property
    def is_discontinuous(self) -> bool:
        return self.discontinuous
