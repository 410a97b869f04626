"""Writes an epilogue in OpenCL C, for one value, from the sources of its steps."""

from collections.abc import Mapping

from farm.backends.opencl.source import C_TYPES, Function, literal
from farm.ir.dtype import DTYPES
from farm.ir.task import Step, Task
from farm.operators.steps import STEPS

# OpenCL lets a quotient or a root be off by a few bits, which a rounding after it would show.
HELPERS = {
    "quotient": """float quotient(float a, float b) {
  const float rough = a / b, better = rough + fma(-rough, b, a) / b;
  return isfinite(better) && rough != 0.0f ? better : rough;
}""",
    "root": """float root(float a) {
  const float rough = sqrt(a), better = rough + fma(-rough, rough, a) / (rough + rough);
  return isfinite(better) ? better : rough;
}""",
    "to_half": """float to_half(float a) {
  ushort bits;
  vstore_half_rte(a, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}""",
}

LARGER = STEPS["max"].source


def emit_epilogue(f: Function, task: Task, given: Mapping[str, str]) -> list[str]:
    """From "x" and the operands to the outputs, each in its own type."""
    dtypes, exact = task.dtypes, dict(given)
    floats: dict[str, str] = {}

    def as_float(argument: str | float) -> str:
        if not isinstance(argument, str):
            return literal(argument)
        return floats.get(argument) or f"(float){exact[argument]}"

    def own(name: str) -> str:
        kind = C_TYPES[dtypes[name]]
        if name in exact or kind == "float":
            return exact.get(name) or floats[name]
        return f"convert_{kind}_sat_rte({floats[name]})"

    for number, step in enumerate(task.epilogue.steps):
        if STEPS[step.op].typed:
            names = list(map(str, step.arguments))
            arguments = [
                f"to_half({own(name)})" if dtypes[name] == "float16" else own(name)
                for name in names
            ]
            value = _typed(step, arguments, dtypes[names[0]])
            exact[f"s{number}"] = f.let(value, C_TYPES[step.dtype])
        else:
            value = STEPS[step.op].source.format(*map(as_float, step.arguments))
            floats[f"s{number}"] = f.let(value, "float")
    return list(map(own, task.epilogue.outputs))


def _typed(step: Step, arguments: list[str], dtype: str) -> str:
    width = DTYPES[dtype].bits
    bits = "ulong" if width == 64 else "uint"
    value = f"({STEPS[step.op].source.format(*arguments, bits=bits, last=width - 1)})"
    if step.dtype == "bool":
        return f"{value} != 0"
    if step.dtype == "float16":
        return f"to_half((float){value})"
    # A float goes to a short integer through a long one, and so wraps.
    is_truncated = step.op == "cast" and "float" in dtype and "float" not in step.dtype
    return f"({C_TYPES[step.dtype]}){'(long)' * is_truncated}{value}"
