"""Operators that select as many things as the data says."""

import math
from collections.abc import Sequence

import numpy as np

from farm.frontend.fixed import SHAPELESS
from farm.frontend.open_node import OpenNode, OpenRule
from farm.frontend.padded import Padded, Size, Tensor, padded
from farm.ir.graph import Value
from farm.ir.strides import with_axis
from farm.operators.onnx_node import Unsupported
from farm.operators.selection import Positions, Suppression

_WIDEST_UNIQUE = 64  # elements of one of the slices that Unique compares


def _positions(node: OpenNode, flags: Value) -> Padded:
    op = node.op
    return node.padding.counted(op.graph.add(Positions(), op("Reshape", flags, [-1])))


def _unravelled(node: OpenNode, places: Value, shape: Sequence[int], axis: int) -> Value:
    op, parts = node.op, []
    for size in reversed(shape[1:]):
        parts.append(op("Mod", places, size, fmod=1))
        places = op("Div", places, size)
    return op("Concat", *(op("Unsqueeze", p, [axis]) for p in [places, *parts[::-1]]), axis=axis)


def _resized(x: Padded, axis: int, size: Size) -> tuple[Size, ...]:
    return (*x.sizes[:axis], size, *x.sizes[axis + 1 :])


def _non_zero(node: OpenNode) -> Tensor:
    found = _positions(node, node.op.cast(node.padding.filled(node[0], 0), "bool"))
    places = _unravelled(node, found.value, node[0].value.shape, 0)
    return Padded(places, (places.shape[0], *found.sizes))


def _flat(node: OpenNode) -> Padded:
    return padded(node.padding.reshaped(node[0], [node.padding.product(node[0].sizes)]))


def _compress(node: OpenNode) -> Tensor:
    x, axis = (node[0], node.axis(0)) if node.get("axis") is not None else (_flat(node), 0)
    flags = node.padding.in_room(node.padding.filled(node[1], 0), (x.value.shape[axis],))
    found = _positions(node, node.padding.filled(Padded(flags, (x.sizes[axis],)), 0))
    return Padded(
        node.op("Gather", x.value, found.value, axis=axis), _resized(x, axis, *found.sizes)
    )


def _suppress(node: OpenNode) -> Tensor:
    op, padding, boxes, scores = node.op, node.padding, node[0], node[1]
    batches, classes, count = scores.value.shape
    most = padding.limited((node.sizes(2) or [0])[0], count)
    room = padding.most(most)
    for own, wanted in zip(boxes.sizes, (scores.sizes[0], scores.sizes[2], 4), strict=True):
        padding.require("Equal", own, wanted, "the boxes don't fit the scores")
    if not room * batches * classes:
        node.dismiss("center_point_box", 3, 4)
        return op.graph.constant(np.zeros((0, 3), np.int64))
    corners = padding.in_room(boxes.value, (batches, count, 4))
    first, second = (op.slice(corners, 2, at, at + 2) for at in (0, 2))
    if node.get("center_point_box"):
        ends = [op(op_type, first, op("Div", second, 2)) for op_type in ("Sub", "Add")]
    else:
        ends = [op(op_type, first, second) for op_type in ("Min", "Max")]
    competes = op("Expand", np.array(True), list(scores.value.shape))
    if node.optional(4):
        competes = op("Greater", scores.value, op("Reshape", node[4].value, []))
    competes = padding.filled(Padded(competes, scores.sizes), 0)
    limit = op("Reshape", node[3].value if node.optional(3) else np.zeros(1, np.float32), [1])
    padding.require("Equal", op("Clip", limit, 0, 1), limit, "iou_threshold must be from 0 to 1")
    given = op("Concat", *ends, axis=2), scores.value, competes, padding.vector([most]), limit
    found = padding.counted(op.graph.add(Suppression(room), *given))
    return Padded(_unravelled(node, found.value, scores.value.shape, 1), (*found.sizes, 3))


def _top_k(node: OpenNode) -> list[Tensor]:
    """The padding ranks last: it has the worst value, and the later places."""
    padding, x, axis, (count,) = node.padding, node[0], node.axis(-1), node.sizes(1)
    padding.require("Less", -1, count, "k is negative")
    padding.require("LessOrEqual", count, x.sizes[axis], "k is more than the axis has")
    count = padding.limited(count, x.value.shape[axis])
    value = padding.filled(x, -math.inf if node.get("largest", 1) else math.inf, [axis])
    results = node.on(value, padding.vector([padding.most(count)]))
    return [padding.tensor(result, _resized(x, axis, count)) for result in results]


