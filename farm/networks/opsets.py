"""Brings a network to the opsets that the compiler and ONNX Runtime both know."""

import graphlib
from collections.abc import Iterable

import onnx
from onnx import inliner, version_converter

from farm.errors import InputError
from farm.networks import functions, resizes
from farm.networks.network import STANDARD_DOMAINS, Network, copy_of, nested_nodes, reads
from farm.networks.origins import node_label
from farm.networks.shapes import forget_shapes

OLDEST_OPSET = 7
COMPILER_OPSET = 17
# What the oldest ONNX Runtime that pyproject.toml allows can load. The onnx package runs ahead.
RUNTIME_OPSET = 28
RUNTIME_IR_VERSION = 14


def for_runtime(network: Network) -> Network:
    """The same computation as one sorted graph of named nodes that ONNX Runtime can load."""
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= network.opset <= newest:
        raise InputError(
            f"The model has opset {network.opset}, and farm reads {OLDEST_OPSET} to {newest}. "
            f"Export it again with opset {COMPILER_OPSET}."
        )
    proto = functions.inline(network.proto) if network.proto.functions else copy_of(network.proto)
    name_nodes(proto.graph.node)
    _sort_nodes(proto.graph)
    drop_unused_domains(proto)
    network = Network(proto, network.weights)
    if network.opset > RUNTIME_OPSET:
        network = _convert(_without_new_operators(network), RUNTIME_OPSET)
    network.proto.ir_version = min(network.proto.ir_version, RUNTIME_IR_VERSION)
    return network


def relabelled(network: Network) -> Network:
    """The same nodes, with the names and version numbers that ONNX Runtime insists on."""
    proto = copy_of(network.proto)
    name_nodes(proto.graph.node)
    proto.ir_version = min(proto.ir_version, RUNTIME_IR_VERSION)
    for entry in proto.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = min(entry.version, RUNTIME_OPSET)
    return Network(proto, network.weights)


def at_least(network: Network, opset: int) -> Network:
    if network.opset >= opset:
        return network
    converted = _convert(resizes.before_conversion(network), opset)
    if network.opset == 10:
        converted = resizes.after_conversion_from_opset_10(converted)
        name_nodes(converted.proto.graph.node)
    converted.proto.ir_version = max(converted.proto.ir_version, 8)
    return converted


def name_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    """Gives every node a name of its own. One with none is called after its first output."""
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        name = node_label(node)
        while name in taken:
            name = f"{name}_{index}"
        node.name = name
        taken.add(name)


def refuse_unknown_operators(proto: onnx.ModelProto) -> None:
    """Lists all that the ONNX standard doesn't have."""
    unknown: dict[str, list[str]] = {}
    for node in nested_nodes(proto.graph):
        if not onnx.defs.has(node.op_type, node.domain):
            unknown.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(node.name)
    lines = [
        f"  {operator}: {', '.join(names[:8])}" + f" and {len(names) - 8} more" * (len(names) > 8)
        for operator, names in unknown.items()
    ]
    if lines:
        advice = "Export the model with standard ONNX operators only."
        raise InputError("\n".join(["Unsupported operators, with their nodes:", *lines, advice]))


def drop_unused_domains(proto: onnx.ModelProto) -> None:
    used = {"", *(node.domain for node in nested_nodes(proto.graph))}
    versions = {
        "" if entry.domain in STANDARD_DOMAINS else entry.domain: entry.version
        for entry in proto.opset_import
    }
    for node in nested_nodes(proto.graph):
        if node.domain in STANDARD_DOMAINS:
            node.domain = ""
    del proto.opset_import[:]
    for domain, version in versions.items():
        if domain in used:
            proto.opset_import.add(domain=domain, version=version)


def _without_new_operators(network: Network) -> Network:
    """Decomposes, by their definitions, the operators that ONNX Runtime doesn't have yet."""
    operators = {node.op_type for node in nested_nodes(network.proto.graph) if not node.domain}
    new = [("", name) for name in sorted(operators) if not onnx.defs.has(name, RUNTIME_OPSET, "")]
    if not new:
        return network
    typed = onnx.shape_inference.infer_shapes(network.outline())
    for node in nested_nodes(typed.graph):
        if (node.domain, node.op_type) in new and onnx.defs.has(node.op_type):
            # The inliner ignores the defaults of attributes here too.
            declared = onnx.defs.get_schema(node.op_type, network.opset).attributes.values()
            functions.add_defaults(node, (each.default_value for each in declared))
    inlined = inliner.inline_selected_functions(typed, new, inline_schema_functions=True)
    return network.with_outline(inlined)


def _convert(network: Network, opset: int) -> Network:
    try:
        operators = {node.op_type for node in nested_nodes(network.proto.graph)}
        if network.opset < 9 and "Scan" in operators:
            raise RuntimeError("ONNX's converter would drop the batch axis of its Scan.")
        converted = version_converter.convert_version(network.outline(), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as e:
        refuse_unknown_operators(network.proto)
        raise InputError(
            f"The model can't be converted from opset {network.opset} to {opset}: "
            f"{str(e).rpartition('failed: ')[2].strip()}\nExport it again with opset {opset}."
        ) from None
    name_nodes(converted.graph.node)
    forget_shapes(converted.graph)  # which were inferred by the old opset's rules
    return network.with_outline(converted)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Graph editors leave nodes out of order, which ONNX Runtime forgives and onnx doesn't."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    producers.pop("", None)
    needs = {
        index: [producers[name] for name in reads(node) if name in producers]
        for index, node in enumerate(graph.node)
    }
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return
    try:
        nodes = [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        name = graph.node[error.args[1][0]].name
        raise InputError(f"The node {name!r} depends on itself. Export the model again.") from None
    del graph.node[:]
    graph.node.extend(nodes)
