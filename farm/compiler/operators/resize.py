"""Resize, as tables of source indices and weights for rows and for columns.

TVM's importer gives wrong numbers for fractional scales and for antialiasing, with no error.
Coordinates are worked out in float32, as ONNX Runtime's are: nearest neighbours depend on it.
"""

import math

import numpy as np

from farm.compiler.graph import NotNative, Value
from farm.compiler.operators.node import Lowering, Node
from farm.kernels.strides import Array


def _resize(node: Node) -> Value:
    graph, x = node.graph, node[0]
    rank = len(x.shape)
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotNative
    scales = [
        np.float32(new) / np.float32(old) for new, old in zip(node.shape, x.shape, strict=True)
    ]
    for axis, scale in zip(node.get("axes") or range(rank), node.numbers(2), strict=False):
        scales[axis] = np.float32(scale)

    # Two axes at a time, with the untouched ones around them as batch and channels.
    changed = [axis for axis in range(rank) if scales[axis] != 1]
    while changed:
        pair, changed = changed[-2:], changed[:-2]
        others = [axis for axis in range(rank) if axis not in pair]
        order = [*others[:-1], *pair, *others[-1:]]
        outer, inner = (math.prod(x.shape[a] for a in part) for part in (others[:-1], others[-1:]))
        sizes = [(1, 1, np.float32(1)), *((x.shape[a], node.shape[a], scales[a]) for a in pair)][
            -2:
        ]
        image = graph.reshape(x.permute(order), (outer, sizes[0][0], sizes[1][0], inner))
        tables = [graph.constant(table) for size in sizes for table in _tables(node, *size)]
        shape = (outer, sizes[0][1], sizes[1][1], inner)
        resized = graph.call("resize", [graph.contiguous_rows(image), *tables], shape)
        restored = tuple(node.shape[axis] if axis in pair else x.shape[axis] for axis in order)
        x = graph.reshape(resized, restored).unpermute(order)
    return x


def _tables(node: Node, old: int, new: int, scale: np.float32) -> tuple[Array, Array]:
    places = _coordinates(node, old, new, scale)[:, None]
    if scale == 1:
        indices, weights = np.arange(new)[:, None], np.ones((new, 1))
    elif node.get("mode", "nearest") == "nearest":
        indices, weights = _nearest(node, places), np.ones((new, 1))
    else:
        cubic, antialias = node.get("mode") == "cubic", node.get("antialias")
        squeeze = min(float(scale), 1) if antialias else 1
        reach = math.ceil((2 if cubic else 1) / squeeze)
        indices = np.floor(places) + np.arange(1 - reach, reach + 1)
        distances = np.abs(indices - places) * squeeze
        weights = _cubic(node, distances) if cubic else np.maximum(1 - distances, 0)
        if node.get("exclude_outside"):
            weights = np.where((indices >= 0) & (indices < old), weights, 0)
        weights /= weights.sum(1, keepdims=True)
        _drop_idle_taps(indices, weights)
    return np.clip(indices, 0, old - 1).astype(np.int32), weights.astype(np.float32)


def _drop_idle_taps(indices: Array, weights: Array) -> None:
    """A weight of 0 would let in a NaN. Such a tap takes over half of the heaviest one instead."""
    for tap in range(weights.shape[1]):
        (idle,) = np.nonzero(weights[:, tap] == 0)
        heaviest = weights[idle].argmax(1)
        indices[idle, tap] = indices[idle, heaviest]
        weights[idle, tap] = weights[idle, heaviest] = weights[idle, heaviest] / 2


def _coordinates(node: Node, old: int, new: int, scale: np.float32) -> Array:
    outputs = np.arange(new, dtype=np.float32)
    centred: Array = (outputs + 0.5) / scale - 0.5
    match node.get("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if new > 1 else outputs
        case "half_pixel_symmetric":
            return np.asarray(centred + old / 2 * (1 - new / (scale * old)))
        case "align_corners":
            return np.asarray(outputs * (old - 1) / max(new - 1, 1))
        case "asymmetric":
            return np.asarray(outputs / scale)
    raise NotNative


def _nearest(node: Node, places: Array) -> Array:
    rounded = {
        "round_prefer_floor": np.ceil(places - 0.5),
        "round_prefer_ceil": np.floor(places + 0.5),
        "floor": np.floor(places),
        "ceil": np.ceil(places),
    }
    return np.asarray(rounded[node.get("nearest_mode", "round_prefer_floor")])


def _cubic(node: Node, d: Array) -> Array:
    """Keys' cubic convolution kernel."""
    a = node.get("cubic_coeff_a", -0.75)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


LOWERINGS: dict[str, Lowering] = {"Resize": _resize}