def _unique(node: OpenNode) -> list[Tensor]:
    """Sorts the slices, by each element from their last, and finds where they change."""
    op, padding = node.op, node.padding
    x, axis = (node[0], node.axis(0)) if node.get("axis") is not None else (_flat(node), 0)
    room, size = x.value.shape[axis], x.sizes[axis]
    order = [axis, *range(axis), *range(axis + 1, len(x.sizes))]
    rows = op("Reshape", op("Transpose", padding.filled(x, math.inf), perm=order), [room, -1])
    if rows.shape[1] > _WIDEST_UNIQUE:
        raise Unsupported(f"it compares slices of more than {_WIDEST_UNIQUE} elements")

    def sorting(keys: Value) -> Value:
        return op.several(2, "TopK", keys, [room], largest=0)[1]

    places = np.arange(room)
    ranked = op("Identity", places)
    for column in reversed(range(rows.shape[1])):
        keys = op("Gather", op("Gather", rows, np.array(column), axis=1), ranked)
        ranked = op("Gather", ranked, sorting(keys))
    rows = op("Gather", rows, ranked)
    is_same = op.cast(op("Equal", rows, op("Gather", rows, np.maximum(places - 1, 0))), "float32")
    changes = op("Or", op("Less", op("ReduceMin", is_same, [1], keepdims=0), 1), places == 0)
    starts = _positions(node, padding.filled(Padded(changes, (size,)), 0))
    (count,) = starts.sizes
    ends = op(
        "Where",
        op("Less", places + 1, count),
        padding.picked(starts.value, 0, op("Identity", places + 1)),
        size,
    )
    firsts, counts = op("Gather", ranked, starts.value), op("Sub", ends, starts.value)
    groups = op("Sub", op("CumSum", op.cast(changes, "int64"), np.array(0)), 1)
    inverse = op("ScatterElements", places, ranked, groups)
    if not node.get("sorted", 1):
        as_met = sorting(padding.filled(Padded(firsts, (count,)), math.inf))
        firsts, counts = (op("Gather", each, as_met) for each in (firsts, counts))
        inverse = op("Gather", sorting(as_met), inverse)
    results = [
        Padded(op("Gather", x.value, firsts, axis=axis), _resized(x, axis, count)),
        Padded(firsts, (count,)),
        padding.tensor(inverse, [size]),
        Padded(counts, (count,)),
    ]
    return [result for result, name in zip(results, node.node.proto.output, strict=False) if name]


def _slice(node: OpenNode) -> Tensor:
    op, padding, x, starts = node.op, node.padding, node[0], node.sizes(1)
    axes, steps = node.numbers(3) or range(len(starts)), node.numbers(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, node.sizes(2), axes, steps, strict=True):
        axis %= len(x.sizes)
        size, room = x.sizes[axis], x.value.shape[axis]

        def clamped(place: Size, low: int, size: Size = size, step: int = step) -> Size:
            place = padding.size(
                "Where", op("Less", place, 0), op("Add", op("Max", place, -(2**40)), size), place
            )
            return padding.size("Min", op("Max", place, low), op("Sub", size, int(step < 0)))

        first, last = clamped(start, 0), clamped(end, -(step < 0))
        length = op("Sub", last, first) if step > 0 else op("Sub", first, last)
        stride = min(abs(step), room)
        count = padding.limited(
            padding.size("Div", op("Add", length, stride - 1), stride), -(-room // stride)
        )
        if (
            step == 1
            and len(starts) == 1
            and (width := op.bounds.distance(node[1].value, node[2].value)) is not None
            and width > 0
        ):
            count = padding.limited(count, width)
            padding.windows.update([count] if isinstance(count, Value) else [])
        most = padding.most(count)
        if isinstance(first, int) and step == 1:
            value = op.slice(x.value, axis, first, room)
        elif most:
            value = padding.picked(
                x.value, axis, op("Add", np.arange(most) * stride * np.sign(step), first)
            )
        else:
            value = op.graph.constant(np.zeros(with_axis(x.value.shape, axis, 0), x.value.dtype))
        x = padded(padding.tensor(value, _resized(x, axis, count)))
    return padding.tensor(x.value, x.sizes)


def _range(node: OpenNode) -> Tensor:
    op, padding, start, limit = node.op, node.padding, node[0].value, node[1].value
    if "int" not in start.dtype:
        raise Unsupported(SHAPELESS)
    (step,), (first,), (last,) = node.numbers(2), node.sizes(0), node.sizes(1)
    length = op.bounds.distance(start, limit) or padding.size("Sub", last, first)
    count = padding.size("Max", op("Div", op("Add", length, step - int(np.sign(step))), step), 0)
    values = op("Add", (np.arange(padding.most(count)) * step).astype(start.dtype), start)
    return padding.tensor(values, [count])


RULES: dict[str, OpenRule] = {
    "NonZero": _non_zero,
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "TopK": _top_k,
    "Unique": _unique,
    "Slice": _slice,
    "Range": _range,
}
