"""Operators that the standard defines as a graph of others."""

from collections.abc import Sequence

import onnx
from onnx import helper

from farm.frontend.lone_node import LoneNode, type_of
from farm.ir.graph import Value
from farm.networks.network import nested_nodes
from farm.operators.gather import row_numbers, within
from farm.operators.onnx_node import OpBuilder


def definition(node: LoneNode, inputs: Sequence[Value | None]) -> onnx.GraphProto | None:
    """It takes the inputs, and gives the outputs, that aren't left out."""
    schema = node.schema
    if not (schema and (function := _function(schema, node, inputs))):
        return None
    defaults = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.type}
    attributes = {**defaults, **{attribute.name: attribute for attribute in node.proto.attribute}}
    taken = [name for name, value in zip(function.input, inputs, strict=False) if value]
    for inner in nested_nodes(function):
        inner.name = ""
        inner.input[:] = [n if n in taken or n not in function.input else "" for n in inner.input]
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            inner.attribute.remove(attribute)
            if attribute.ref_attr_name in attributes:
                inner.attribute.append(attributes[attribute.ref_attr_name])
                inner.attribute[-1].name = attribute.name
    given = [own for own, name in zip(function.output, node.proto.output, strict=False) if name]
    first, last = ([onnx.ValueInfoProto(name=name) for name in names] for names in (taken, given))
    return helper.make_graph(function.node, node.operator, first, last)


def checked_inputs(
    op: OpBuilder, node: LoneNode, inputs: Sequence[Value | None]
) -> list[Value | None]:
    """Checks lengths and positions, since the standard's definitions accept invalid ones."""
    given = dict(enumerate(inputs))
    if node.operator == "RotaryEmbedding" and (ids := given.get(3)) and (table := given[1]):
        given[3] = row_numbers(op, ids, table, "position_ids")
    if node.operator == "Attention" and (lengths := given.get(6)) and (keys := given[1]):
        most = keys.shape[-2]
        given[6] = within(op, lengths, most, f"nonpad_kv_seqlen must be from 0 to {most}")
    return list(given.values())


def _function(
    schema: onnx.defs.OpSchema, node: LoneNode, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [(type_of(v) if v else onnx.TypeProto()).SerializeToString() for v in inputs]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            node.opset, node.proto.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(node.opset)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(body) if body else None
