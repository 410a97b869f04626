"""Divisions by a number become multiplications, where nothing downstream can tell."""

import math
from dataclasses import replace

from farm.ir.graph import Graph, Node, Value
from farm.operators.arithmetic import Pointwise
from farm.passes.context import Context


def multiply_by_reciprocals(graph: Graph, context: Context) -> Graph:
    """A reciprocal is faster and as close, but 41 * (1 / 41) is below 1, which Floor can tell."""
    decisive = _values_before_discontinuities(graph)

    def rewritten(node: Node) -> Node:
        match node.operator:
            case Pointwise("div", (None, float(divisor))) if 1e-30 < abs(divisor) < 1e30:
                is_exact = math.frexp(abs(divisor))[0] == 0.5
                if is_exact or node.outputs[0] not in decisive:
                    return replace(node, operator=Pointwise("mul", (None, 1 / divisor)))
        return node

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))


def _values_before_discontinuities(graph: Graph) -> set[Value]:
    """Those whose last bit can decide a rounding or a comparison."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        passes_it_on = not node.operator.is_inexact and not found.isdisjoint(node.outputs)
        if node.operator.is_discontinuous or passes_it_on:
            found.update(node.inputs)
    return found
