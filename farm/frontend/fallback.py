"""The one way into TVM's importer, for a node that no rule takes."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

from farm.frontend.lone_node import Argument, LoneNode
from farm.ir.graph import GraphBuilder, Value
from farm.networks.discontinuities import is_discontinuous
from farm.networks.network import TensorSpec
from farm.operators.arithmetic import convert
from farm.operators.imported import Imported, ImportedNode
from farm.operators.onnx_node import Unsupported


def import_through_tvm(
    graph: GraphBuilder, node: LoneNode, given: Sequence[Value | None], specs: Sequence[TensorSpec]
) -> Sequence[Value]:
    """Adds the node as one kernel. Raises Unsupported."""
    # TVM's kernels check no index, length or axis. Those can be of no other type.
    for formal, value in zip(node.schema.inputs if node.schema else (), given, strict=False):
        is_setting = formal.types <= {"tensor(int32)", "tensor(int64)"}
        if is_setting and value and value not in graph.constants:
            raise Unsupported(f"in this form, its input {formal.name} must be constant")
    if node.operator.startswith("Cast") or not any(v and v.dtype == "float16" for v in given):
        return _add(graph, node, given, specs)
    # In float16, TVM's importer would mix float32 constants in, and round after every step.
    inputs = [value and convert(graph, value, _widened(value.dtype)) for value in given]
    results = _add(graph, node, inputs, [replace(s, dtype=_widened(s.dtype)) for s in specs])
    return [convert(graph, value, s.dtype) for value, s in zip(results, specs, strict=True)]


def _add(
    graph: GraphBuilder, node: LoneNode, given: Sequence[Value | None], specs: Sequence[TensorSpec]
) -> Sequence[Value]:
    from farm.frontend import tvm_nodes  # loads TVM, which most models don't need to be imported

    arguments = [_argument(graph, value) for value in given]
    alone = node.model(arguments, specs)
    function = tvm_nodes.import_node(alone)
    digest = hashlib.sha256(alone).hexdigest()[:16]
    stored = Imported(node.proto.op_type, digest, "mended" if function.is_mended else "")
    types = tuple((spec.shape, spec.dtype) for spec in specs)
    operator = ImportedNode(stored, function, types, is_discontinuous(node.proto))
    return graph.add_several(operator, [a for a in arguments if isinstance(a, Value)])


def _argument(graph: GraphBuilder, value: Value | None) -> Argument:
    """TVM's importer must see constants such as axes and scales; larger ones are weights."""
    if value is None or value not in graph.constants:
        return value
    largest = 65536 if value.dtype in ("int64", "int32") else 8
    return graph.constants[value] if math.prod(value.shape) <= largest else value


def _widened(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype
