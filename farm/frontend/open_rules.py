"""Ordinary operators, on tensors or with shapes that depend on the data."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from farm.frontend import open_selections
from farm.frontend.open_node import OpenNode, OpenRule
from farm.frontend.padded import Padded, Size, Tensor, padded
from farm.ir.graph import Value
from farm.ir.strides import with_axis
from farm.operators.gather import from_start
from farm.operators.onnx_node import Unsupported

OPEN_AXIS = "it works along an axis whose size depends on the data"

_ELEMENTWISE = """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
# Each entry of their first input's first axis is computed alone.
_BY_BATCH = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
    GlobalMaxPool GroupNormalization InstanceNormalization MaxPool""".split()  # noqa: SIM905
# The identity of each reduction, with which the padding is filled.
_NEUTRAL = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceMean"), 0),
    **dict.fromkeys(("ReduceMax", "ArgMax", "Softmax", "LogSoftmax"), -math.inf),
    **dict.fromkeys(("ReduceMin", "ArgMin"), math.inf),
    "ReduceProd": 1,
    "CumSum": 0,
}


def _elementwise(node: OpenNode) -> Tensor:
    values, sizes = node.padding.broadcast([node[at] for at in range(len(node.inputs))])
    return node.padding.tensor(node.on(*values)[0], sizes)


def _like_input(node: OpenNode) -> Tensor:
    """For those whose result has the first input's shape."""
    x, operator = node[0], node.node.operator
    if operator in _NEUTRAL:
        axis = node.numbers(1)[0] % len(x.sizes) if operator == "CumSum" else node.axis(-1)
        return Padded(node.on(node.padding.filled(x, _NEUTRAL[operator], [axis]))[0], x.sizes)
    if operator == "LayerNormalization" and max(x.open_axes) >= node.axis(-1):
        raise Unsupported(OPEN_AXIS)
    return Padded(node.on(x.value)[0], x.sizes)


def _by_batch(node: OpenNode) -> Tensor:
    if node[0].open_axes != [0] or node.get("transA"):
        raise Unsupported(OPEN_AXIS)
    result = node.on(node[0].value)[0]
    return Padded(result, (node[0].sizes[0], *result.shape[1:]))


def _roi_align(node: OpenNode) -> Tensor:
    if node[0].open_axes:
        raise Unsupported(OPEN_AXIS)
    node.padding.require("Equal", node[1].sizes[0], node[2].sizes[0], "each box needs one batch")
    boxes, batches = (node.padding.filled(node[at], 0) for at in (1, 2))
    result = node.on(node[0].value, boxes, node.padding.in_room(batches, boxes.shape[:1]))[0]
    return node.padding.tensor(result, (node[1].sizes[0], *result.shape[1:]))


def _reduce(node: OpenNode) -> Tensor:
    op, x, operator = node.op, node[0], node.node.operator
    rank = len(x.sizes)
    skips = node.get("noop_with_empty_axes")
    axes = [node.axis(0)] if operator.startswith("Arg") else node.get("axes") or node.numbers(1)
    if node.get("select_last_index") or (skips and not axes):
        raise Unsupported(OPEN_AXIS)
    axes = [axis % rank for axis in axes or range(rank)]
    if operator.startswith("Arg"):
        node.padding.require("Less", 0, x.sizes[axes[0]], "the axis is empty")
    value, keeps = node.padding.filled(x, _NEUTRAL[operator], axes), node.get("keepdims", 1)
    if operator == "ReduceMean":
        count = op("Max", node.padding.product(x.sizes[axis] for axis in axes), 1)
        result = op(
            "Div", op("ReduceSum", value, axes, keepdims=keeps), op.cast(count, value.dtype)
        )
    else:
        (result,) = node.on(value)
    sizes = [1 if a in axes else s for a, s in enumerate(x.sizes) if keeps or a not in axes]
    return node.padding.tensor(result, sizes)


def _matmul(node: OpenNode) -> Tensor:
    padding, a, b = node.padding, node[0], node[1]
    open_batches = any(axis < len(x.sizes) - 2 for x in (a, b) for axis in x.open_axes)
    if min(len(a.sizes), len(b.sizes)) < 2 or (open_batches and len(b.sizes) > 2):
        raise Unsupported(OPEN_AXIS)
    padding.require("Equal", a.sizes[-1], b.sizes[-2], "the sizes of its inputs don't fit")
    depth = min(a.value.shape[-1], b.value.shape[-2])
    left, right = (
        node.op.slice(padding.filled(x, 0, [len(x.sizes) + axis]), axis, 0, depth)
        for x, axis in ((a, -1), (b, -2))
    )
    (result,) = node.on(left, right)
    batches = a.sizes[:-2] if len(b.sizes) == 2 else result.shape[:-2]
    return padding.tensor(result, (*batches, a.sizes[-2], b.sizes[-1]))


def _transpose(node: OpenNode) -> Tensor:
    order = node.get("perm") or range(len(node[0].sizes))[::-1]
    return Padded(node.on(node[0].value)[0], tuple(node[0].sizes[axis] for axis in order))


