"""Resizing, by tables that say what each output row and column is a weighted sum of.

TVM's importer gives wrong numbers for fractional scales and for antialiasing, with no error.
Coordinates are worked out in float32, as ONNX Runtime's are: nearest neighbours depend on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.graph import Value
from farm.ir.operator import Arranger, Placed
from farm.ir.strides import Array
from farm.ir.task import Shape, Task
from farm.loops.addressing import pixel
from farm.loops.sums import Runs
from farm.operators.onnx_node import NotNative, OnnxNode, Rule, Unsupported
from farm.operators.plain import PlainComputation
from farm.operators.views import reshape, transpose

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Finish, Index, Pointer


_MOST_UNROLLED_TAPS = 16
_RUN = 256  # taps; more are summed in runs


@dataclass(frozen=True)
class Resize(PlainComputation):
    """It takes an image, then for rows and for columns (outputs, taps) indices and weights."""

    name = "resize"

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][0], shapes[1][0], shapes[3][0], shapes[0][3]

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        return layout.call(self, [layout.contiguous_rows(inputs[0]), *inputs[1:]])

    def meaning(self, *inputs: Array) -> Array:
        image, rows, row_weights, columns, column_weights = inputs
        tall = np.einsum("nytwc,yt->nywc", image[:, rows], row_weights)
        return np.asarray(np.einsum("nyxtc,xt->nyxc", tall[:, :, columns], column_weights))

    def test_data(self, task: Task, drawn: list[Array], random: np.random.Generator) -> list[Array]:
        for table, size in zip((1, 3), task.inputs[0].shape[1:3], strict=True):
            drawn[table] = random.integers(size, size=drawn[table].size)
        return drawn

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        source, rows, row_weights, columns, column_weights = inputs
        image = task.inputs[0]
        down, across = task.inputs[1].shape[1], task.inputs[3].shape[1]
        batches, height, width, channels = task.shape

        def tap(batch: Index, y: Index, x: Index, number: Index) -> tuple[Pointer, Expr]:
            i, j = e.divide(number, across)
            i, j = y * down + i, x * across + j
            place = pixel(
                source, image, batch, e.let((rows + i).load()), e.let((columns + j).load())
            )
            return place, e.let((row_weights + i).load() * (column_weights + j).load())

        for batch, y, x in e.grid(batches, height, width):
            count = down * across
            known = [tap(batch, y, x, n) for n in range(count) if count <= _MOST_UNROLLED_TAPS]
            for channel, lanes in e.stretches(channels):
                total = e.register(e.constant(-0.0, lanes), lanes)  # -0 changes no value
                runs = Runs(e, [total], count > _RUN)
                for place, weight in known or (tap(batch, y, x, n) for n in runs.loop(count, _RUN)):
                    value = (place + channel).load(lanes)
                    total.set(e.fma(value, e.broadcast(weight, lanes), total.value))
                runs.finish()
                finish((batch * height + y) * width + x, channel, total.value, lanes)


def _resize(node: OnnxNode) -> Value:
    graph, x = node.graph, node[0]
    rank = len(x.shape)
    scales = [
        np.float32(new) / np.float32(old) for new, old in zip(node.shape, x.shape, strict=True)
    ]
    for axis, scale in zip(node.get("axes") or range(rank), node.numbers(2), strict=False):
        scales[axis] = np.float32(scale)
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        wanted = dict(zip(node.get("axes") or range(rank), node.numbers(3), strict=False))
        ratios = [np.float32(size) / np.float32(x.shape[axis]) for axis, size in wanted.items()]
        for axis in wanted:
            scales[axis] = min(ratios) if policy == "not_larger" else max(ratios)

    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        _refuse_idle_crop(node, scales)
    # The tables read those of these that the mode has, for each axis that changes.
    node.dismiss("mode", "nearest_mode", "antialias", "exclude_outside", "cubic_coeff_a")
    node.dismiss("extrapolation_value", 1)  # for a crop, which is left to TVM's importer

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
        image = reshape(graph, transpose(graph, x, order), (outer, sizes[0][0], sizes[1][0], inner))
        tables = [graph.constant(table) for size in sizes for table in _tables(node, *size)]
        resized = graph.add(Resize(), image, *tables)
        restored = tuple(node.shape[axis] if axis in pair else x.shape[axis] for axis in order)
        x = transpose(graph, reshape(graph, resized, restored), np.argsort(order).tolist())
    return x


def _refuse_idle_crop(node: OnnxNode, scales: Sequence[np.float32]) -> None:
    """ONNX Runtime doesn't crop an axis that keeps its size, so no answer could be checked."""
    axes = node.get("axes") or range(len(scales))
    if node.optional(1) in node.graph.constants:
        region = node.numbers(1)
        spans = zip(axes, region, region[len(axes) :], strict=False)
        is_idle = any(scales[axis] == 1 and (start, end) != (0, 1) for axis, start, end in spans)
    else:
        is_idle = all(scale == 1 for scale in scales)
    if is_idle:
        raise Unsupported(
            "its tf_crop_and_resize crops an axis that keeps its size, "
            "on which ONNX Runtime and the standard disagree"
        )


def _tables(node: OnnxNode, old: int, new: int, scale: np.float32) -> tuple[Array, Array]:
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


def _coordinates(node: OnnxNode, old: int, new: int, scale: np.float32) -> Array:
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


def _nearest(node: OnnxNode, places: Array) -> Array:
    rounded = {
        "round_prefer_floor": np.ceil(places - 0.5),
        "round_prefer_ceil": np.floor(places + 0.5),
        "floor": np.floor(places),
        "ceil": np.ceil(places),
    }
    return np.asarray(rounded[node.get("nearest_mode", "round_prefer_floor")])


def _cubic(node: OnnxNode, d: Array) -> Array:
    """Keys' cubic convolution kernel."""
    a = node.get("cubic_coeff_a", -0.75)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


RULES: dict[str, Rule] = {"Resize": _resize}
