"""Reductions, and the normalisations made of them."""

import math
from collections.abc import Iterable

from farm.compiler.graph import Value
from farm.compiler.operators.arithmetic import divide, per_channel
from farm.compiler.operators.node import Lowering, Node
from farm.kernels.strides import memory_order


def _reduce(node: Node, kind: str, value: Value, axes: Iterable[int]) -> Value:
    """Keeps the reduced axes, with a length of 1."""
    graph = node.graph
    if kind == "min":
        return graph.apply("mul", _reduce(node, "max", graph.apply("mul", value, -1.0), axes), -1.0)
    reduced = {axis % len(value.shape) for axis in axes}
    order = memory_order(value.view)
    long = [at for at, axis in enumerate(order) if axis in reduced and value.shape[axis] > 1]
    if not long:
        return value
    outer = [axis for axis in order[: long[-1]] if axis not in reduced]
    inner = [axis for axis in order[long[-1] :] if axis not in reduced]
    groups = outer, [axis for axis in order if axis in reduced], inner
    sizes = tuple(math.prod(value.shape[axis] for axis in group) for group in groups)
    order = tuple(axis for group in groups for axis in group)
    source = graph.reshape(value.permute(order), sizes)
    result = graph.call("max" if kind == "max" else "sum", [source], sizes[::2])
    if kind == "mean":
        result = divide(node, result, float(sizes[1]))
    kept = tuple(1 if axis in reduced else value.shape[axis] for axis in order)
    return graph.reshape(result, kept).unpermute(order)


def _over_axes(kind: str) -> Lowering:
    def lower(node: Node) -> Value:
        axes = node.get("axes") or node.numbers(1)
        if not axes and not node.get("noop_with_empty_axes"):
            axes = range(len(node[0].shape))
        return node.graph.reshape(_reduce(node, kind, node[0], axes), node.shape)

    return lower


def _over_pixels(kind: str) -> Lowering:
    return lambda node: _reduce(node, kind, node[0], range(2, len(node.shape)))


def _softmax(node: Node) -> Value:
    axis = node.axis(-1)
    order = [*(other for other in memory_order(node[0].view) if other != axis), axis]
    source = node.graph.contiguous_rows(node[0].permute(order))
    return node.graph.call("softmax", [source], source.shape).unpermute(order)


def _layer_norm(node: Node) -> Value:
    graph, axis = node.graph, node.axis(-1)
    rows = graph.reshape(node[0], (*node.shape[:axis], math.prod(node.shape[axis:])))
    source = graph.contiguous_rows(rows)
    normal = graph.call("layer_norm", [source], source.shape, epsilon=node.get("epsilon", 1e-5))
    result = graph.apply("mul", graph.reshape(normal, node.shape), node[1])
    return graph.apply("add", result, node[2]) if node.optional(2) else result


def _instance_norm(node: Node) -> Value:
    graph, rank = node.graph, len(node.shape)
    apply, pixels = graph.apply, range(2, rank)
    centred = apply("sub", node[0], _reduce(node, "mean", node[0], pixels))
    variance = _reduce(node, "mean", apply("mul", centred, centred), pixels)
    spread = apply("sqrt", apply("add", variance, node.get("epsilon", 1e-5)))
    factor = apply("div", per_channel(graph, node[1], rank), spread)
    return apply("add", apply("mul", centred, factor), per_channel(graph, node[2], rank))


LOWERINGS: dict[str, Lowering] = {
    "ReduceSum": _over_axes("sum"),
    "ReduceMean": _over_axes("mean"),
    "ReduceMax": _over_axes("max"),
    "ReduceMin": _over_axes("min"),
    "GlobalAveragePool": _over_pixels("mean"),
    "GlobalMaxPool": _over_pixels("max"),
    "Softmax": _softmax,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
}
