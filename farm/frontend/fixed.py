"""Imports a node whose shapes are fixed: as constants, by its rule, or else through TVM."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from farm.errors import InputError
from farm.frontend.bounds import Bounds
from farm.frontend.fallback import import_through_tvm
from farm.frontend.lone_node import LoneNode
from farm.ir.dtype import DType
from farm.ir.graph import GraphBuilder, Node, Value
from farm.ir.strides import Array
from farm.networks.network import TensorSpec
from farm.operators import RULES
from farm.operators.arithmetic import Pointwise, convert
from farm.operators.onnx_node import NotNative, OnnxNode, Unsupported
from farm.operators.steps import STEPS
from farm.operators.views import View

MOST_ELEMENTS = 2**30  # kernels index with 32 bits
SHAPELESS = "the shape of its result depends on the data, and has no bound that farm can find"
_OWN_OPSET = 21
_KEEPING_QUANTISED = ("DequantizeLinear", "Transpose", "Reshape")

Inputs = Sequence[Value | None]


class FixedImporter:
    """Adds nodes to `graph`. Rules call it to add further ones: see `OpBuilder`."""

    def __init__(self, graph: GraphBuilder | None = None) -> None:
        self.graph = graph or GraphBuilder()
        self.bounds = Bounds(self.graph.constants)

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> Sequence[Value]:
        typed = [each for each in inputs[op_type == "Where" :] if isinstance(each, Value)]

        def value(given: Any) -> Value | None:
            if given is None or isinstance(given, Value):
                return given
            if isinstance(given, int | float):
                given = np.array(given, typed[-1].dtype if typed else np.int64)
            return self.graph.constant(
                np.asarray(given, np.int64 if isinstance(given, list) else None)
            )

        proto = helper.make_node(op_type, [], [f"o{n}" for n in range(count)], **attributes)
        return self.results(LoneNode(proto, _OWN_OPSET), list(map(value, inputs)))

    def cast(self, value: Value, dtype: str) -> Value:
        return value if value.dtype == dtype else self("Cast", value, to=DType.named(dtype).onnx)

    def slice(self, value: Value, axis: int, start: int, end: int) -> Value:
        is_whole = (start, end) == (0, value.shape[axis])
        return value if is_whole else self("Slice", value, [start], [end], [axis])

    def infer(self, node: LoneNode, given: Inputs) -> list[TensorSpec] | None:
        return node.infer([value and self.graph.constants.get(value, value) for value in given])

    def results(
        self, node: LoneNode, given: Inputs, specs: Sequence[TensorSpec] | None = None
    ) -> Sequence[Value]:
        """For the outputs that aren't left out. Raises Unsupported."""
        results = self._results(node, given, specs)
        if not all(value in self.graph.constants for value in results):
            self.bounds.note(node, given, results)
        exact = map(self.bounds.exact, results)
        return [
            v if a is None else self.graph.constant(a) for v, a in zip(results, exact, strict=True)
        ]

    def _results(
        self, node: LoneNode, given: Inputs, specs: Sequence[TensorSpec] | None
    ) -> Sequence[Value]:
        if (known := _known_at_once(node, given)) is not None:
            return [self.graph.constant(known)]
        is_constant = all(value is None or value in self.graph.constants for value in given)
        specs = specs or self.infer(node, given)
        if any(math.prod(spec.shape) > MOST_ELEMENTS for spec in specs or ()):
            raise Unsupported(f"its result has more than {MOST_ELEMENTS} elements")
        if specs and not any(math.prod(spec.shape) for spec in specs):
            return [self.graph.constant(np.zeros(spec.shape, spec.dtype)) for spec in specs]
        if is_constant:
            with contextlib.suppress(InputError):  # ONNX Runtime lacks some types.
                return self._constants(node, given, specs)
        with contextlib.suppress(NotNative):
            return self._native(node, given, specs)
        if not specs:
            is_known = node.schema is not None
            raise Unsupported(SHAPELESS if is_known else "farm doesn't compute this form of it")
        return import_through_tvm(self.graph, node, given, specs)

    def _constants(
        self, node: LoneNode, given: Inputs, specs: Sequence[TensorSpec] | None
    ) -> Sequence[Value]:
        """Quantised weights, and views of them, also keep the nodes that dequantise them."""
        graph, first = self.graph, len(self.graph.nodes)
        if node.operator in _KEEPING_QUANTISED:
            with contextlib.suppress(NotNative):
                results = self._native(node, given, specs)
                for each in graph.nodes[first:]:
                    graph.constants[each.outputs[0]] = self._meaning(each)
                return results
        arrays = [graph.constants[value] if value else None for value in given]
        return list(map(graph.constant, node.evaluate(arrays)))

    def _meaning(self, node: Node) -> Array:
        arrays = (self.graph.constants[value] for value in node.inputs)
        if isinstance(node.operator, View):
            return node.operator.meaning(*arrays)
        assert isinstance(node.operator, Pointwise)
        floats = (array.astype(np.float32) for array in arrays)
        arguments = [next(floats) if n is None else n for n in node.operator.numbers]
        return np.asarray(STEPS[node.operator.step].meaning(*arguments), node.operator.dtype)

    def _native(
        self, node: LoneNode, given: Inputs, specs: Sequence[TensorSpec] | None
    ) -> Sequence[Value]:
        shapes = [spec.shape for spec in specs or ()]
        if (
            node.operator not in RULES
            or not all(map(math.prod, shapes))
            or (node.schema and not specs)
        ):
            raise NotNative
        dtype = specs[0].dtype if specs else next(filter(None, given)).dtype
        seen = OnnxNode(self.graph, given, shapes, dtype, node.attributes, self)
        lowered = RULES[node.operator](seen)
        results = [lowered] if isinstance(lowered, Value) else lowered
        results = [result for result, name in zip(results, node.proto.output, strict=False) if name]
        if len(results) < node.count or (specs and [r.shape for r in results] != shapes):
            raise NotNative
        node.refuse_unread(given, seen.read)
        if not specs:
            return results
        # Float16 is computed in float32, and rounded where it is stored.
        return [
            self.cast(result, spec.dtype)
            if "float64" in (result.dtype, spec.dtype)
            else convert(self.graph, result, spec.dtype)
            for result, spec in zip(results, specs, strict=True)
        ]


def _known_at_once(node: LoneNode, given: Inputs) -> Array | None:
    if node.operator == "Constant" and "value" in node.attributes:
        return numpy_helper.to_array(node.attributes["value"])
    if node.operator in ("Shape", "Size") and given[0]:
        shape = given[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return np.array(shape if node.operator == "Shape" else math.prod(shape), np.int64)
    return None
