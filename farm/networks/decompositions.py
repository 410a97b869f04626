"""Operators that TVM would compute wrongly, decomposed before its importer sees them."""

from farm.networks.writer import Decompositions, Writer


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


BEFORE_TVM: Decompositions = {
    **dict.fromkeys(("Sign", "Max", "Min", "Clip"), _keeping_nan),
    "Mod": _mod,
    "ReduceLogSumExp": _log_sum_exp,
}
