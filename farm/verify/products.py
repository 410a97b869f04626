"""Keeps the reference's integer products exact.

Without VNNI, ONNX Runtime multiplies unsigned by signed bytes with an instruction that saturates,
even with its optimisations off. Two unsigned operands take another path.
"""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from farm.networks.network import Array, Network, copy_of
from farm.networks.writer import Writer, decompose

# For ONNX Runtime's other products: the positions of their weights, each with its zero point's.
_WEIGHTS = {
    **{name: {3: 5} for name in ("QLinearConv", "QLinearMatMul", "QGemm")},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
}
_OTHER_ZERO = {"QLinearConv": 2, "QLinearMatMul": 2, "QGemm": 2, "MatMulIntegerToFloat": 4}


def without_saturation(network: Network) -> Network:
    network = decompose(network, dict.fromkeys(("MatMulInteger", "ConvInteger"), _unsigned_product))
    if not any(node.op_type in _WEIGHTS for node in network.proto.graph.node):
        return network
    proto, weights = copy_of(network.proto), dict(network.weights)
    for node in proto.graph.node:
        for positions in _WEIGHTS.get(node.op_type, {}).items():
            _make_unsigned(node, positions, weights)
    return Network(proto, weights)


def _make_unsigned(node: NodeProto, positions: Sequence[int], weights: dict[str, Array]) -> None:
    """Only constant weights, and only where the other operand is unsigned."""
    node.input.extend([""] * (max(positions) + 1 - len(node.input)))
    names = [node.input[at] for at in positions]
    other_zero = weights.get(node.input[_OTHER_ZERO.get(node.op_type, 0)])
    if other_zero is not None and other_zero.dtype == np.int8:
        return
    if all(name in weights and weights[name].dtype == np.int8 for name in filter(None, names)):
        for at, name in zip(positions, names, strict=True):
            node.input[at] = f"{name} (unsigned)"
            weights[node.input[at]] = _unsigned(weights.get(name, np.zeros((), np.int8)))


def _unsigned(array: Array) -> Array:
    return np.asarray(array.view(np.uint8) ^ np.uint8(128))


def _unsigned_product(write: Writer) -> None:
    names = write.inputs(4)
    signed = [side for side in (0, 1) if write.dtypes.get(names[side]) == np.int8]
    inputs: list[str | Array] = list(names)
    for side in signed:
        inputs[side], inputs[side + 2] = (_shifted(write, names[at]) for at in (side, side + 2))
    if signed:
        write(write.node.op_type, *inputs, **write.attributes)


def _shifted(write: Writer, name: str) -> str | Array:
    """The signed bytes plus 128, as unsigned bytes."""
    if not name:
        return np.array(128, np.uint8)
    if name in write.weights:
        return _unsigned(write.weights[name])
    wide = write("Add", write("Cast", name, to=TensorProto.INT32), np.array(128, np.int32))
    return write("Cast", wide, to=TensorProto.UINT8)
