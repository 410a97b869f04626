"""Elementwise operators, as steps of a tail."""

import functools
import math

import numpy as np

from farm.compiler.graph import Graph, NotNative, Value
from farm.compiler.operators.node import Lowering, Node


def operand(node: Node, position: int) -> Value | float:
    """A scalar constant becomes a number in the code, unless nothing else would give the shape."""
    value = node[position]
    shaped = any(v and not v.view.constant and v.shape == node.shape for v in node.inputs)
    if shaped and value.view.constant and math.prod(value.shape) == 1:
        (number,) = node.numbers(position)
        if math.isfinite(number):
            return float(number)
    return value


def per_channel(graph: Graph, value: Value, rank: int) -> Value:
    return graph.reshape(value, (value.shape[0], *[1] * (rank - 2)))


def _folded(op: str) -> Lowering:
    def lower(node: Node) -> Value:
        first, *rest = (operand(node, position) for position in range(len(node.inputs)))
        result = functools.reduce(lambda a, b: node.graph.apply(op, a, b), rest, first)
        assert isinstance(result, Value)
        return result

    return lower


def divide(node: Node, dividend: Value | float, divisor: Value | float) -> Value:
    """A reciprocal is faster and as close, but 49 * (1 / 49) is below 1, which Floor can tell."""
    if isinstance(divisor, float) and 1e-30 < abs(divisor) < 1e30:
        is_exact = math.frexp(abs(divisor))[0] == 0.5
        if is_exact or not node.feeds_a_jump:
            return node.graph.apply("mul", dividend, 1 / divisor)
    return node.graph.apply("div", dividend, divisor)


def _power(node: Node) -> Value:
    apply, x = node.graph.apply, node[0]
    match node.numbers(1) if x.shape == node.shape else None:
        case [2]:
            return apply("mul", x, x)
        case [3]:
            return apply("mul", apply("mul", x, x), x)
        case [0.5]:
            return apply("half_power", x)
    raise NotNative


def _clip(node: Node) -> Value:
    result = node[0]
    for position, op in ((1, "max"), (2, "min")):
        if node.optional(position):
            result = node.graph.apply(op, operand(node, position), result)
    return result


def _hard_sigmoid(node: Node, slope: float, offset: float) -> Value:
    apply = node.graph.apply
    line = apply("add", apply("mul", node[0], slope), offset)
    return apply("min", 1.0, apply("max", 0.0, line))


def _gelu(node: Node) -> Value:
    apply, x = node.graph.apply, node[0]
    if node.get("approximate") == "tanh":
        factor = apply("add", apply("mul", apply("mul", x, x), 0.044715), 1.0)
        curve = apply("tanh", apply("mul", apply("mul", factor, x), math.sqrt(2 / math.pi)))
    else:
        curve = apply("erf", apply("mul", x, math.sqrt(0.5)))
    return apply("mul", x, apply("add", apply("mul", curve, 0.5), 0.5))


def _batch_norm(node: Node) -> Value:
    if node.get("training_mode"):
        raise NotNative
    graph, x = node.graph, node[0]
    scale, bias, mean, variance = (graph.array(node[i]).astype(np.float64) for i in range(1, 5))
    factor = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
    for op, array in (("mul", factor), ("add", bias - mean * factor)):
        constant = graph.constant(array.astype(np.float32))
        x = graph.apply(op, x, per_channel(graph, constant, len(x.shape)))
    return x


LOWERINGS: dict[str, Lowering] = {
    "Add": _folded("add"),
    "Sum": _folded("add"),
    "Sub": _folded("sub"),
    "Mul": _folded("mul"),
    "Max": _folded("max"),
    "Min": _folded("min"),
    "Div": lambda n: divide(n, operand(n, 0), operand(n, 1)),
    "Pow": _power,
    "Clip": _clip,
    "Gelu": _gelu,
    "BatchNormalization": _batch_norm,
    "Relu": lambda n: n.graph.apply("max", 0.0, n[0]),
    "LeakyRelu": lambda n: n.graph.apply("prelu", n[0], n.get("alpha", 0.01)),
    "PRelu": lambda n: n.graph.apply("prelu", n[0], operand(n, 1)),
    "Sigmoid": lambda n: n.graph.apply("sigmoid", n[0]),
    "Tanh": lambda n: n.graph.apply("tanh", n[0]),
    "Erf": lambda n: n.graph.apply("erf", n[0]),
    "Sqrt": lambda n: n.graph.apply("sqrt", n[0]),
    "Neg": lambda n: n.graph.apply("mul", n[0], -1.0),
    "Abs": lambda n: n.graph.apply("prelu", n[0], -1.0),
    "Reciprocal": lambda n: n.graph.apply("div", 1.0, n[0]),
    "HardSigmoid": lambda n: _hard_sigmoid(n, n.get("alpha", 0.2), n.get("beta", 0.5)),
    "HardSwish": lambda n: n.graph.apply("mul", n[0], _hard_sigmoid(n, 1 / 6, 0.5)),
}
