"""Walks a model's nodes, giving each to its lowering or else to TVM's importer."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from farm.compiler import faults
from farm.compiler.graph import Draft, Graph, NotNative, Value
from farm.compiler.operators import LOWERINGS
from farm.compiler.operators.node import Node
from farm.errors import FarmError, InputError
from farm.kernels import strides
from farm.models import jumps
from farm.models.model import Model, TensorSpec
from farm.models.samples import node_sample

MOST_ELEMENTS = 2**30  # kernels index with 32 bits
_MOST_LISTED_NODES = 5
_SHAPELESS = "the shape of its result depends on the data"
# These treat every element alike, so they can run on a value in whatever order it has in memory.
_ORDER_BLIND = {
    *("Exp", "Log", "Softplus", "Softsign", "Elu", "Selu", "Celu", "Mish", "ThresholdedRelu"),
    *("Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh"),
}


class _Unsupported(Exception):
    pass


class Lowerer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.graph = Graph()
        self.inputs = {
            spec.name: self.graph.buffer(spec.shape, spec.dtype) for spec in model.inputs
        }
        self.values = {
            spec.name: self.inputs[spec.name] if math.prod(spec.shape) else self._empty(spec)
            for spec in model.inputs
        }
        self._before_jumps = jumps.tensors_before_jumps(model.graph.graph)
        refused: dict[tuple[str, str], list[str]] = {}
        for node in model.graph.graph.node:
            self.graph.node = node.name
            try:
                self._lower(node)
            except _Unsupported as reason:
                refused.setdefault((node.op_type, str(reason)), []).append(node.name)
                self._stand_in_for(node)
            except faults.HOST_ERRORS:
                raise
            except Exception as error:
                raise FarmError(faults.own_fault([node.name], error)) from error
        if refused:
            raise InputError(_refusal(model, refused))

    def output(self, name: str) -> Value:
        """In a buffer of its own shape. A copy that this takes counts as its node's work."""
        self.graph.node = next(
            (n.name for n in self.model.graph.graph.node if name in n.output), ""
        )
        return self.graph.dense(self.value(name))

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = self.graph.constant(self.model.weights[name])
        return self.values[name]

    def _lower(self, node: onnx.NodeProto) -> None:
        known = self.values.keys(), self.model.weights.keys()
        if any(name and all(name not in names for names in known) for name in node.input):
            # It follows a node that was refused; only its operator can be judged.
            if node.op_type not in LOWERINGS and not _importer().knows(node):
                raise _Unsupported(_importer().UNKNOWN)
            return
        outputs = [name for name in node.output if name]
        specs = [self.model.tensors[name] for name in outputs if name in self.model.tensors]
        if len(specs) < len(outputs):
            raise _Unsupported(_SHAPELESS if _importer().knows(node) else _importer().UNKNOWN)
        if any(math.prod(spec.shape) > MOST_ELEMENTS for spec in specs):
            raise _Unsupported(f"its result has more than {MOST_ELEMENTS} elements")
        self.values.update(zip(outputs, self._results(node, specs), strict=True))

    def _results(self, node: onnx.NodeProto, specs: Sequence[TensorSpec]) -> Sequence[Value]:
        given = [self.value(name) if name else None for name in node.input]
        if not any(math.prod(spec.shape) for spec in specs):
            return list(map(self._empty, specs))
        if given and all(value is None or value.view.constant for value in given):
            return self._folded(node, given, specs)
        try:
            return self._native(node, given, specs)
        except NotNative:
            return self._imported(node, given, specs)

    def _empty(self, spec: TensorSpec) -> Value:
        return self.graph.constant(np.zeros(spec.shape, spec.dtype))

    def _folded(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        """What ONNX Runtime has left to fold, such as the sum of an empty tensor."""
        arrays = [value and np.array(self.graph.array(value)) for value in given]
        alone = _importer().node_model(self.model.graph, node, arrays, specs)
        return list(map(self.graph.constant, node_sample(alone, []).outputs))

    def _native(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> Sequence[Value]:
        shapes = [spec.shape for spec in specs]
        if node.domain or node.op_type not in LOWERINGS or not all(map(math.prod, shapes)):
            raise NotNative
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        feeds_a_jump = node.output[0] in self._before_jumps
        lowered = LOWERINGS[node.op_type](Node(self.graph, given, shapes, attributes, feeds_a_jump))
        results = [lowered] if isinstance(lowered, Value) else lowered
        if [result.shape for result in results] != shapes:
            raise NotNative
        return results

    def _imported(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> Sequence[Value]:
        if node.op_type in _ORDER_BLIND and given[0]:
            order = strides.memory_order(given[0].view)
            source = given[0].permute(order)
            (result,) = self._call_importer(node, [source], [replace(specs[0], shape=source.shape)])
            return [result.unpermute(order)]
        return self._call_importer(node, given, specs)

    def _call_importer(
        self, node: onnx.NodeProto, given: Sequence[Value | None], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        graph, importer = self.graph, _importer()
        arguments = [
            value and (graph.array(value) if _is_setting(value) else value.view) for value in given
        ]
        alone = importer.node_model(self.model.graph, node, arguments, specs)
        try:
            imported = importer.import_node(alone)
        except importer.ImportFailure as failure:
            raise _Unsupported(str(failure)) from None
        inputs = [graph.dense(value) for value in given if value and not _is_setting(value)]
        inputs += map(graph.constant, imported.constants)
        results = [graph.buffer(spec.shape, spec.dtype, len(graph.drafts)) for spec in specs]
        attributes = {"operator": node.op_type, "node": hashlib.sha256(alone).hexdigest()[:16]}
        if imported.is_mended:  # Another task, since traces name the function's blocks.
            attributes["form"] = "mended"
        draft = Draft("onnx", inputs, specs[0].shape, dict(attributes), [node.name])
        draft.results = {result.buffer: "x" for result in results}
        draft.source = imported.to_bytes()
        graph.drafts.append(draft)
        return results

    def _stand_in_for(self, node: onnx.NodeProto) -> None:
        """Lets lowering go on, so that one message can list every refusal."""
        for name in node.output:
            if spec := self.model.tensors.get(name):
                self.values[name] = self.graph.buffer(spec.shape, spec.dtype)


def _importer() -> Any:
    from farm.compiler import imported  # loads TVM, which most models don't need to be lowered

    return imported


def _is_setting(value: Value) -> bool:
    """The importer must see constants such as axes and scales; larger ones are weights."""
    view = value.view
    largest = 65536 if view.dtype in ("int64", "int32") else 8
    return view.constant and math.prod(view.shape) <= largest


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
    if any(op.startswith(("QLinear", "QGemm")) or op.endswith("Integer") for op, _ in refused):
        lines.append("Those that are quantised aren't in the float model: give that instead.")
    return "\n".join(lines)
