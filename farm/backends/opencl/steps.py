"""The steps of an epilogue in OpenCL C, for one value. `operators/steps.py` has their meanings."""

from collections.abc import Mapping

from farm.backends.opencl.source import C_TYPES, Function, literal
from farm.ir.task import Step, Task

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

# These keep a NaN, unlike OpenCL's own, and also work on quads.
LARGER, SMALLER = (f"({{0}} {sign} {{1}} || isnan({{0}}) ? {{0}} : {{1}})" for sign in "><")

_ON_FLOATS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "quotient({0}, {1})",
    "max": LARGER,
    "min": SMALLER,
    "sqrt": "root({0})",
    "half_power": "{0} == -INFINITY ? INFINITY : fabs(root({0}))",
    "prelu": "{0} < 0.0f ? {0} * {1} : {0}",
    "sigmoid": "1.0f / (1.0f + exp(-{0}))",
    "erf": "erf({0})",
    "tanh": "fabs({0}) > 10.0f ? sign({0}) : tanh({0})",  # A quotient of powers would overflow.
    "floor": "floor({0})",
    "convert": "{0}",
    "half": "to_half({0})",
    "dequantize": "({0} - {2}) * {1}",
    "quantize": "fmin(fmax(rint(quotient({0}, {1})) + {2}, {3}), {4})",
    "affine": "{0} * {1} + {2}",
    "clamp": "fmin(fmax({0}, {1}), {2})",
    "round": "rint({0})",
}
# Integers wrap around only as `bits`, a type without a sign. `last` numbers their highest bit.
_TYPED = {
    "cast": "{0}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "at_most": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "({bits}){1} > {last} ? 0 : ({bits}){0} << {1}",
    "shift_right": "({bits}){1} > {last} ? {0} >> {last} >> 1 : {0} >> {1}",
    "integer_add": "({bits}){0} + ({bits}){1}",
    "integer_sub": "({bits}){0} - ({bits}){1}",
    "integer_mul": "({bits}){0} * ({bits}){1}",
    "integer_div": "{1} == 0 ? {0} : {1} < 1 && {1} + 1 == 0 ? -({bits}){0} : {0} / {1}",
    "integer_max": "max({0}, {1})",
    "integer_min": "min({0}, {1})",
}
KNOWN_STEPS = _ON_FLOATS.keys() | _TYPED.keys()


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
        if step.op in _TYPED:
            names = list(map(str, step.arguments))
            arguments = [
                f"to_half({own(name)})" if dtypes[name] == "float16" else own(name)
                for name in names
            ]
            value = _typed(step, arguments, dtypes[names[0]])
            exact[f"s{number}"] = f.let(value, C_TYPES[step.dtype])
        else:
            is_abs = step.op == "prelu" and step.arguments[1] == -1  # It must also turn -0.
            form = "fabs({0})" if is_abs else _ON_FLOATS[step.op]
            floats[f"s{number}"] = f.let(form.format(*map(as_float, step.arguments)), "float")
    return list(map(own, task.epilogue.outputs))


def _typed(step: Step, arguments: list[str], dtype: str) -> str:
    width = int("".join(filter(str.isdigit, dtype)) or 8)
    bits = "ulong" if width == 64 else "uint"
    value = f"({_TYPED[step.op].format(*arguments, bits=bits, last=width - 1)})"
    if step.dtype == "bool":
        return f"{value} != 0"
    if step.dtype == "float16":
        return f"to_half((float){value})"
    # A float goes to a short integer through a long one, and so wraps.
    is_truncated = step.op == "cast" and "float" in dtype and "float" not in step.dtype
    return f"({C_TYPES[step.dtype]}){'(long)' * is_truncated}{value}"
