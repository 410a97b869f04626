"""Convolutions and pooling, in one or two dimensions. They compute with channels last."""

from collections.abc import Sequence

import numpy as np

from farm.compiler.graph import NotNative, Value
from farm.compiler.operators.arithmetic import per_channel
from farm.compiler.operators.node import Lowering, Node
from farm.kernels.strides import Array
from farm.kernels.task import Attribute, Shape

# A convolution reads an image with this few channels where it lies, in any layout.
_MOST_STRIDED_CHANNELS = 4


def _two(values: Sequence[int], fill: int) -> Shape:
    """One dimension is two, with a single row."""
    if len(values) > 2:
        raise NotNative
    return (fill, *values)[-2:]


def _image(node: Node) -> Value:
    x = node[0]
    return node.graph.reshape(x, (*x.shape[:2], *_two(x.shape[2:], 1))).permute((0, 2, 3, 1))


def _weights(node: Node) -> Array:
    weights = node.graph.array(node[1])
    return weights.reshape(*weights.shape[:2], *_two(weights.shape[2:], 1))


def _call(node: Node, op: str, inputs: Sequence[Value], **attributes: Attribute) -> Value:
    graph = node.graph
    batches, channels, *size = node.shape
    result = graph.call(op, inputs, (batches, *_two(size, 1), channels), **attributes)
    result = graph.reshape(result.permute((0, 3, 1, 2)), node.shape)
    if node.optional(2):
        result = graph.apply("add", result, per_channel(graph, node[2], len(node.shape)))
    return result


def _steps(node: Node) -> tuple[Shape, Shape]:
    return _two(node.get("strides") or (1, 1), 1), _two(node.get("dilations") or (1, 1), 1)


def _pads(node: Node, totals: Sequence[int] | None) -> Shape:
    """(top, left, bottom, right): as given, or with each total split between its two sides."""
    if totals is None:
        pads = node.get("pads") or (0, 0)
        return _two(pads[: len(pads) // 2], 0) + _two(pads[len(pads) // 2 :], 0)
    small = tuple(max(total, 0) // 2 for total in totals)
    large = tuple((max(total, 0) + 1) // 2 for total in totals)
    return small + large if node.get("auto_pad") == "SAME_UPPER" else large + small


def _is_same(node: Node) -> bool:
    return bool(node.get("auto_pad", "").startswith("SAME"))


def _geometry(node: Node, window: Sequence[int]) -> dict[str, Shape]:
    strides, dilations = _steps(node)
    inputs, outputs = _two(node[0].shape[2:], 1), _two(node.shape[2:], 1)
    totals = [
        (outputs[axis] - 1) * strides[axis]
        + (window[axis] - 1) * dilations[axis]
        + 1
        - inputs[axis]
        for axis in range(2)
    ]
    pads = _pads(node, totals if _is_same(node) else None)
    return {"strides": strides, "dilations": dilations, "pads": pads}


def _conv(node: Node) -> Value:
    graph, image, weights, groups = node.graph, _image(node), _weights(node), node.get("group", 1)
    geometry = _geometry(node, weights.shape[2:])
    # The output's shape already says how far the padding at the end goes.
    geometry["pads"] = geometry["pads"][:2]
    if groups > 1 and weights.shape[:2] == (groups, 1):
        inputs = [graph.contiguous_rows(image), graph.constant(weights)]
        return _call(node, "depthwise", inputs, **geometry)
    if image.shape[3] > _MOST_STRIDED_CHANNELS:
        image = graph.contiguous_rows(image)
    return _call(node, "conv", [image, graph.constant(weights)], groups=groups, **geometry)


def _transposed_conv(node: Node) -> Value:
    graph, image, given = node.graph, _image(node), _weights(node)
    strides, dilations = _steps(node)
    window = [(given.shape[2 + axis] - 1) * dilations[axis] + 1 for axis in range(2)]
    weights = np.zeros((*given.shape[:2], *window), np.float32)
    weights[:, :, :: dilations[0], :: dilations[1]] = given
    extra, outputs = _two(node.get("output_padding") or (0, 0), 0), _two(node.shape[2:], 1)
    totals = [
        (image.shape[1 + axis] - 1) * strides[axis] + window[axis] + extra[axis] - outputs[axis]
        for axis in range(2)
    ]
    pads = _pads(node, totals if _is_same(node) or node.get("output_shape") else None)
    inputs = [graph.contiguous_rows(image), graph.constant(weights)]
    geometry = {"strides": strides, "pads": pads[:2]}
    if dilations != (1, 1):
        geometry["dilations"] = dilations
    return _call(node, "deconv", inputs, groups=node.get("group", 1), **geometry)


def _pool(node: Node, op: str, **attributes: Attribute) -> Value:
    window = _two(node.get("kernel_shape"), 1)
    image = node.graph.contiguous_rows(_image(node))
    return _call(node, op, [image], window=window, **_geometry(node, window), **attributes)


LOWERINGS: dict[str, Lowering] = {
    "Conv": _conv,
    "ConvTranspose": _transposed_conv,
    "MaxPool": lambda n: _pool(n, "max_pool"),
    "AveragePool": lambda n: _pool(n, "average_pool", counts_padding=n.get("count_include_pad", 0)),
}
