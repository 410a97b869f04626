"""The steps that epilogues are made of, each with its meaning and its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.strides import Array
from farm.ir.task import Epilogue, Step
from farm.loops import elementary
from farm.operators.step_kind import StepKind, nudged_by_size
from farm.operators.typed_steps import TYPED_STEPS

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr


CODES = 255  # steps in the range of a byte


def _numpy(function: str) -> Callable[..., Array]:
    return lambda *arguments: getattr(np, function)(*arguments)


def _prelu(x: Array, slope: Array | float) -> Array:
    is_abs = isinstance(slope, float) and slope == -1
    return np.abs(x) if is_abs else np.where(x < 0, x * slope, x)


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


STEPS = {
    "add": StepKind(_numpy("add"), lambda e, a, b, lanes: a + b),
    "sub": StepKind(_numpy("subtract"), lambda e, a, b, lanes: a - b),
    "mul": StepKind(_numpy("multiply"), lambda e, a, b, lanes: a * b),
    "div": StepKind(_numpy("divide"), lambda e, a, b, lanes: a / e.opaque(b), needs_positive=True),
    "max": StepKind(_numpy("maximum"), lambda e, a, b, lanes: e.keeping_nan(a, e.maximum(a, b))),
    "min": StepKind(_numpy("minimum"), lambda e, a, b, lanes: e.keeping_nan(a, e.minimum(a, b))),
    "sqrt": StepKind(_numpy("sqrt"), lambda e, x, lanes: e.sqrt(x), needs_positive=True),
    "half_power": StepKind(_half_power, elementary.half_power, needs_positive=True),
    "prelu": StepKind(_prelu, lambda e, x, k, lanes: e.select(x < e.zero_like(x), x * k, x)),
    "sigmoid": StepKind(lambda x: 1 / (1 + np.exp(-x)), elementary.sigmoid, fitted=True),
    "erf": StepKind(_erf, elementary.erf, fitted=True),
    "tanh": StepKind(_numpy("tanh"), elementary.tanh, fitted=True),
    "floor": StepKind(
        _numpy("floor"), lambda e, x, lanes: e.instruction("floor", x, x), nudged=nudged_by_size
    ),
    # It changes only the type that is stored. "half" is ONNX's Cast, which rounds in any case.
    "convert": StepKind(_numpy("asarray"), lambda e, x, lanes: x, instructions=0),
    "half": StepKind(
        lambda x: x.astype(np.float16).astype(np.float64),
        lambda e, x, lanes: e.cast(e.cast(x, "float16"), "float32"),
        nudged=lambda share, x: x * (1 + np.sign(share) * 2.0**-10),
    ),
    "dequantize": StepKind(
        lambda codes, scale, zero: (codes - zero) * scale,
        lambda e, codes, scale, zero, lanes: (codes - zero) * scale,
        instructions=2,
    ),
    "quantize": StepKind(
        _quantize,
        _emit_quantize,
        nudged=lambda share, x, scale, *_: x + share * CODES * scale,
        instructions=10,
    ),
    # What `passes.requantizing` makes of "quantize" and the steps before it.
    "affine": StepKind(lambda x, a, b: x * a + b, lambda e, x, a, b, lanes: e.fma(x, a, b)),
    "clamp": StepKind(_clamp, lambda e, x, low, high, lanes: e.clamp(x, low, high), instructions=3),
    "round": StepKind(
        _numpy("rint"), lambda e, x, lanes: e.rounded(x), nudged=lambda share, x: x + share * CODES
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


def emit_step(e: Emitter, step: Step, values: Mapping[str, Expr], lanes: int) -> Expr:
    match step.op, step.arguments:
        case "max" | "min", (float(bound), str(name)) | (str(name), float(bound)):
            # With the bound first, a NaN passes through at no cost.
            extreme = e.maximum if step.op == "max" else e.minimum
            return extreme(e.constant(bound, lanes), values[name])
        case "clamp", (str(name), 0.0, float(high)):
            # A bound of +0 becomes a comparison and a mask.
            return e.clamp(values[name], e.constant(-0.0, lanes), e.constant(high, lanes))
        case "prelu", (str(name), -1.0):
            return e.absolute(values[name])  # Stored tasks spell Abs so. It must also turn -0.
    arguments = [values[a] if isinstance(a, str) else e.constant(a, lanes) for a in step.arguments]
    if 0 in step.arguments:
        arguments = list(map(e.opaque, arguments))
    return STEPS[step.op].emit(e, *arguments, lanes)