def _unsqueeze(node: OpenNode) -> Tensor:
    sizes, axes = list(node[0].sizes), node.numbers(1)
    for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return node.padding.reshaped(node[0], sizes)


def _squeeze(node: OpenNode) -> Tensor:
    """It needs its axes named: an open size that happened to be 1 would change the rank."""
    x = node[0]
    axes = [axis % len(x.sizes) for axis in node.numbers(1)]
    for axis in x.open_axes:
        if axis in axes:
            node.padding.require("Equal", x.sizes[axis], 1, "the axis must have one element")
        elif not axes:
            raise Unsupported("the rank of its result depends on the data")
    kept = [s for axis, s in enumerate(x.sizes) if (axis not in axes if axes else s != 1)]
    return node.padding.reshaped(x, kept)


def _flatten(node: OpenNode) -> Tensor:
    sizes, axis, product = node[0].sizes, node.get("axis", 1), node.padding.product
    return node.padding.reshaped(node[0], [product(sizes[:axis]), product(sizes[axis:])])


def _reshape(node: OpenNode) -> Tensor:
    padding, x, sizes = node.padding, node[0], node.sizes(1)
    total, room = padding.product(x.sizes), math.prod(x.value.shape)
    for axis, size in enumerate(sizes):
        if (
            padding.least(size) <= 0
            and size != -1
            and not node.get("allowzero")
            and axis < len(x.sizes)
        ):
            sizes[axis] = (
                x.sizes[axis]
                if size == 0
                else node.op("Where", node.op("Equal", size, 0), x.sizes[axis], size)
            )
        if isinstance(size, Value) and padding.least(size) < 0:
            raise Unsupported("its shape is known only at run time")
    if -1 in sizes:
        known, left = [s for s in sizes if s != -1], list(x.sizes)
        for size in list(known):
            if size in left:
                known.remove(size)
                left.remove(size)
        rest, divisor = padding.product(left), padding.product(known)
        share = rest if divisor == 1 else padding.size("Div", rest, node.op("Max", divisor, 1))
        sizes[sizes.index(-1)] = (
            share if padding.most(share) <= room else padding.limited(share, room)
        )
    padding.require("Equal", padding.product(sizes), total, "the new shape has another size")
    return padding.reshaped(x, sizes)


def _expand(node: OpenNode) -> Tensor:
    op, padding, sizes = node.op, node.padding, node.sizes(1)
    room = tuple(map(padding.most, sizes))
    wanted = Padded(op.graph.constant(np.broadcast_to(np.float32(0), room)), tuple(sizes))
    (value, other), sizes = padding.broadcast([node[0], wanted])
    return padding.tensor(op("Expand", value, list(other.shape)), sizes)


def _constant_of_shape(node: OpenNode) -> Tensor:
    fill, sizes = node.get("value"), node.sizes(0)
    array = numpy_helper.to_array(fill).reshape(()) if fill else np.zeros((), np.float32)
    return node.padding.tensor(node.op("Expand", array, list(map(node.padding.most, sizes))), sizes)


def _in_range(node: OpenNode, indices: Padded, size: Size) -> Value:
    """Indices counted from the start. Invalid ones are moved beyond the padding too."""
    op = node.op
    places = op.cast(indices.value, "int64")
    if isinstance(size, Value):
        places = op("Where", op("Less", places, 0), op("Add", places, size), places)
        inside = op("And", op("Greater", places, -1), op("Less", places, size))
        places = op("Where", inside, places, 2**31)
    return node.padding.filled(Padded(places, indices.sizes), 0)


def _gather(node: OpenNode) -> Tensor:
    x, indices, axis = node[0], node[1], node.axis(0)
    places = _in_range(node, indices, x.sizes[axis])
    if node.node.operator == "GatherElements":
        for at, (own, size) in enumerate(zip(indices.sizes, x.sizes, strict=True)):
            if at != axis and own != size:
                node.padding.require("LessOrEqual", own, size, "the indices don't fit the data")
                places = node.op.slice(places, at, 0, min(places.shape[at], x.value.shape[at]))
        result = node.padding.in_room(node.on(x.value, places)[0], indices.value.shape)
        return node.padding.tensor(result, indices.sizes)
    (result,) = node.on(x.value, places)
    return node.padding.tensor(result, (*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]))


def _rows(node: OpenNode) -> tuple[Value, int]:
    """The indices of GatherND or ScatterND, and how many axes each has."""
    indices = node[1]
    if not isinstance(depth := indices.sizes[-1], int) or node.get("batch_dims"):
        raise Unsupported(OPEN_AXIS)
    columns = (
        Padded(node.op.slice(indices.value, -1, at, at + 1), (*indices.sizes[:-1], 1))
        for at in range(depth)
    )
    parts = (
        _in_range(node, each, size) for each, size in zip(columns, node[0].sizes, strict=False)
    )
    return node.op("Concat", *parts, axis=-1), depth


