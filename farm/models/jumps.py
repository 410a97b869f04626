"""Jumps: operators, such as Floor and Less, whose result a rounding error can change by a step."""

import onnx
from onnx import TensorProto

CHOICES = ("ArgMax", "ArgMin", "Hardmax")
_JUMPS = (
    *CHOICES,
    *("Floor", "Ceil", "Round", "Sign", "Mod", "Shrink", "ThresholdedRelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# Nobody can count on the last bit of what these give, whatever goes in.
_INEXACT = (
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Softmax", "LayerNormalization"),
    *("Erf", "Gelu", "Tanh", "Sigmoid", "Exp"),
)


def is_jump(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i not in _FLOATS for a in node.attribute)
    return node.op_type in _JUMPS


def tensors_before_jumps(graph: onnx.GraphProto) -> set[str]:
    """Those whose last bit can decide a jump."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if is_jump(node) or (node.op_type not in _INEXACT and not found.isdisjoint(node.output)):
            found.update(filter(None, node.input))
    return found
