"""Decomposes quantised operators into QuantizeLinear and DequantizeLinear around standard ones."""

from collections.abc import Callable

import numpy as np
from onnx import helper

from farm.networks import opsets, packed, shapes
from farm.networks.network import Network
from farm.networks.writer import Decompositions, Writer, decompose

# The first with a scale for each channel, and the first with blocks and with 16-bit integers.
_AXIS_OPSET, _BLOCKS_OPSET = 13, 21
_OLD_TYPES = ("float32", "int8", "uint8", "int32")


def standardise(network: Network) -> Network:
    """The same network object, if it has no quantised operator to decompose."""
    original, network = network, packed.widen_to_bytes(network)
    # A type that a decomposition needs may be known only once earlier nodes are standard.
    while (decomposed := decompose(network, DECOMPOSITIONS)) is not network:
        network = decomposed
    if network is original:
        return network
    opsets.drop_unused_domains(network.proto)
    opsets.name_nodes(network.proto.graph.node)
    nodes = [node for node in network.proto.graph.node if node.op_type.endswith("uantizeLinear")]
    dtypes = shapes.infer_dtypes(network)
    used = {dtypes[name].name for node in nodes for name in node.input if name in dtypes}
    has_blocks = any(each.name == "block_size" for node in nodes for each in node.attribute)
    is_old = used.issubset(_OLD_TYPES) and not has_blocks
    return opsets.at_least(network, _AXIS_OPSET if is_old else _BLOCKS_OPSET)


def _plain(write: Writer, name: str) -> str | np.ndarray:
    """A scale or zero point without its axes of size 1."""
    array = write.weights.get(name)
    return name if array is None or 1 not in array.shape else array.squeeze()


def _floats(write: Writer, values: str, scale: str, zero: str, axis: int | None = None) -> str:
    """`axis` is where the scales run, if there are several."""
    scales, zeros = _plain(write, scale), _plain(write, zero)
    if scale in write.weights and zero in write.weights:
        # These operators let one of the two be by channel and the other not.
        pair = (write.weights[name].squeeze() for name in (scale, zero))
        scales, zeros = map(np.array, np.broadcast_arrays(*pair))
    return write("DequantizeLinear", values, scales, zeros, axis=axis)


def _quantise(write: Writer, floats: str, scale: str, zero: str) -> str:
    """With no zero point, they have the first input's type."""
    zeros = _plain(write, zero) if zero else np.zeros((), write.dtype)
    return write("QuantizeLinear", floats, _plain(write, scale), zeros)


def _bias(write: Writer, values: str, x_scale: str, w_scale: str) -> str:
    scale = write("Mul", _plain(write, x_scale), _plain(write, w_scale))
    return write("DequantizeLinear", values, scale, axis=-1)


def _channels_first(write: Writer, x: str, operator: Callable[[str], str]) -> str:
    if not write.attributes.pop("channels_last", 0):
        return operator(x)
    pixels = range(1, 1 + len(write.get("kernel_shape", "hw")))
    result = operator(write("Transpose", x, perm=[0, len(pixels) + 1, *pixels]))
    return write("Transpose", result, perm=[0, *(axis + 1 for axis in pixels), 1])


def _conv(write: Writer) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, *result, bias = write.inputs(9)
    weights = (
        _floats(write, w, w_scale, w_zero, axis=0),
        bias and _bias(write, bias, x_scale, w_scale),
    )
    y = _channels_first(
        write,
        _floats(write, x, x_scale, x_zero),
        lambda image: write("Conv", image, *weights, **write.attributes),
    )
    _quantise(write, y, *result)


def _matmul(write: Writer) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, *result = write.inputs(8)
    left, right = (
        _floats(write, a, a_scale, a_zero),
        _floats(write, b, b_scale, b_zero, axis=-1),
    )
    _quantise(write, write("MatMul", left, right), *result)


def _gemm(write: Writer) -> None:
    """Its bias is added to the integer sums, so alpha scales that too."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = write.inputs(9)
    left = _floats(write, a, a_scale, a_zero)
    right = _floats(write, b, b_scale, b_zero, axis=0 if write.get("transB") else 1)
    bias = bias and _bias(write, bias, a_scale, b_scale)
    y = write("Gemm", left, right, bias, beta=write.get("alpha"), **write.attributes)
    if scale:
        _quantise(write, y, scale, zero)


def _unary(op: str) -> Callable[[Writer], None]:
    def rule(write: Writer) -> None:
        x, x_scale, x_zero, *result = write.inputs(5)
        floats = _floats(write, x, x_scale, x_zero)
        y = _channels_first(write, floats, lambda image: write(op, image, **write.attributes))
        _quantise(write, y, *result)

    return rule


def _binary(op: str, conditions: int = 0) -> Callable[[Writer], None]:
    def rule(write: Writer) -> None:
        *flags, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = write.inputs(conditions + 8)
        floats = _floats(write, a, a_scale, a_zero), _floats(write, b, b_scale, b_zero)
        _quantise(write, write(op, *flags, *floats), scale, zero)

    return rule


def _softmax(write: Writer) -> None:
    """It has an opset of its own. Before 13, all axes from `axis` on count as one."""
    x, x_scale, x_zero, *result = write.inputs(5)
    floats, axis = _floats(write, x, x_scale, x_zero), write.get("axis", -1)
    if write.get("opset", 13) < 13 and axis != -1:
        rows = write("Softmax", write("Flatten", floats, axis=axis), axis=1)
        y = write("Reshape", rows, write("Shape", floats))
    else:
        y = write("Softmax", floats, axis=axis)
    _quantise(write, y, *result)


def _concat(write: Writer) -> None:
    scale, zero, *rest = write.node.input
    parts = [_floats(write, rest[at], rest[at + 1], rest[at + 2]) for at in range(0, len(rest), 3)]
    _quantise(write, write("Concat", *parts, **write.attributes), scale, zero)


def _scaled_product(write: Writer, *inputs: str) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs
    sums = write("MatMulInteger", a, b, a_zero, b_zero)
    kind = helper.np_dtype_to_tensor_dtype(write.dtypes.get(b_scale, np.dtype(np.float32)))
    y = write("Mul", write("Cast", sums, to=kind), write("Mul", a_scale, b_scale))
    if bias:
        write("Add", y, bias)


def _dynamic_matmul(write: Writer) -> None:
    a, b, b_scale, b_zero, bias = write.inputs(5)
    values = write("DynamicQuantizeLinear", a)
    scale, zero = f"{values}/scale", f"{values}/zero"
    write.new.nodes[-1].output.extend([scale, zero])
    _scaled_product(write, values, b, scale, b_scale, zero, b_zero, bias)


_MICROSOFT: Decompositions = {
    "DequantizeLinear": Writer.itself,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": packed.gather,
    "MatMulIntegerToFloat": lambda write: _scaled_product(write, *write.inputs(7)),
    "MatMulNBits": packed.matmul,
    "QGemm": _gemm,
    "QLinearAdd": _binary("Add"),
    "QLinearAveragePool": _unary("AveragePool"),
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearGlobalAveragePool": _unary("GlobalAveragePool"),
    "QLinearLeakyRelu": _unary("LeakyRelu"),
    "QLinearMul": _binary("Mul"),
    "QLinearSigmoid": _unary("Sigmoid"),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _binary("Where", conditions=1),
    "QuantizeLinear": Writer.itself,
}
DECOMPOSITIONS: Decompositions = {
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
}