def _gather_nd(node: OpenNode) -> Tensor:
    rows, depth = _rows(node)
    (result,) = node.on(node[0].value, rows)
    return node.padding.tensor(result, (*node[1].sizes[:-1], *node[0].sizes[depth:]))


def _scatter_nd(node: OpenNode) -> Tensor:
    """The padding's updates go to a spare row, which is put in front."""
    op, padding, x, indices = node.op, node.padding, node[0], node[1]
    rows, depth = _rows(node)
    room = (*rows.shape[:-1], *x.value.shape[depth:])
    for given, wanted in zip(node[2].sizes, (*indices.sizes[:-1], *x.sizes[depth:]), strict=True):
        padding.require("Equal", given, wanted, "the updates don't fit the indices")
    updates = padding.in_room(node[2].value, room)
    if not indices.open_axes:
        return padding.tensor(node.on(x.value, rows, updates)[0], x.sizes)
    first = op("Add", from_start(op, op.slice(rows, -1, 0, 1), x.value.shape[0]), 1)
    shifted = op("Concat", first, op.slice(rows, -1, 1, depth), axis=-1)
    rows = padding.filled(Padded(shifted, indices.sizes), 0)
    (result,) = node.on(op("Pad", x.value, [1, 0], None, [0]), rows, updates)
    return padding.tensor(op.slice(result, 0, 1, result.shape[0]), x.sizes)


def _concat(node: OpenNode) -> Tensor:
    op, padding, axis = node.op, node.padding, node.axis(0)
    parts = [node[at] for at in range(len(node.inputs))]
    room = tuple(map(min, zip(*(part.value.shape for part in parts), strict=True)))
    sizes = [
        min(own, key=lambda s: isinstance(s, Value))
        for own in zip(*(p.sizes for p in parts), strict=True)
    ]
    for part in parts:
        for other, (own, size) in enumerate(zip(part.sizes, sizes, strict=True)):
            if other != axis and own != size:
                padding.require("Equal", own, size, "the sizes of its inputs don't fit")
    room = tuple(s if isinstance(s, int) else n for s, n in zip(sizes, room, strict=True))
    values = [padding.in_room(p.value, with_axis(room, axis, p.value.shape[axis])) for p in parts]
    (joined,) = node.on(*values)
    places = steps = op("Identity", np.arange(joined.shape[axis]))
    end: Size = 0
    for number, part in enumerate(parts, 1):
        end = padding.size("Add", end, part.sizes[axis])
        if axis in part.open_axes and number < len(parts):  # What follows moves up over the gap.
            gap = op("Sub", part.value.shape[axis], part.sizes[axis])
            places = op("Add", places, op("Where", op("Less", steps, end), 0, gap))
    sizes[axis] = end
    return padding.tensor(
        joined if places is steps else padding.picked(joined, axis, places), sizes
    )


def _split(node: OpenNode) -> Sequence[Tensor]:
    x, axis = node[0], node.axis(0)
    if axis in x.open_axes:
        raise Unsupported(OPEN_AXIS)
    parts = node.on(x.value)
    return [Padded(p, (*x.sizes[:axis], p.shape[axis], *x.sizes[axis + 1 :])) for p in parts]


def _pad(node: OpenNode) -> Tensor:
    op, padding, x, pads = node.op, node.padding, node[0], node.sizes(1)
    if node.get("mode", "constant") != "constant":
        raise Unsupported(OPEN_AXIS)
    fill = op("Reshape", node[2].value, []) if node.optional(2) else np.zeros((), x.value.dtype)
    axes = node.numbers(3) or range(len(x.sizes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if (before, after) != (0, 0):
            axis %= len(x.sizes)
            size = padding.size("Add", op("Add", x.sizes[axis], before), after)
            places = op(
                "Sub",
                padding.places(with_axis(x.value.shape, axis, padding.most(size)), axis),
                before,
            )
            inside = op("And", op("Greater", places, -1), op("Less", places, x.sizes[axis]))
            value = op("Where", inside, padding.picked(x.value, axis, places), fill)
            x = padded(padding.tensor(value, (*x.sizes[:axis], size, *x.sizes[axis + 1 :])))
    return padding.tensor(x.value, x.sizes)


RULES: dict[str, OpenRule] = {
    **open_selections.RULES,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys((*_BY_BATCH, "Gemm"), _by_batch),
    **dict.fromkeys((op for op in _NEUTRAL if op.startswith(("Reduce", "Arg"))), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax", "CumSum", "Clip", "LayerNormalization"), _like_input),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "GatherND": _gather_nd,
    "MatMul": _matmul,
    "Pad": _pad,
    "Reshape": _reshape,
    "RoiAlign": _roi_align,
    "ScatterND": _scatter_nd,
    "Shape": lambda n: n.padding.vector(n[0].sizes[n.get("start") : n.get("end")]),
    "Size": lambda n: n.op("Identity", n.padding.product(n[0].sizes)),
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
