"""Kernels that select a number of things which depends on the data.

Each gives a vector with room for the most there can be, zeros where unused, and last the count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.operator import Arranger, Placed
from farm.ir.strides import Array
from farm.ir.task import Attribute, Shape, Task
from farm.operators.plain import PlainComputation

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Finish, Pointer


@dataclass(frozen=True)
class Selection(PlainComputation):
    is_discontinuous = True

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "int64"

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        return layout.call(self, list(map(layout.dense, inputs)))

    def _with_count(self, found: Sequence[int] | Array, shapes: Sequence[Shape]) -> Array:
        result = np.zeros(self.result_shape(shapes), np.int64)
        result[: len(found)], result[-1] = found, len(found)
        return result

    def _finish_rest(self, e: Emitter, task: Task, count: Expr, finish: Finish) -> None:
        count, room = e.let(count), task.shape[0] - 1
        for unused in e.loop(room - count, count):
            finish(0, unused, e.constant(0, 1, "int64"), 1)
        finish(0, room, e.cast(count, "int64"), 1)


@dataclass(frozen=True)
class Positions(Selection):
    """Where a vector of flags is true."""

    name = "positions"

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (shapes[0][0] + 1,)

    def meaning(self, *inputs: Array) -> Array:
        return self._with_count(np.flatnonzero(inputs[0]), [inputs[0].shape])

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        count = e.register(e.cast(0, "int32"), 1)
        for position in e.loop(task.inputs[0].shape[0]):
            with e.when((inputs[0] + position).load() > 0):
                finish(0, e.let(count.value), e.cast(position, "int64"), 1)
                count.set(count.value + 1)
        self._finish_rest(e, task, count.value, finish)


@dataclass(frozen=True)
class Suppression(Selection):
    """The flat places of the scores whose boxes survive, by batch and class, and the best first.

    It takes boxes (batches, boxes, 4) as their low and then high corners, scores (batches, classes,
    boxes), flags for the scores that compete, the most to keep of a class, and the overlap that
    suppresses. No more than `most` are kept in any case.
    """

    name = "suppression"
    most: int

    def attributes(self) -> dict[str, Attribute]:
        return {"most": self.most}

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (math.prod(shapes[1][:2]) * self.most + 1,)

    def meaning(self, *inputs: Array) -> Array:
        boxes, scores, competes, most, limit = inputs
        found: list[int] = []
        for row, (batch, kind) in enumerate(np.ndindex(scores.shape[:2])):
            left = np.flatnonzero(competes[batch, kind])
            low, high = np.split(boxes[batch].astype(np.float32), 2, -1)
            areas = (high - low).prod(-1)
            for _ in range(min(self.most, most.item())):
                if not left.size:
                    break
                best = left[scores[batch, kind, left].argmax()]
                found.append(row * scores.shape[2] + best)
                sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
                shared = sides.clip(0).prod(-1)
                overlap = shared / (areas[left] + areas[best] - shared)
                left = left[(left != best) & ~((shared > 0) & (overlap > limit.item()))]
        return self._with_count(found, [array.shape for array in inputs])

    def flops(self, task: Task) -> int:
        return math.prod(task.inputs[1].shape) * min(self.most, 16)

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        """Whole corners keep each overlap clear of the limit."""
        low = random.integers(16, size=(drawn[0].size // 4, 2))
        boxes = np.concatenate([low, low + random.integers(1, 9, low.shape)], -1).ravel()
        return [boxes, *drawn[1:3], np.array([self.most]), np.array([0.3141])]

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        boxes, scores, competes, most, limit = inputs
        batches, classes, count = task.inputs[1].shape
        left = e.workspace(count, "int32", "left")
        kept, size = (e.register(e.cast(0, "int32"), 1) for _ in range(2))
        rounds = e.let(e.cast(e.minimum(most.load(), e.constant(self.most, 1, "int64")), "int32"))
        for row in e.loop(batches * classes):
            line, corners = scores + row * count, boxes + e.divide(row, classes)[0] * (4 * count)
            size.set(e.cast(0, "int32"))
            for box in e.loop(count):
                with e.when((competes + (row * count + box)).load() > 0):
                    (left + size.value).store(e.cast(box, "int32"))
                    size.set(size.value + 1)
            for _ in e.loop(e.smaller(rounds, size.value)):
                with e.when(size.value > 0):
                    before, leader = e.let(size.value), e.register(left.load(), 1)
                    for at in e.loop(before):
                        box = e.let((left + at).load())
                        with e.when((line + box).load() > (line + leader.value).load()):
                            leader.set(box)
                    best = e.let(leader.value)
                    finish(0, e.let(kept.value), e.cast(row * count + best, "int64"), 1)
                    kept.set(kept.value + 1)
                    size.set(e.cast(0, "int32"))
                    for at in e.loop(before):
                        box = e.let((left + at).load())
                        overlaps = _overlaps(e, corners + 4 * box, corners + 4 * best, limit.load())
                        with e.when(e.negated(overlaps | e.equal(box, best))):
                            (left + size.value).store(box)
                            size.set(size.value + 1)
        self._finish_rest(e, task, kept.value, finish)


def _overlaps(e: Emitter, first: Pointer, second: Pointer, limit: Expr) -> Expr:
    a, b = ([e.let((box + at).load()) for at in range(4)] for box in (first, second))
    sides = (e.minimum(a[axis + 2], b[axis + 2]) - e.maximum(a[axis], b[axis]) for axis in range(2))
    height, width = (e.let(e.maximum(side, e.constant(0))) for side in sides)
    shared = e.let(height * width)
    areas = [e.let((box[2] - box[0]) * (box[3] - box[1])) for box in (a, b)]
    return (shared > 0) & (shared / e.opaque(areas[0] + areas[1] - shared) > limit)
