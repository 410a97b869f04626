"""Einsum of one or two operands, as transposes, sums and a matrix product."""

import math

from farm.ir.graph import Value
from farm.operators.onnx_node import NotNative, OnnxNode, Rule
from farm.operators.views import reshape, transpose


def _labels(node: OnnxNode) -> tuple[list[str], str]:
    """Of each operand's axes, and of the result's. Those of an ellipsis become digits."""
    given, arrow, result = node.get("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))

    def expanded(term: str, rank: int) -> str:
        unnamed = range(rank - len(term.replace("...", "")))
        return term.replace("...", "".join(map(str, reversed(unnamed))))

    operands = [expanded(term, len(node[at].shape)) for at, term in enumerate(terms)]
    return operands, expanded(result, len(node.shape))


def _einsum(node: OnnxNode) -> Value:
    (terms, result), graph, op = _labels(node), node.graph, node.op
    axes = {pair for at, own in enumerate(terms) for pair in zip(own, node[at].shape, strict=False)}
    sizes = dict(axes)
    if len(terms) > 2 or len(sizes) < len(axes) or any(len(set(t)) < len(t) for t in terms):
        raise NotNative  # more operands, broadcasting or a diagonal

    def grouped(value: Value, labels: str, *groups: str) -> Value:
        """With one axis for each group, summed over the labels that are in none."""
        order = "".join(groups)
        if summed := [at for at, label in enumerate(labels) if label not in order]:
            value = op("ReduceSum", value, summed)
        moved = transpose(graph, value, (*(labels.index(c) for c in order), *summed))
        return reshape(graph, moved, tuple(math.prod(sizes[c] for c in each) for each in groups))

    if len(terms) == 1:
        return grouped(node[0], terms[0], *result)
    left, right = terms
    batch = "".join(c for c in result if c in left and c in right)
    rows, columns = ("".join(c for c in result if c not in other) for other in (right, left))
    depth = "".join(c for c in left if c in right and c not in result)
    first, second = (op.cast(node[at], "float32") for at in range(2))
    first = grouped(first, left, *batch, rows, depth)
    if rows or columns:
        second = grouped(second, right, *batch, depth, columns)
        product = op("MatMul" if depth else "Mul", first, second)
    else:  # A tile of a matrix product would be nearly empty.
        product = op("ReduceSum", op("Mul", first, grouped(second, right, *batch, "", depth)), [-1])
    labels = batch + rows + columns
    product = reshape(graph, product, tuple(sizes[c] for c in labels))
    return grouped(product, labels, *result)


RULES: dict[str, Rule] = {"Einsum": _einsum}
