"""Looking up rows of a table, as an embedding does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.ir.graph import Value
from farm.ir.operator import elementwise_flops
from farm.ir.strides import Array, with_axis
from farm.ir.task import Shape, Task
from farm.lazy import np
from farm.operators.onnx_node import OnnxNode, Rule, also_on_bytes
from farm.operators.plain import PlainComputation
from farm.operators.views import Slice, reshape

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Finish, Pointer


@dataclass(frozen=True)
class Gather(PlainComputation):
    """Picks along the middle axis of (outer, entries, inner), by a vector of indices.

    An index out of range is an error; TVM's own kernel would read outside the table.
    """

    name = "gather"
    only_moves = True

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return with_axis(shapes[0], 1, shapes[1][0])

    def meaning(self, *inputs: Array) -> Array:
        table, indices = inputs
        return np.asarray(table[:, indices])

    def flops(self, task: Task) -> int:
        return elementwise_flops(task)

    def bytes_read(self, task: Task) -> int:
        return math.prod(task.shape) * task.inputs[0].itemsize + task.inputs[1].distinct_bytes

    def test_data(self, task: Task, noise: list[Array], random: np.random.Generator) -> list[Array]:
        return [noise[0], random.integers(task.inputs[0].shape[1], size=noise[1].size)]

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        table, indices = inputs
        outer, count, inner = task.shape
        entries = task.inputs[0].shape[1]
        apart, down, across = task.inputs[0].strides
        for number in e.loop(count):
            index = e.let((indices + number).load())
            for in_range in (index >= -entries, index < entries):
                e.require(in_range, f"an index for Gather is outside its {entries} entries")
        for first, number in e.grid(outer, count):
            index = e.let(e.cast((indices + number).load(), "int32"))
            line = table + e.let(first * apart + e.select(index < 0, index + entries, index) * down)
            for column, lanes in e.vectors(inner):
                value = (line + column * across).load(lanes, across)
                finish(first * count + number, column, value, lanes)


def _gather(node: OnnxNode) -> Value:
    graph, axis, shape, indices = node.graph, node.axis(0), node[0].shape, node.optional(1)
    assert indices
    count = math.prod(indices.shape)
    if indices in graph.constants and count == 1:
        picked = graph.add(Slice(axis, node.numbers(1)[0] % shape[axis], 1), node[0])
    else:
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        table = reshape(graph, node[0], (outer, shape[axis], inner))
        picked = graph.add(Gather(), table, reshape(graph, indices, (count,)))
    return reshape(graph, picked, node.shape)


RULES: dict[str, Rule] = {"Gather": also_on_bytes(_gather)}
