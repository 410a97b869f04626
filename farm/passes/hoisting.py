"""Arithmetic on scales that are found while running is done as soon as they are known."""

from dataclasses import replace

from farm.ir.graph import Graph, Node, Value
from farm.operators.arithmetic import Pointwise
from farm.operators.quantize import ScaleAndZeroPoint
from farm.operators.views import View
from farm.passes.context import Context


def hoist_scales(graph: Graph, context: Context) -> Graph:
    """A product's epilogue can only read what was computed before the product."""
    after: dict[Value, int] = {}  # the position of the last scale that a value needs

    def position(number: int, node: Node) -> int:
        computed = [value for value in node.inputs if value not in graph.constants]
        if isinstance(node.operator, Pointwise | View) and computed and after.keys() >= {*computed}:
            number = max(after[value] for value in computed)
        elif not isinstance(node.operator, ScaleAndZeroPoint):
            return number
        after[node.outputs[0]] = number
        return number

    positions = [position(number, node) for number, node in enumerate(graph.nodes)]
    order = sorted(range(len(positions)), key=positions.__getitem__)
    return replace(graph, nodes=tuple(graph.nodes[number] for number in order))
