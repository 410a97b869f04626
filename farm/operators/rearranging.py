"""Operators that only repeat, pick or mask elements, as gathers and choices."""

import math

from farm.host.lazy import np
from farm.ir.graph import Value
from farm.operators.control import require
from farm.operators.gather import sequence_lengths
from farm.operators.onnx_node import NotNative, OnnxNode, Rule, on_any_type
from farm.operators.views import reshape


def _tile(node: OnnxNode) -> Value:
    sizes, times = node[0].shape, node.numbers(1)
    split = node.op("Reshape", node[0], [n for size in sizes for n in (1, size)])
    spread = [n for pair in zip(times, sizes, strict=True) for n in pair]
    return reshape(node.graph, node.op("Expand", split, spread), node.shape)


def _expand(node: OnnxNode) -> Value:
    """Where the input has every size of the result, the sizes that are asked for may come late."""
    op, wanted = node.op, node[1]
    if wanted in node.graph.constants:
        raise NotNative
    sizes = list(node.shape[-wanted.shape[0] :])
    fits = op.cast(op("Or", op("Equal", wanted, 1), op("Equal", wanted, sizes)), "float32")
    all_fit = op.cast(op("ReduceMin", fits, keepdims=0), "bool")
    require(node.graph, all_fit, "the sizes of its inputs don't broadcast")
    return op("Expand", node[0], list(node.shape))


def _pad(node: OnnxNode) -> Value:
    """Cuts where a pad is negative, and repeats elements for the modes that do."""
    op, value, pads, mode = node.op, node[0], node.numbers(1), node.get("mode", "constant")
    axes = node.numbers(3) or list(range(len(value.shape)))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        value = op.slice(value, axis, max(-before, 0), value.shape[axis] + min(after, 0))
        if mode != "constant" and max(before, after) > 0:
            picks = np.pad(np.arange(value.shape[axis]), (max(before, 0), max(after, 0)), mode)
            parts = picks[: max(before, 0)], picks[len(picks) - max(after, 0) :]
            head, foot = (op("Gather", value, part, axis=axis) for part in parts)
            value = op("Concat", head, value, foot, axis=axis)
    if mode == "constant" and min(pads) >= 0:
        raise NotNative
    if mode == "constant":
        return op("Pad", value, [max(pad, 0) for pad in pads], node.optional(2), axes)
    node.dismiss(2)  # the constant
    return value


def _space_to_depth(node: OnnxNode) -> Value:
    block, (batches, channels, height, width) = node.get("blocksize"), node[0].shape
    split = [batches, channels, height // block, block, width // block, block]
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    pieces = node.op("Transpose", node.op("Reshape", node[0], split), perm=order)
    return reshape(node.graph, pieces, node.shape)


def _trilu(node: OnnxNode) -> Value:
    op, (height, width) = node.op, node.shape[-2:]
    diagonals = np.arange(width) - np.arange(height)[:, None]
    compare = "GreaterOrEqual" if node.get("upper", 1) else "LessOrEqual"
    kept = op(compare, diagonals, node.optional(1) or np.array(0))
    return op("Where", kept, node[0], 0)


def _one_hot(node: OnnxNode) -> Value:
    op, axis = node.op, node.get("axis", -1) % len(node.shape)
    depth = node.shape[axis]
    indices = op("Unsqueeze", op.cast(node[0], "int64"), [axis])
    classes = np.arange(depth).reshape(-1, *[1] * (len(node.shape) - axis - 1))
    is_hot = op("Or", op("Equal", indices, classes), op("Equal", indices, classes - depth))
    return op("Where", is_hot, op.slice(node[2], 0, 1, 2), op.slice(node[2], 0, 0, 1))


def _reverse_sequence(node: OnnxNode) -> Value:
    node.dismiss("batch_axis")  # the other of the first two
    op, time = node.op, node.get("time_axis", 0)
    steps = np.arange(node.shape[time]).reshape((1, -1) if time else (-1, 1))
    lengths = op("Reshape", sequence_lengths(op, node[1], steps.size), [-1, 1] if time else [1, -1])
    sources = op("Where", op("Less", steps, lengths), op("Sub", lengths, steps + 1), steps)
    lines = op("Reshape", node[0], [*node.shape[:2], math.prod(node.shape[2:])])
    places = op("Expand", op("Unsqueeze", sources, [2]), list(lines.shape))
    return reshape(node.graph, op("GatherElements", lines, places, axis=time), node.shape)


def _dropout(node: OnnxNode) -> list[Value]:
    """Outside training it keeps everything, and its mask says so."""
    op, graph, ratio = node.op, node.graph, node.optional(1)
    if is_training := node.optional(2):
        keeps = op("Not", is_training)
        keeps = op("Or", keeps, op("Equal", ratio, 0)) if ratio else keeps
        require(graph, keeps, "farm doesn't drop values at random, as training_mode asks")
    return [node[0], *(graph.constant(np.ones(shape, bool)) for shape in node.shapes[1:])]


def _eye_like(node: OnnxNode) -> Value:
    height, width = node.shape
    return node.graph.constant(np.eye(height, width, node.get("k", 0), node.dtype))


_RULES: dict[str, Rule] = {
    "Tile": _tile,
    "Expand": _expand,
    "Pad": _pad,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _trilu,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Dropout": _dropout,
    "EyeLike": _eye_like,
}
RULES = {op_type: on_any_type(rule) for op_type, rule in _RULES.items()}
