"""Takes a float16 network to float32 and back, since ONNX Runtime can clean it only in float32."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from farm.networks import shapes
from farm.networks.network import Array, Network, copy_of, subgraphs, with_nodes
from farm.networks.writer import Builder

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
_ROUNDED = "/rounded"  # ends the names of the only float16 tensors in a widened network


def half_tensors(network: Network) -> set[str]:
    return {name for name, dtype in shapes.infer_dtypes(network).items() if dtype == np.float16}


def can_widen(network: Network) -> bool:
    nodes = network.proto.graph.node
    return not any(node.domain or node.op_type == "BitCast" or [*subgraphs(node)] for node in nodes)


def wide_array(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def widen(network: Network) -> Network:
    """Every tensor keeps its name. The model's own casts to float16 still round."""
    proto = copy_of(network.proto)
    graph, new = proto.graph, Builder()
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == _HALF:
            value.type.tensor_type.elem_type = _SINGLE
    del graph.value_info[:]
    for node in graph.node:
        new.nodes.append(node)
        for attribute in node.attribute:
            if attribute.t.data_type == _HALF:
                wide = wide_array(numpy_helper.to_array(attribute.t))
                attribute.t.CopyFrom(numpy_helper.from_array(wide))
            elif attribute.name in ("dtype", "output_dtype") and attribute.i == _HALF:
                attribute.i = _SINGLE
            elif attribute.name == "to" and attribute.i == _HALF:
                result, node.output[0] = node.output[0], node.output[0] + _ROUNDED
                _cast(new, node.output[0], result, _SINGLE)
    return Network(
        with_nodes(proto, new.nodes), {n: wide_array(a) for n, a in network.weights.items()}
    )


def narrow(network: Network, halves: Collection[str], known: Collection[str]) -> Network:
    """Makes `halves` float16 again. A tensor that wasn't `known` before goes by its source."""
    proto, weights = copy_of(network.proto), dict(network.weights)
    wide = {name for name, dtype in shapes.infer_dtypes(network).items() if dtype == np.float32}
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in halves:
            value.type.tensor_type.elem_type = _HALF
            if value.name in weights:
                weights[value.name] = weights[value.name].astype(np.float16)
    del proto.graph.value_info[:]
    is_half = {name: name in halves for name in wide if name in known and name not in weights}
    new = Builder()
    made: set[str] = set()

    def converted(name: str, half: bool) -> str:
        if is_half.get(name, name in weights and weights[name].dtype == np.float16) == half:
            return name
        other = f"{name}/{'float16' if half else 'float32'}"
        if name in weights:
            with np.errstate(over="ignore"):
                weights[other] = weights[name].astype(np.float16 if half else np.float32)
        elif other not in made:
            made.add(other)
            _cast(new, name, other, _HALF if half else _SINGLE)
        return other

    for node in proto.graph.node:
        floats = [at for at, name in enumerate(node.input) if name in wide]
        results = [name for name in node.output if name in wide]
        # The first result's type is the node's, or else that of its first operand.
        telling = [*results[:1], *(node.input[at] for at in floats)]
        half = next((is_half[name] for name in telling if name in is_half), False)
        if node.op_type == "DequantizeLinear" and node.output[0] not in known:
            half = node.input[1] in halves
        is_half.update(dict.fromkeys(results[:1], half))
        if node.op_type == "Cast" and results and half:
            next(a for a in node.attribute if a.name == "to").i = _HALF
            if is_half.get(node.input[0]) or node.input[0].endswith(_ROUNDED):
                node.op_type = "Identity"
                del node.attribute[:]
        elif node.op_type != "Cast":
            for at in floats:
                node.input[at] = converted(node.input[at], half and _takes_half(node, at, network))
        new.nodes.append(node)
    return Network(with_nodes(proto, new.nodes), weights)


def _takes_half(node: onnx.NodeProto, position: int, network: Network) -> bool:
    schema = onnx.defs.get_schema(node.op_type, network.opset)
    return "tensor(float16)" in schema.inputs[min(position, len(schema.inputs) - 1)].types


def _cast(new: Builder, source: str, result: str, kind: int) -> None:
    new.add("Cast", source, output=result, name=f"{result}/Cast", to=kind)
