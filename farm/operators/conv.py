"""Convolutions: plain, depthwise and transposed. Their weights are laid out as in ONNX."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from farm.host.lazy import np
from farm.ir.graph import Value
from farm.ir.operator import Arranger, Placed
from farm.ir.strides import Array
from farm.ir.task import Attribute, Shape, Task, shape_text
from farm.operators.arithmetic import convert
from farm.operators.onnx_node import OnnxNode, Rule
from farm.operators.product import Product, precision_label
from farm.operators.sliding import (
    Sliding,
    image_of,
    pads_of,
    result_of,
    steps_of,
    two,
    window_pads,
)
from farm.operators.views import reshape

# A convolution reads an image with this few channels where it lies, in any layout.
MOST_STRIDED_CHANNELS = 4


@dataclass(frozen=True)
class Convolution(Product, Sliding):
    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][0], *self.output, shapes[1][0]

    def flops(self, task: Task) -> int:
        """In the direct form, whatever the template."""
        return 2 * math.prod(task.shape) * math.prod(task.inputs[1].shape[1:])

    def label(self, task: Task) -> str:
        image, weights, *_ = task.inputs
        stride = f"/{self.strides[0]}" if self.strides != (1, 1) else ""
        window = f"{shape_text(weights.shape[2:])}{stride}"
        return f"{precision_label(task)}{self.name} {window} {shape_text(image.shape[1:])}"


@dataclass(frozen=True)
class Depthwise(Convolution):
    """One filter for each channel."""

    name = "depthwise"

    def sums(self, left: Array, weights: Array) -> Array:
        taps = self.taps(left, weights.shape[2:], 0)
        return np.asarray(sum(seen * weights[:, 0, i, j] for i, j, seen in taps))


@dataclass(frozen=True)
class Grouped(Convolution):
    """Each filter meets all the channels of its group."""

    groups: int

    def attributes(self) -> dict[str, Attribute]:
        return {**super().attributes(), "groups": self.groups}

    def label(self, task: Task) -> str:
        return f"{super().label(task)}>{task.shape[-1]}"


@dataclass(frozen=True)
class Conv(Grouped):
    name = "conv"

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        if inputs[0].shape[3] <= MOST_STRIDED_CHANNELS:
            return layout.call(self, inputs)
        return super().arrange(layout, *inputs)

    def sums(self, left: Array, weights: Array) -> Array:
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        total = np.zeros(self.result_shape([left.shape, weights.shape]))
        for i, j, seen in self.taps(left, weights.shape[2:], 0):
            total += _grouped_product(seen, grouped[..., i, j].transpose(0, 2, 1))
        return total


@dataclass(frozen=True)
class Deconv(Grouped):
    """A transposed convolution. Its weights are already spread out by the dilations."""

    name = "deconv"

    def attributes(self) -> dict[str, Attribute]:
        attributes = super().attributes()
        if self.dilations == (1, 1):
            del attributes["dilations"]
        return attributes

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][0], *self.output, shapes[1][1] * self.groups

    def sums(self, left: Array, weights: Array) -> Array:
        (down, across), (top, edge) = self.strides, self.pads_before
        batches, height, width, filters = self.result_shape([left.shape, weights.shape])
        spans = left.shape[1] * down, left.shape[2] * across
        ends = top + height, edge + width
        room = [max(spans[a] + weights.shape[2 + a], ends[a]) for a in range(2)]
        total = np.zeros((batches, *room, filters))
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        for i, j in itertools.product(*map(range, (0, 0), weights.shape[2:], self.dilations)):
            spread = total[:, i : i + spans[0] : down, j : j + spans[1] : across]
            spread += _grouped_product(left, grouped[..., i, j])
        return total[:, top : ends[0], edge : ends[1]]

    def flops(self, task: Task) -> int:
        return 2 * math.prod(task.inputs[0].shape) * math.prod(task.inputs[1].shape[1:])


def _grouped_product(pixels: Array, matrices: Array) -> Array:
    """(..., groups * depth) times (groups, depth, columns)."""
    groups, depth, _ = matrices.shape
    left = np.ascontiguousarray(pixels.reshape(-1, groups, depth).transpose(1, 0, 2))
    result: Array = (left @ np.ascontiguousarray(matrices)).transpose(1, 0, 2)
    return result.reshape(*pixels.shape[:-1], -1)


def convolution(node: OnnxNode) -> tuple[Convolution, Value, Value]:
    """The operator, its image and its weights, which have to be constant."""
    filters, channels, *window = node.array(1).shape
    shape, groups = (filters, channels, *two(window)), node.get("group", 1)
    geometry = (*steps_of(node), window_pads(node, shape[2:])[0])
    is_depthwise = groups > 1 and shape[:2] == (groups, 1)
    conv = Depthwise(*geometry) if is_depthwise else Conv(*geometry, groups)
    return conv, image_of(node), reshape(node.graph, node[1], shape)


def _conv(node: OnnxNode) -> Value:
    return result_of(node, node.graph.add(*convolution(node)))


def _transposed_conv(node: OnnxNode) -> Value:
    image, given = convert(node.graph, image_of(node), "float32"), node.array(1)
    given = given.reshape(*given.shape[:2], *two(given.shape[2:]))
    output, strides, dilations = steps_of(node)
    window = [(given.shape[2 + a] - 1) * dilations[a] + 1 for a in range(2)]
    weights = np.zeros((*given.shape[:2], *window), np.float32)
    weights[:, :, :: dilations[0], :: dilations[1]] = given
    extra = two(node.get("output_padding", ()), 0)
    totals = [
        (image.shape[1 + a] - 1) * strides[a] + window[a] + extra[a] - output[a] for a in (0, 1)
    ]
    deconv = Deconv(output, strides, dilations, pads_of(node, totals)[0], node.get("group", 1))
    return result_of(node, node.graph.add(deconv, image, node.graph.constant(weights)))


RULES: dict[str, Rule] = {"Conv": _conv, "ConvTranspose": _transposed_conv}
