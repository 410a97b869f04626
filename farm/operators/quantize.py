"""Changes of type, and ONNX's operators on quantised tensors.

A quantised tensor holds integers. Each stands for (integer - zero point) * scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.graph import GraphBuilder, Value
from farm.ir.operator import Arranger, Placed
from farm.ir.strides import Array, memory_order
from farm.ir.task import BYTES, Shape, Task
from farm.loops.sums import fold
from farm.operators.arithmetic import apply, convert
from farm.operators.conv import Depthwise, convolution
from farm.operators.matmul import Matmul, aligned
from farm.operators.onnx_node import FLOATS, NotNative, OnnxNode, Rule, Unsupported, also_on_bytes
from farm.operators.plain import PlainComputation
from farm.operators.product import SMALL_PAIR, SMALL_SUM, Product
from farm.operators.sliding import result_of
from farm.operators.steps import BYTE_RANGE
from farm.operators.views import Slice, reshape

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Finish, Index, Pointer

_QUANTISED_TYPES = (*BYTES, "uint16", "int16")
_FLOAT32 = 1  # as ONNX numbers its types


@dataclass(frozen=True)
class ScaleAndZeroPoint(PlainComputation):
    """The scale, then the zero point, with which uint8 just covers a tensor's values and 0."""

    name = "grid"

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (2,)

    def arrange(self, layout: Arranger, *inputs: Placed) -> Placed:
        (value,) = inputs
        flat = layout.reshape(value.permute(memory_order(value.view)), (math.prod(value.shape),))
        return layout.call(self, [flat])

    def meaning(self, *inputs: Array) -> Array:
        low, high = np.nanmin(inputs[0], initial=0), np.nanmax(inputs[0], initial=0)
        scale = (high - low) / BYTE_RANGE or 1.0
        return np.array([scale, np.rint(-low / scale)])

    def flops(self, task: Task) -> int:
        return 2 * task.inputs[0].shape[0]

    def emit(self, e: Emitter, task: Task, inputs: Sequence[Pointer], finish: Finish) -> None:
        (count,), (stride,) = task.inputs[0].shape, task.inputs[0].strides

        def element(k: Index, lanes: int) -> Expr:
            return (inputs[0] + k * stride).load(lanes, stride)

        low = fold(
            e, count, element, lambda total, value: e.extreme("minimum", value, total, "skip first")
        )
        high = fold(
            e, count, element, lambda total, value: e.extreme("maximum", value, total, "skip first")
        )
        scale = e.let(e.select(high > low, (high - low) / e.constant(BYTE_RANGE), e.constant(1)))
        finish(0, 0, scale, 1)
        finish(0, 1, e.rounded(e.absolute(low) / scale), 1)


def integer_product(
    graph: GraphBuilder, product: Product, quantised: Value, zero: Value | int, weights: Array
) -> Value | None:
    """Of bytes less their zero point, and int16 weights within +-255. None if it could overflow."""
    columns = weights.T if isinstance(product, Matmul) else weights
    reach = BYTE_RANGE * np.abs(columns, dtype=np.int32).reshape(len(columns), -1).sum(1).max()
    # A depthwise sum is taken in float32.
    if reach >= (2**24 if isinstance(product, Depthwise) else 2**31):
        return None
    if not isinstance(product, Depthwise):
        # Kernels pair each even channel with the next. Of an odd number, any two may meet.
        pairs = 2 * columns if columns.shape[1] % 2 else columns[:, ::2] + columns[:, 1::2]
        product = replace(
            product,
            small_pairs=int(np.abs(pairs).max() <= SMALL_PAIR),
            small_sums=int(weights.shape[2:] == (3, 3) and reach < SMALL_SUM),
        )
    fits_int8 = weights.min() >= -128 and weights.max() < 128
    stored = graph.constant(weights.astype(np.int8 if fits_int8 else np.int16))
    quantised, *zero_point = _unsigned(graph, quantised, zero)
    return graph.add(product, quantised, stored, *zero_point)


def _unsigned(graph: GraphBuilder, quantised: Value, zero: Value | int) -> list[Value]:
    """As uint8, then its zero point, unless that is 0."""
    shift = 128 if quantised.dtype == "int8" else 0
    if shift:
        quantised = apply(graph, "add", quantised, 128.0, dtype="uint8")
    if isinstance(zero, int):
        point = graph.constant(np.array([zero + shift], np.uint8))
        return [quantised, point] if zero + shift else [quantised]
    zero = reshape(graph, zero, (1,))
    return [quantised, apply(graph, "add", zero, 128.0, dtype="uint8") if shift else zero]


