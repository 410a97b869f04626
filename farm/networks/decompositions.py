"""Operators that ONNX Runtime or TVM would compute wrongly, decomposed before they see them."""

import numpy as np
from onnx import TensorProto

from farm.networks.writer import Decompositions, Writer


def _group_norm(write: Writer) -> None:
    """Its definition takes the variance as E[x²] - E[x]², which cancels where x has an offset."""
    groups, (x, scale, bias) = write.get("num_groups"), write.node.input
    # Before opset 21, the scale and the bias are by group.
    rows = [0, groups, -1]
    ones, zeros = (write("Expand", value, [groups]) for value in (1, 0))
    by_group = (scale, bias) if write.opset < 21 else (ones, zeros)
    epsilon = write.get("epsilon", 1e-5)
    normal = write("InstanceNormalization", write("Reshape", x, rows), *by_group, epsilon=epsilon)
    normal = write("Reshape", normal, write("Shape", x))
    if write.opset >= 21:
        pixels = write("Shape", x, start=2)
        sizes = write("Concat", [-1], write("Div", pixels, pixels), axis=0)
        scaled = write("Mul", normal, write("Reshape", scale, sizes))
        write("Add", scaled, write("Reshape", bias, sizes))


def _mean_variance_norm(write: Writer) -> None:
    """The same holds for this one."""
    axes = list(write.get("axes", [0, 2, 3]))

    def mean(x: str) -> str:
        return (
            write("ReduceMean", x, axes) if write.opset > 17 else write("ReduceMean", x, axes=axes)
        )

    centred = write("Sub", write.x, mean(write.x))
    write("Div", centred, write("Add", write("Sqrt", mean(write("Mul", centred, centred))), 1e-9))


def _layer_norm(write: Writer) -> None:
    """In float16 it would go to TVM, whose sums drift. The template's don't."""
    if write.dtype == np.float16 and len(write.node.output) == 1:
        wide = [write("Cast", name, to=TensorProto.FLOAT) for name in write.node.input if name]
        write("Cast", write(write.node.op_type, *wide, **write.attributes), to=TensorProto.FLOAT16)


def _keeping_nan(write: Writer) -> None:
    """TVM's form drops a NaN."""
    if write.dtype.kind == "f":
        result = write.itself()
        for name in filter(None, write.node.input):
            result = write("Where", write("IsNaN", name), name, result)


def _mod(write: Writer) -> None:
    """With the divisor's sign, TVM's form gives NaN for an infinite one."""
    if write.dtype.kind == "f" and not write.get("fmod"):
        divisor = write.node.input[1]
        rest = write("Mod", write.x, divisor, fmod=1)
        opposed = write("Less", write("Mul", write("Sign", rest), write("Sign", divisor)), 0)
        write("Where", opposed, write("Add", rest, divisor), rest)


def _log_sum_exp(write: Writer) -> None:
    """TVM's form subtracts the largest value, also an infinite one."""
    top = write.itself("ReduceMax")
    write("Where", write("IsInf", top), top, write.itself())


BEFORE_IMPORT: Decompositions = {
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
}
BEFORE_TVM: Decompositions = {
    **dict.fromkeys(("Sign", "Max", "Min", "Clip"), _keeping_nan),
    "Mod": _mod,
    "ReduceLogSumExp": _log_sum_exp,
}
