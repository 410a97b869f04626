"""Running sums and products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.graph import Value
from farm.ir.strides import Array
from farm.ir.task import Attribute, Task
from farm.loops.addressing import rows
from farm.operators.onnx_node import OnnxNode, Rule, on_any_type
from farm.operators.plain import PlainComputation
from farm.operators.views import Slice, transpose

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Finish, Pointer


@dataclass(frozen=True)
class Cumulative(PlainComputation):
    """Along the last axis. Floats are added up in float64. An `exclusive` one lags by one."""

    name = "cumulative"
    only_moves = True
    multiplies: int
    exclusive: int

    def attributes(self) -> dict[str, Attribute]:
        return {"multiplies": self.multiplies, "exclusive": self.exclusive}

    def meaning(self, *inputs: Array) -> Array:
        (x,) = inputs
        wide = np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype
        if self.exclusive:
            x = np.concatenate([np.full_like(x[..., :1], self.multiplies), x[..., :-1]], -1)
        return np.asarray((np.cumprod if self.multiplies else np.cumsum)(x, -1, wide))

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        (x,) = task.inputs
        wide = "float64" if x.dtype.startswith("float") else x.dtype
        for row, line in rows(e, x, inputs[0]):
            total = e.register(e.constant(self.multiplies, 1, wide), 1)
            for column in e.loop(x.shape[-1]):
                before, term = (
                    e.let(total.value),
                    e.cast((line + column * x.strides[-1]).load(), wide),
                )
                total.set(before * term if self.multiplies else before + term)
                finish(row, column, before if self.exclusive else total.value, 1)


def _rule(multiplies: int) -> Rule:
    def lower(node: OnnxNode) -> Value:
        graph, rank = node.graph, len(node.shape)
        axis = node.numbers(1)[0] % rank
        order = [*range(axis), *range(axis + 1, rank), axis]
        count = node.shape[axis]
        first, step = (count - 1, -1) if node.get("reverse") else (0, 1)
        walk = Slice(rank - 1, first, count, step)
        lines = graph.add(walk, transpose(graph, node[0], order))
        totals = graph.add(Cumulative(multiplies, node.get("exclusive", 0)), lines)
        return transpose(graph, graph.add(walk, totals), np.argsort(order).tolist())

    return on_any_type(lower)


RULES: dict[str, Rule] = {"CumSum": _rule(0), "CumProd": _rule(1)}
