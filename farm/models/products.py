"""Keeps the reference's integer products exact.

Without VNNI, ONNX Runtime multiplies unsigned by signed bytes with an instruction that saturates,
even with its optimisations off. Two unsigned operands take another path.
"""

import numpy as np
from onnx import TensorProto

from farm.models.network import Array, Network
from farm.models.writer import Writer, respell


def without_saturation(network: Network) -> Network:
    return respell(network, dict.fromkeys(("MatMulInteger", "ConvInteger"), _unsigned_product))


def _unsigned_product(write: Writer) -> None:
    names = write.inputs(4)
    signed = [side for side in (0, 1) if write.dtypes.get(names[side]) == np.int8]
    inputs: list[str | Array] = list(names)
    for side in signed:
        inputs[side], inputs[side + 2] = (_shifted(write, names[at]) for at in (side, side + 2))
    if signed:
        write(write.node.op_type, *inputs, **write.attributes)


def _shifted(write: Writer, name: str) -> str | Array:
    """128 higher, as unsigned bytes."""
    if not name:
        return np.array(128, np.uint8)
    if name in write.weights:
        return np.asarray(write.weights[name].view(np.uint8) ^ np.uint8(128))
    wide = write("Add", write("Cast", name, to=TensorProto.INT32), np.array(128, np.int32))
    return write("Cast", wide, to=TensorProto.UINT8)
