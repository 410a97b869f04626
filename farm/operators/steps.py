"""The steps that epilogues are made of, each with its meaning and its code."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from farm.host.lazy import np
from farm.ir.strides import Array
from farm.ir.task import Epilogue, Step
from farm.loops import elementary, transcendental
from farm.operators.step_kind import StepKind, formula, nudged_by_size, numpy_function
from farm.operators.typed_steps import TYPED_STEPS

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr


BYTE_RANGE = 255  # from the least quantised value to the greatest


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and few models need it

    return np.asarray(erf(x))


def _half_power(x: Array) -> Array:
    return np.asarray(np.abs(np.sqrt(np.where(x > -np.inf, x, np.abs(x)))))


def _clamp(x: Array, low: Array, high: Array) -> Array:
    return np.asarray(np.fmin(np.fmax(x, low), high))


def _quantize(x: Array, scale: Array, zero: Array, low: float, high: float) -> Array:
    return _clamp(np.rint(x / scale) + zero, np.asarray(low), np.asarray(high))


def _emit_quantize(
    e: Emitter, x: Expr, scale: Expr, zero: Expr, low: Expr, high: Expr, lanes: int
) -> Expr:
    return e.rounded(e.clamp(x / e.opaque(scale), low - zero, high - zero)) + zero


def _extreme(function: str, sign: str) -> StepKind:
    """Either argument's NaN is the result. Its source also works on vectors."""
    return StepKind(
        numpy_function(function),
        lambda e, a, b, lanes: e.extreme(function, a, b),
        f"({{0}} {sign} {{1}} || isnan({{0}}) ? {{0}} : {{1}})",
        takes_halves=True,
    )


def _of_libm(name: str, **traits: Any) -> StepKind:
    """A function that has this name in C and in `transcendental`."""
    meaning = numpy_function(f"arc{name[1:]}" if name.startswith("a") else name)
    emit = getattr(transcendental, name)
    return StepKind(
        meaning, lambda e, x, lanes: emit(e, x), f"{name}({{0}})", nudged=nudged_by_size, **traits
    )


# Each computes the ONNX operator of the same name.
FUNCTIONS = (
    *("exp", "log", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
# In a source, `quotient`, `root` and `to_half` are correctly rounded. The back end defines them.
STEPS = {
    "add": formula(operator.add, takes_halves=True),
    "sub": formula(operator.sub, takes_halves=True),
    "mul": formula(operator.mul, takes_halves=True),
    "div": StepKind(
        numpy_function("divide"),
        lambda e, a, b, lanes: a / e.opaque(b),
        "quotient({0}, {1})",
        needs_positive=True,
    ),
    "max": _extreme("maximum", ">"),
    "min": _extreme("minimum", "<"),
    "abs": StepKind(numpy_function("abs"), lambda e, x, lanes: e.absolute(x), "fabs({0})"),
    "sqrt": StepKind(
        numpy_function("sqrt"), lambda e, x, lanes: e.sqrt(x), "root({0})", needs_positive=True
    ),
    "half_power": StepKind(
        _half_power,
        elementary.half_power,
        "{0} == -INFINITY ? INFINITY : fabs(root({0}))",
        needs_positive=True,
    ),
    "prelu": StepKind(
        lambda x, slope: np.where(x < 0, x * slope, x),
        lambda e, x, slope, lanes: e.select(x < e.zero_like(x), x * slope, x),
        "{0} < 0.0f ? {0} * {1} : {0}",
    ),
    "sigmoid": StepKind(
        lambda x: 1 / (1 + np.exp(-x)),
        elementary.sigmoid,
        "1.0f / (1.0f + exp(-{0}))",
        fitted=True,
        takes_halves=True,
    ),
    "erf": StepKind(_erf, elementary.erf, "erf({0})", fitted=True, takes_halves=True),
    "tanh": StepKind(
        numpy_function("tanh"),
        elementary.tanh,
        "fabs({0}) > 10.0f ? sign({0}) : tanh({0})",  # A driver's own may overflow.
        fitted=True,
    ),
    **{
        name: _of_libm(name, fitted=True, needs_positive=name == "log")
        for name in (*FUNCTIONS, "expm1", "log1p")
    },
    "rint": _of_libm("rint", instructions=5),
    "floor": StepKind(
        numpy_function("floor"),
        lambda e, x, lanes: e.instruction("floor", x, x),
        "floor({0})",
        nudged=nudged_by_size,
    ),
    # It changes only the type that is stored. "half" is ONNX's Cast, which rounds in any case.
    "convert": formula(lambda x: x, instructions=0),
    "half": StepKind(
        lambda x: x.astype(np.float16).astype(np.float64),
        lambda e, x, lanes: e.cast(e.cast(x, "float16"), "float32"),
        "to_half({0})",
        nudged=lambda share, x: x * (1 + np.sign(share) * 2.0**-10),
    ),
    "dequantize": formula(lambda x, scale, zero: (x - zero) * scale, instructions=2),
    "quantize": StepKind(
        _quantize,
        _emit_quantize,
        "fmin(fmax(rint(quotient({0}, {1})) + {2}, {3}), {4})",
        nudged=lambda share, x, scale, *_: x + share * BYTE_RANGE * scale,
        instructions=10,
    ),
    # What `passes.requantizing` makes of "quantize" and the steps before it.
    "affine": StepKind(
        lambda x, a, b: x * a + b, lambda e, x, a, b, lanes: e.fma(x, a, b), "{0} * {1} + {2}"
    ),
    "clamp": StepKind(
        _clamp,
        lambda e, x, low, high, lanes: e.clamp(x, low, high),
        "fmin(fmax({0}, {1}), {2})",
        instructions=3,
    ),
    # Faster than "rint", but only for values in the range of a short integer.
    "round": StepKind(
        numpy_function("rint"),
        lambda e, x, lanes: e.rounded(x),
        "rint({0})",
        nudged=lambda share, x: x + share * BYTE_RANGE,
    ),
    **TYPED_STEPS,
}


def instructions(epilogue: Epilogue) -> int:
    """Roughly how many vector instructions the epilogue takes for each vector of the result."""
    steps = sum(
        20 if STEPS[step.op].fitted else STEPS[step.op].instructions for step in epilogue.steps
    )
    return steps + len(epilogue.operands) + len(epilogue.outputs)


def vectors_at_once(epilogue: Epilogue) -> int:
    return elementary.AT_ONCE if any(STEPS[step.op].fitted for step in epilogue.steps) else 1


def emit_step(
    e: Emitter, step: Step, values: Mapping[str, Expr], lanes: int, dtype: str = "float32"
) -> Expr:
    """`dtype` is that of the values, in which it computes."""
    match step.op, step.arguments:
        case "max" | "min", (float(bound), str(name)) | (str(name), float(bound)):
            # With the bound first, a NaN passes through at no cost.
            kind = "maximum" if step.op == "max" else "minimum"
            return e.extreme(kind, e.constant(bound, lanes, dtype), values[name], "second")
        case "clamp", (str(name), 0.0, float(high)):
            # A bound of +0 becomes a comparison and a mask.
            return e.clamp(values[name], e.constant(-0.0, lanes), e.constant(high, lanes))
    arguments = [
        values[a] if isinstance(a, str) else e.constant(a, lanes, dtype) for a in step.arguments
    ]
    if 0 in step.arguments:
        arguments = list(map(e.opaque, arguments))
    return STEPS[step.op].emit(e, *arguments, lanes)
