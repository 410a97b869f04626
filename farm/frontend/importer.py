"""Walks a model's nodes, giving each to its rule or else to TVM's importer."""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from farm import faults
from farm.errors import InputError
from farm.ir.graph import Graph, GraphBuilder, Node, Value
from farm.ir.strides import Array
from farm.ir.task import Shape
from farm.models import jumps
from farm.models.model import Model, TensorSpec
from farm.models.samples import node_sample
from farm.operators import RULES
from farm.operators.arithmetic import Pointwise, convert
from farm.operators.imported import Imported, ImportedNode
from farm.operators.onnx_node import NotNative, OnnxNode
from farm.operators.steps import STEPS
from farm.operators.views import View

MOST_ELEMENTS = 2**30  # kernels index with 32 bits
_MOST_LISTED_NODES = 5
_KEEPING_CODES = ("DequantizeLinear", "Transpose", "Reshape")
_SHAPELESS = "the shape of its result depends on the data"
# These treat every element alike, so they can run on a value in whatever order it has in memory.
_ORDER_BLIND = {
    *("Exp", "Log", "Softplus", "Softsign", "Elu", "Selu", "Celu", "Mish", "ThresholdedRelu"),
    *("Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh"),
}


class _Unsupported(Exception):
    pass


class Importer:
    """A model's nodes as typed operators. Raises InputError, listing all that can't be imported.

    `values` has each tensor that the model computes, by its ONNX name.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._builder = model, GraphBuilder()
        self._inputs = {s.name: self._builder.value(s.shape, s.dtype) for s in model.inputs}
        self.values = {
            spec.name: self._inputs[spec.name] if math.prod(spec.shape) else self._empty(spec)
            for spec in model.inputs
        }
        refused: dict[tuple[str, str], list[str]] = {}
        for node in model.graph.graph.node:
            self._builder.origin = node.name
            with faults.blaming_farm([node.name]):
                try:
                    self._import(node)
                except _Unsupported as reason:
                    refused.setdefault((node.op_type, str(reason)), []).append(node.name)
                    self._stand_in_for(node)
        if refused:
            raise InputError(_refusal(model, refused))

    def graph(self, outputs: Sequence[str]) -> Graph:
        results = tuple(map(self._value, outputs))
        return Graph(tuple(self._builder.nodes), self._builder.constants, self._inputs, results)

    def _value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = self._builder.constant(self._model.weights[name])
        return self.values[name]

    def _import(self, node: onnx.NodeProto) -> None:
        known = self.values.keys(), self._model.weights.keys()
        if any(name and all(name not in names for names in known) for name in node.input):
            # It follows a node that was refused; only its operator can be judged.
            if node.op_type not in RULES and not _tvm_nodes().knows(node):
                raise _Unsupported(_tvm_nodes().UNKNOWN)
            return
        outputs = [name for name in node.output if name]
        specs = [self._model.tensors[name] for name in outputs if name in self._model.tensors]
        if len(specs) < len(outputs):
            raise _Unsupported(_SHAPELESS if _tvm_nodes().knows(node) else _tvm_nodes().UNKNOWN)
        if any(math.prod(spec.shape) > MOST_ELEMENTS for spec in specs):
            raise _Unsupported(f"its result has more than {MOST_ELEMENTS} elements")
        self.values.update(zip(outputs, self._results(node, specs), strict=True))

    def _results(self, node: onnx.NodeProto, specs: Sequence[TensorSpec]) -> Sequence[Value]:
        given = [self._value(name) if name else None for name in node.input]
        if not any(math.prod(spec.shape) for spec in specs):
            return list(map(self._empty, specs))
        if given and all(value is None or value in self._builder.constants for value in given):
            return self._constants(node, given, specs)
        try:
            return self._native(node, given, specs)
        except NotNative:
            pass
        if node.op_type.startswith("Cast") or not any(v and v.dtype == "float16" for v in given):
            return self._imported(node, given, specs)
        # TVM's importer mixes float32 constants in, and would round after every step.
        graph = self._builder
        inputs = [value and convert(graph, value, _widened(value.dtype)) for value in given]
        results = self._imported(node, inputs, [replace(s, dtype=_widened(s.dtype)) for s in specs])
        return [convert(graph, value, s.dtype) for value, s in zip(results, specs, strict=True)]

    def _empty(self, spec: TensorSpec) -> Value:
        return self._builder.constant(np.zeros(spec.shape, spec.dtype))

    def _constants(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> Sequence[Value]:
        """Quantised weights, and views of them, also keep the nodes that lead from their codes."""
        first = len(self._builder.nodes)
        if node.op_type in _KEEPING_CODES:
            with contextlib.suppress(NotNative):
                results = self._native(node, given, specs)
                for each in self._builder.nodes[first:]:
                    self._builder.constants[each.outputs[0]] = self._meaning(each)
                return results
        return self._folded(node, given, specs)

    def _meaning(self, node: Node) -> Array:
        arrays = (self._builder.constants[value] for value in node.inputs)
        if isinstance(node.operator, View):
            return node.operator.meaning(*arrays)
        assert isinstance(node.operator, Pointwise)
        floats = (array.astype(np.float32) for array in arrays)
        arguments = [next(floats) if n is None else n for n in node.operator.numbers]
        return np.asarray(STEPS[node.operator.step].meaning(*arguments), node.operator.dtype)

    def _folded(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        """What ONNX Runtime has left to fold, such as the sum of an empty tensor."""
        arrays = [value and self._builder.constants[value] for value in given]
        alone = _tvm_nodes().node_model(self._model.graph, node, arrays, specs)
        return list(map(self._builder.constant, node_sample(alone, []).outputs))

    def _native(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> Sequence[Value]:
        shapes = [spec.shape for spec in specs]
        if node.domain or node.op_type not in RULES or not all(map(math.prod, shapes)):
            raise NotNative
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        rule = RULES[node.op_type]
        lowered = rule(OnnxNode(self._builder, given, shapes, specs[0].dtype, attributes))
        results = [lowered] if isinstance(lowered, Value) else lowered
        if [result.shape for result in results] != shapes:
            raise NotNative
        # Float16 is computed in float32, and rounded where it is stored.
        pairs = zip(results, specs, strict=True)
        return [convert(self._builder, result, spec.dtype) for result, spec in pairs]

    def _imported(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> Sequence[Value]:
        arguments = [self._argument(value) for value in given]
        operator = self._imported_node(node, arguments, specs)

        def reshaped(shape: Shape) -> ImportedNode:
            (source,), (result,) = arguments, specs
            assert isinstance(source, Value)
            return self._imported_node(
                node, [replace(source, shape=shape)], [replace(result, shape=shape)]
            )

        if node.op_type in _ORDER_BLIND:
            operator = replace(operator, reshaped=reshaped)
        return self._builder.add_several(operator, [a for a in arguments if isinstance(a, Value)])

    def _argument(self, value: Value | None) -> Value | Array | None:
        """TVM's importer must see constants such as axes and scales; larger ones are weights."""
        if value is None or value not in self._builder.constants:
            return value
        largest = 65536 if value.dtype in ("int64", "int32") else 8
        return self._builder.constants[value] if math.prod(value.shape) <= largest else value

    def _imported_node(
        self,
        node: onnx.NodeProto,
        arguments: Sequence[Value | Array | None],
        specs: Sequence[TensorSpec],
    ) -> ImportedNode:
        importer = _tvm_nodes()
        alone = importer.node_model(self._model.graph, node, arguments, specs)
        try:
            function = importer.import_node(alone)
        except importer.ImportFailure as failure:
            raise _Unsupported(str(failure)) from None
        digest = hashlib.sha256(alone).hexdigest()[:16]
        stored = Imported(node.op_type, digest, "mended" if function.is_mended else "")
        types = tuple((spec.shape, spec.dtype) for spec in specs)
        return ImportedNode(stored, function, types, jumps.is_jump(node))

    def _stand_in_for(self, node: onnx.NodeProto) -> None:
        """Lets the import go on, so that one message can list every refusal."""
        for name in node.output:
            if spec := self._model.tensors.get(name):
                self.values[name] = self._builder.value(spec.shape, spec.dtype)


def _widened(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _tvm_nodes() -> Any:
    from farm.frontend import tvm_nodes  # loads TVM, which most models don't need to be imported

    return tvm_nodes


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _refusal(model: Model, refused: dict[tuple[str, str], list[str]]) -> str:
    lines = [f"{model.identity.name} has nodes that can't be compiled:"]
    for (op, reason), names in refused.items():
        names = list(dict.fromkeys(names))
        more = len(names) - _MOST_LISTED_NODES
        listed = ", ".join(names[:_MOST_LISTED_NODES]) + (f" and {more} more" if more > 0 else "")
        lines.append(f"  {op} ({listed}): {reason}")
    lines.append("Export the model without them.")
    return "\n".join(lines)
