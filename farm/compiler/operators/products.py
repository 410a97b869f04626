"""MatMul and Gemm."""

import numpy as np

from farm.compiler.graph import Graph, Value
from farm.compiler.operators.node import Lowering, Node


def _product(graph: Graph, left: Value, right: Value) -> Value:
    if len(right.shape) == 2:
        right = graph.dense(right) if right.view.constant else right
    else:
        batches = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left = left.broadcast((*batches, *left.shape[-2:]))
        right = right.broadcast((*batches, *right.shape[-2:]))
    return graph.call("matmul", [left, right], (*left.shape[:-1], right.shape[-1]))


def _matmul(node: Node) -> Value:
    graph, left, right = node.graph, node[0], node[1]
    if len(left.shape) == 1:
        left = graph.reshape(left, (1, *left.shape))
    if len(right.shape) == 1:
        right = graph.reshape(right, (*right.shape, 1))
    return graph.reshape(_product(graph, left, right), node.shape)


def _gemm(node: Node) -> Value:
    graph = node.graph
    left = node[0].permute((1, 0)) if node.get("transA") else node[0]
    right = node[1].permute((1, 0)) if node.get("transB") else node[1]

    def scaled(value: Value, attribute: str) -> Value:
        factor = node.get(attribute, 1.0)
        return value if factor == 1 else graph.apply("mul", value, factor)

    addend = scaled(node[2], "beta") if node.optional(2) and node.get("beta", 1) else None
    result = scaled(_product(graph, left, right), "alpha")
    return graph.apply("add", result, addend) if addend else result


LOWERINGS: dict[str, Lowering] = {"MatMul": _matmul, "Gemm": _gemm}
