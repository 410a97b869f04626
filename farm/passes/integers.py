"""Moves each dequantisation past the operators that can work on codes.

Views, pools, resizes and concats then handle bytes, and products take exact integer sums.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from farm.host import faults
from farm.ir.graph import Graph, GraphBuilder, Node, Value
from farm.ir.strides import Array, compact, with_axis
from farm.ir.task import BYTES
from farm.operators import coded_matmul
from farm.operators.arithmetic import Pointwise, apply
from farm.operators.concat import Concat
from farm.operators.conv import Conv, Depthwise
from farm.operators.gather import Gather
from farm.operators.matmul import Matmul
from farm.operators.pool import AveragePool, MaxPool
from farm.operators.product import Product
from farm.operators.quantize import integer_product
from farm.operators.reduce import Max, Sum
from farm.operators.resize import Resize
from farm.operators.views import View, reshape
from farm.passes.context import Context

_ONE_BYTE_TYPE = [{dtype} for dtype in BYTES]
_LONGEST_BLOCK = 1024  # of weights that are summed before their scale is applied


@dataclass(frozen=True)
class _Coded:
    """A value that is (codes - zero) * scale. The arrays have its rank, and broadcast."""

    codes: Value
    scale: Array
    zero: Array

    def varies_only_along(self, *axes: int) -> bool:
        shape = np.broadcast_shapes(self.scale.shape, self.zero.shape)
        return math.prod(shape) == math.prod(shape[axis] for axis in axes)


def compute_on_codes(graph: Graph, context: Context) -> Graph:
    """A GPU's kernels compute on floats."""
    return _Rewrite(graph).result if context.backend.computes_on_integers else graph


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self._graph = GraphBuilder.rewriting(graph)
        self._coded: dict[Value, _Coded] = {}
        self._renamed: dict[Value, Value] = {}
        for node in graph.nodes:
            self._graph.origin = node.origin
            with faults.blaming_farm([node.origin]):
                self._rewrite(replace(node, inputs=self._now(node.inputs)))
        nodes, outputs = tuple(self._graph.nodes), self._now(graph.outputs)
        self.result = replace(graph, nodes=nodes, constants=self._graph.constants, outputs=outputs)

    def _now(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._renamed.get(value, value) for value in values)

    def _rewrite(self, node: Node) -> None:
        graph, result = self._graph, self._on_codes(node)
        if result is None:
            graph.nodes.append(node)
            return
        (old,) = node.outputs
        if isinstance(result, Value):
            self._renamed[old] = result
        elif result.codes in graph.constants:
            graph.nodes.append(node)  # for whatever wants the floats
            self._coded[old] = result
        else:
            scale, zero = (array.astype(np.float32) for array in (result.scale, result.zero))
            constants = graph.constant(scale), graph.constant(zero) if zero.any() else 0.0
            new = apply(graph, "dequantize", result.codes, *constants, dtype=old.dtype)
            self._renamed[old], self._coded[new] = new, result

    def _on_codes(self, node: Node) -> _Coded | Value | None:
        """The node's result, unless the node stays as it is."""
        operator, coded = node.operator, [self._coded.get(value) for value in node.inputs]
        if isinstance(operator, Pointwise):
            return self._pointwise(operator, node.inputs)
        if isinstance(operator, Conv | Depthwise | Matmul) and node.outputs[0].dtype == "float32":
            return self._product(operator, node.inputs, *coded)
        if isinstance(operator, Concat):
            return self._concat(operator, coded)
        if not (coded and (first := coded[0])):
            return None
        if isinstance(operator, View):
            return self._view(operator, first)
        scale, zero, by_channel = first.scale, first.zero, first.varies_only_along(-1)
        match operator:
            case _ if first.codes.dtype not in BYTES:
                return None
            case MaxPool() if by_channel and (scale > 0).all():
                pass
            case AveragePool() if by_channel and not (operator.counts_padding and zero.any()):
                pass
            case Resize() | Gather() if by_channel:
                pass
            case Max() if first.varies_only_along() and (scale > 0).all():
                pass
            case Sum() if first.varies_only_along():
                zero = zero * math.prod(first.codes.shape[axis] for axis in operator.axes)
            case _:
                return None
        return _Coded(self._graph.add(operator, first.codes, *node.inputs[1:]), scale, zero)

    def _pointwise(self, operator: Pointwise, inputs: Sequence[Value]) -> _Coded | Value | None:
        graph, (value, *parameters) = self._graph, inputs
        is_constant = all(each in graph.constants for each in parameters)
        if operator.step not in ("quantize", "dequantize") or not is_constant:
            return None
        none = np.zeros((1,) * len(value.shape), np.float32)
        scale, zero, *_ = (*(compact(graph.constants[each]) for each in parameters), none)
        inner = self._coded.get(value)
        if operator.step == "dequantize":
            if inner:  # An integer that is a shifted code, so its own scale is 1.
                return _Coded(inner.codes, scale, zero + inner.zero)
            return _Coded(value, scale, zero)
        if operator.dtype not in BYTES:
            return None
        # Signed bytes are kept as unsigned ones, which is what products read.
        shift = 128 if operator.dtype == "int8" else 0
        zero = zero + shift
        is_same = inner and (inner.scale == scale).all() and (inner.zero == zero).all()
        if inner and is_same and inner.codes.dtype == "uint8":
            codes = inner.codes
        else:
            constants = graph.constant(scale), graph.constant(zero) if zero.any() else 0.0
            codes = apply(graph, "quantize", value, *constants, 0.0, 255.0, dtype="uint8")
        return _Coded(codes, none + 1, none + shift) if shift else codes

    def _view(self, view: View, coded: _Coded) -> _Coded:
        graph, codes = self._graph, coded.codes
        scale, zero = (
            compact(view.meaning(np.broadcast_to(array, codes.shape)))
            for array in (coded.scale, coded.zero)
        )
        if codes in graph.constants:
            return _Coded(graph.constant(view.meaning(graph.constants[codes])), scale, zero)
        return _Coded(graph.add(view, codes), scale, zero)

    def _concat(self, concat: Concat, given: Sequence[_Coded | None]) -> _Coded | None:
        parts = [part for part in given if part and part.varies_only_along(concat.axis)]
        if len(parts) < len(given) or {part.codes.dtype for part in parts} not in _ONE_BYTE_TYPE:
            return None

        def joined(arrays: Sequence[Array]) -> Array:
            spread = [
                np.broadcast_to(
                    array, with_axis(array.shape, concat.axis, part.codes.shape[concat.axis])
                )
                for array, part in zip(arrays, parts, strict=True)
            ]
            return compact(np.concatenate(spread, concat.axis))

        codes = self._graph.add(concat, *(part.codes for part in parts))
        return _Coded(codes, joined([p.scale for p in parts]), joined([p.zero for p in parts]))

    def _product(
        self, product: Product, inputs: Sequence[Value], left: _Coded | None, weights: _Coded | None
    ) -> _Coded | Value | None:
        constants, is_matmul = self._graph.constants, isinstance(product, Matmul)
        if not (weights and weights.codes in constants and weights.codes.dtype in BYTES):
            return None
        if is_matmul and len(weights.codes.shape) != 2:
            return None
        channels = (-1,) if isinstance(product, Depthwise) else ()
        if (
            left
            and left.codes.dtype in BYTES
            and left.zero.size == 1
            and left.varies_only_along(*channels)
            and weights.varies_only_along(1 if is_matmul else 0)
        ):
            centred = constants[weights.codes] - weights.zero.astype(np.int16)
            zero = int(left.zero.item())
            if sums := integer_product(self._graph, product, left.codes, zero, centred):
                shape = (*[1] * (len(sums.shape) - 1), -1)
                scale = left.scale.reshape(shape) * weights.scale.reshape(shape).astype(np.float64)
                return _Coded(sums, scale, np.zeros(scale.ndim * (1,)))
        return self._with_coded_weights(inputs[0], weights) if is_matmul else None

    def _with_coded_weights(self, left: Value, weights: _Coded) -> Value | None:
        graph, (depth, columns) = self._graph, weights.codes.shape
        rows = math.prod(left.shape[:-1])
        if rows > coded_matmul.MOST_ROWS:
            return None
        # A block ends wherever a scale or a zero point changes.
        changes = [
            np.flatnonzero(np.diff(a, axis=0).any(1)) + 1 for a in (weights.scale, weights.zero)
        ]
        common = math.gcd(depth, *np.concatenate(changes).tolist())
        block = max((n for n in range(8, _LONGEST_BLOCK + 1, 8) if common % n == 0), default=0)
        if not block:
            return None
        scales, zeros = (
            np.broadcast_to(array, (depth, columns))[::block]
            for array in (weights.scale, weights.zero)
        )
        codes = graph.constants[weights.codes].astype(np.int16)
        least = min(codes.min(), int(zeros.min()))
        bits = 4 if max(codes.max(), zeros.max()) - least < 16 else 8
        arrays = (codes - least).astype(np.uint8), scales, (zeros - least).astype(np.uint8)
        operands = reshape(graph, left, (rows, depth)), *map(graph.constant, arrays)
        result = graph.add(coded_matmul.CodedMatmul(bits), *operands)
        return reshape(graph, result, (*left.shape[:-1], columns))
