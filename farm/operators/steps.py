"""The steps that tails are made of, each with its meaning and its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from farm.ir.strides import Array
from farm.ir.task import Step, Tail
from farm.loops import elementary

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr


@dataclass(frozen=True)
class StepKind:
    """An elementwise function. `emit` takes an emitter, the arguments and their number of lanes.

    A `fitted` one is a polynomial fit: long, and inexact in its last bit. One that `needs_positive`
    has a pole or a root, near which rounding alone would fail a check.
    """

    meaning: Callable[..., Array]
    emit: Callable[..., Expr]
    fitted: bool = False
    needs_positive: bool = False


def _prelu(x: Array, slope: Array | float) -> Array:
    is_abs = isinstance(slope, float) and slope == -1
    return np.abs(x) if is_abs else np.where(x < 0, x * slope, x)


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and few models need it

    return np.asarray(erf(x))


def _half_power(x: Array) -> Array:
    return np.asarray(np.abs(np.sqrt(np.where(x > -np.inf, x, np.abs(x)))))


STEPS = {
    "add": StepKind(np.add, lambda e, a, b, lanes: a + b),
    "sub": StepKind(np.subtract, lambda e, a, b, lanes: a - b),
    "mul": StepKind(np.multiply, lambda e, a, b, lanes: a * b),
    "div": StepKind(np.divide, lambda e, a, b, lanes: a / e.opaque(b), needs_positive=True),
    "max": StepKind(np.maximum, lambda e, a, b, lanes: e.keeping_nan(a, e.maximum(a, b))),
    "min": StepKind(np.minimum, lambda e, a, b, lanes: e.keeping_nan(a, e.minimum(a, b))),
    "sqrt": StepKind(np.sqrt, lambda e, x, lanes: e.sqrt(x), needs_positive=True),
    "half_power": StepKind(_half_power, elementary.half_power, needs_positive=True),
    "prelu": StepKind(_prelu, lambda e, x, k, lanes: e.select(x < e.zero_like(x), x * k, x)),
    "sigmoid": StepKind(lambda x: 1 / (1 + np.exp(-x)), elementary.sigmoid, fitted=True),
    "erf": StepKind(_erf, elementary.erf, fitted=True),
    "tanh": StepKind(np.tanh, elementary.tanh, fitted=True),
}


def instructions(tail: Tail) -> int:
    """Roughly how many vector instructions the tail takes for each vector of the result."""
    steps = sum(20 if STEPS[step.op].fitted else 1 for step in tail.steps)
    return steps + len(tail.operands) + len(tail.outputs)


def emit_step(e: Emitter, step: Step, values: Mapping[str, Expr], lanes: int) -> Expr:
    match step.op, step.arguments:
        case "max" | "min", (float(bound), str(name)) | (str(name), float(bound)):
            # With the bound first, a NaN passes through at no cost.
            extreme = e.maximum if step.op == "max" else e.minimum
            return extreme(e.constant(bound, lanes), values[name])
        case "prelu", (str(name), -1.0):
            return e.absolute(values[name])  # Stored tasks spell Abs so. It must also turn -0.
    arguments = [values[a] if isinstance(a, str) else e.constant(a, lanes) for a in step.arguments]
    if 0 in step.arguments:
        arguments = list(map(e.opaque, arguments))
    return STEPS[step.op].emit(e, *arguments, lanes)
