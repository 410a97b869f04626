"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from farm.ir.graph import GraphBuilder, Value
from farm.ir.operator import Computation, shape_text
from farm.ir.strides import Array
from farm.ir.task import Shape, Task
from farm.operators.arithmetic import apply
from farm.operators.onnx_node import OnnxNode, Rule
from farm.operators.views import Broadcast, reshape, transpose

if TYPE_CHECKING:
    from farm.passes.layout import Layout, Placed


@dataclass(frozen=True)
class Matmul(Computation):
    """(..., rows, depth) times one matrix, or times as many as it has."""

    name = "matmul"
    is_inexact = True

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][:-1], shapes[1][-1])

    def arrange(self, layout: Layout, *inputs: Placed) -> Placed:
        left, right = inputs
        are_weights = right.view.constant and len(right.shape) == 2
        return layout.call(self, [left, layout.dense(right) if are_weights else right])

    def meaning(self, *inputs: Array) -> Array:
        left, right = map(np.ascontiguousarray, inputs)
        return np.asarray(left @ right)

    def flops(self, task: Task) -> int:
        return 2 * math.prod(task.shape) * task.inputs[0].shape[-1]

    def label(self, task: Task) -> str:
        return f"matmul {shape_text(task.inputs[0].shape)}>{task.shape[-1]}"

    def test_data(self, task: Task, noise: list[Array], random: np.random.Generator) -> list[Array]:
        return with_small_weights(task, noise)


def with_small_weights(task: Task, noise: list[Array]) -> list[Array]:
    """A product's results near 1, as in a network, so that a clipping tail doesn't hide them."""
    return [noise[0], noise[1] * math.sqrt(task.shape[-1] / math.prod(task.inputs[1].shape))]


def _product(graph: GraphBuilder, left: Value, right: Value) -> Value:
    if len(right.shape) > 2:
        batches = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (graph.add(Broadcast((*batches, *v.shape[-2:])), v) for v in (left, right))
    return graph.add(Matmul(), left, right)


def _matmul(node: OnnxNode) -> Value:
    graph, left, right = node.graph, node[0], node[1]
    if len(left.shape) == 1:
        left = reshape(graph, left, (1, *left.shape))
    if len(right.shape) == 1:
        right = reshape(graph, right, (*right.shape, 1))
    return reshape(graph, _product(graph, left, right), node.shape)


def _gemm(node: OnnxNode) -> Value:
    graph = node.graph
    left = transpose(graph, node[0], (1, 0)) if node.get("transA") else node[0]
    right = transpose(graph, node[1], (1, 0)) if node.get("transB") else node[1]

    def scaled(value: Value, attribute: str) -> Value:
        factor = node.get(attribute, 1.0)
        return value if factor == 1 else apply(graph, "mul", value, factor)

    addend = scaled(node[2], "beta") if node.optional(2) and node.get("beta", 1) else None
    result = scaled(_product(graph, left, right), "alpha")
    return apply(graph, "add", result, addend) if addend else result


RULES: dict[str, Rule] = {"MatMul": _matmul, "Gemm": _gemm}