def _parameters(node: OnnxNode) -> tuple[Value, Value | float]:
    """The scale and the zero point, shaped to broadcast."""
    graph, rank, block = node.graph, len(node.shape), node.get("block_size", 0)
    axis = node.get("axis", 1) % max(rank, 1)

    def shaped(position: int) -> Value:
        value = node.optional(position)
        assert value
        count = math.prod(value.shape)
        if block and count > 1:
            spread = np.repeat(node.array(position), block, axis)
            return graph.constant(spread.take(range(node.shape[axis]), axis).astype(np.float32))
        shape = tuple(count if at == axis else 1 for at in range(rank))
        if value in graph.constants:
            return graph.constant(graph.constants[value].astype(np.float32).reshape(shape))
        return reshape(graph, value, shape)

    return shaped(1), shaped(2) if node.optional(2) else 0.0


def _quantize(node: OnnxNode) -> Value:
    if node.dtype not in _QUANTISED_TYPES:
        raise NotNative
    if node.get("precision", 0) not in (0, _FLOAT32):
        raise Unsupported("farm only divides by its scale in float32")
    limits = np.iinfo(node.dtype)
    bounds = float(limits.min), float(limits.max)
    return apply(node.graph, "quantize", node[0], *_parameters(node), *bounds, dtype=node.dtype)


def _dequantize(node: OnnxNode) -> Value:
    quantised = replace(node, accepts=(*_QUANTISED_TYPES, "int32"))[0]
    return apply(node.graph, "dequantize", quantised, *_parameters(node))


def _quantize_dynamically(node: OnnxNode) -> list[Value]:
    graph = node.graph
    found = graph.add(ScaleAndZeroPoint(), node[0])
    scale, zero = (reshape(graph, graph.add(Slice(0, at, 1), found), ()) for at in range(2))
    quantised = apply(
        graph, "quantize", node[0], scale, zero, 0.0, float(BYTE_RANGE), dtype="uint8"
    )
    return [quantised, scale, convert(graph, zero, "uint8")]


def _cast(node: OnnxNode) -> Value:
    value = replace(node, accepts=(*FLOATS, *BYTES, "int32"))[0]
    if node.dtype not in FLOATS:
        raise NotNative
    if node.dtype == "float16" != value.dtype:
        return apply(node.graph, "half", value, dtype="float16")
    return convert(node.graph, value, node.dtype)


def _input_zero_point(node: OnnxNode) -> Value | int:
    zero = node.optional(2)
    if zero and math.prod(zero.shape) > 1:
        raise NotNative
    return zero if zero and zero not in node.graph.constants else sum(node.numbers(2))


def _conv_integer(node: OnnxNode) -> Value:
    conv, image, weights = convolution(node)
    zeros = np.array(node.numbers(3) or [0], np.int16)[:, None, None, None]
    centred = node.array(1).reshape(weights.shape) - zeros
    sums = integer_product(node.graph, conv, image, _input_zero_point(node), centred)
    if sums is None:
        raise NotNative
    return result_of(replace(node, inputs=node.inputs[:2]), sums)


def _matmul_integer(node: OnnxNode) -> Value:
    graph, zero, right, right_zero = node.graph, _input_zero_point(node), node[1], node.optional(3)
    constants = graph.constants
    if len(right.shape) == 2 and right in constants and (not right_zero or right_zero in constants):
        weights = node.array(1) - np.array(node.numbers(3) or [0], np.int16)
        if sums := integer_product(
            graph, Matmul(), aligned(graph, node[0], right)[0], zero, weights
        ):
            return reshape(graph, sums, node.shape)
    left, *zero_point = _unsigned(graph, node[0], zero)
    right = apply(graph, "sub", right, right_zero or 0.0, dtype="int16")
    sums = graph.add(Matmul(), *aligned(graph, left, right), *zero_point)
    return reshape(graph, sums, node.shape)


RULES: dict[str, Rule] = {
    "Cast": _cast,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "ConvInteger": also_on_bytes(_conv_integer),
    "MatMulInteger": also_on_bytes(_matmul_integer),
}
