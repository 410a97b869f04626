"""Operators that rearrange elements. Most are views and cost nothing."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from farm.compiler.graph import Graph, NotNative, Value
from farm.compiler.operators.node import Lowering, Node
from farm.kernels.strides import memory_order


def _reshape(node: Node) -> Value:
    value = node.optional(0)  # of any type: only float32 values are ever strided
    assert value
    return node.graph.reshape(value, node.shape)


def _dropout(node: Node) -> list[Value]:
    """Outside training it keeps everything, and its mask says so."""
    return [_reshape(node), *(node.graph.constant(np.ones(s, bool)) for s in node.shapes[1:])]


def _cut(value: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    view = value.view
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = count, strides[axis] * step
    offset = view.offset + start * view.strides[axis]
    return replace(
        value, view=replace(view, shape=tuple(shape), strides=tuple(strides), offset=offset)
    )


def _slice(node: Node) -> Value:
    value, starts = node[0], node.numbers(1)
    axes = node.numbers(3) or range(len(starts))
    for start, axis, step in zip(starts, axes, node.numbers(4) or [1] * len(starts), strict=True):
        size = value.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        value = _cut(value, axis, first, node.shape[axis], step)
    return value


def _split(node: Node) -> list[Value]:
    axis = node.axis(0)
    sizes = [shape[axis] for shape in node.shapes]
    starts = itertools.accumulate(sizes, initial=0)
    return [_cut(node[0], axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _gather(node: Node) -> Value:
    graph, axis, shape, indices = node.graph, node.axis(0), node[0].shape, node.optional(1)
    assert indices
    count = math.prod(indices.shape)
    if indices.view.constant and count == 1:
        return graph.reshape(_cut(node[0], axis, node.numbers(1)[0] % shape[axis], 1), node.shape)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    inputs = [graph.reshape(node[0], (outer, shape[axis], inner)), graph.reshape(indices, (count,))]
    return graph.reshape(graph.call("gather", inputs, (outer, count, inner)), node.shape)


def _join(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    """The result has the memory order of its largest computed part."""
    parts = [part for part in parts if part.shape[axis]]
    if len(parts) == 1:
        return parts[0]
    lead = max(parts, key=lambda part: (not part.view.constant, math.prod(part.shape)))
    order = memory_order(lead.view)
    shape = list(lead.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined = graph.call(
        "concat",
        [part.permute(order) for part in parts],
        tuple(shape[a] for a in order),
        axis=order.index(axis),
    )
    return joined.unpermute(order)


def _pad(node: Node) -> Value:
    graph, value, pads = node.graph, node[0], node.numbers(1)
    if node.get("mode", "constant") != "constant" or min(pads) < 0:
        raise NotNative
    fill = graph.constant(np.array(node.numbers(2) or [0], np.float32))
    axes = node.numbers(3) or range(len(value.shape))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis %= len(value.shape)
        head, foot = (
            fill.broadcast((*value.shape[:axis], size, *value.shape[axis + 1 :]))
            for size in (before, after)
        )
        value = _join(graph, [head, value, foot], axis)
    return value


def _depth_to_space(node: Node) -> Value:
    graph, block = node.graph, node.get("blocksize")
    batches, _, height, width = node[0].shape
    channels = node.shape[1]
    if node.get("mode", "DCR") == "DCR":
        split, order = (block, block, channels), (0, 4, 1, 5, 2, 3)
    else:
        split, order = (channels, block, block), (0, 4, 2, 5, 3, 1)
    pieces = graph.reshape(node[0], (batches, *split, height, width)).permute(order)
    return graph.reshape(pieces, (batches, *node.shape[2:], channels)).permute((0, 3, 1, 2))


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), _reshape),
    "Dropout": _dropout,
    "Transpose": lambda n: n[0].permute(n.get("perm") or range(len(n.shape))[::-1]),
    "Expand": lambda n: n[0].broadcast(n.shape),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": lambda n: _join(n.graph, [n[i] for i in range(len(n.inputs))], n.axis(0)),
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
}
