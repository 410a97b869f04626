"""Operators, such as Floor and Less, whose result a rounding error can change by a step."""

import onnx
from onnx import TensorProto

CHOICES = ("ArgMax", "ArgMin", "Hardmax")
# Their results decide the order or the number of others, or whether those are computed at all.
DECISIONS = ("TopK", "NonMaxSuppression", "NonZero", "Compress", "Unique", "If", "Loop")
_DISCONTINUOUS = (
    *CHOICES,
    *("Floor", "Ceil", "Round", "Sign", "Mod", "Shrink", "ThresholdedRelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def is_discontinuous(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i not in _FLOATS for a in node.attribute)
    return node.op_type in _DISCONTINUOUS
