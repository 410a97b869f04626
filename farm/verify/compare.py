"""How far one array is from another."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from farm.ir.strides import Array

_LAST_BITS = 1e-6  # of a value


@dataclass(frozen=True)
class Agreement:
    """How an answer compares with the reference. A `problem` reads on from "the model".

    `error` is the largest difference, over the range of the reference. Only a model in lower
    precision that ran its judging samples has a `noise` (its quantisation error) and a
    `top1_agreement`.
    """

    error: float
    problem: str | None = None
    noise: float | None = None
    top1_agreement: float | None = None


def distance(actual: Array, expected: Array) -> Array:
    """0 between equal infinities and between NaNs, and infinite between those and anything else."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(actual, expected, dtype=np.float64))
    if expected.dtype.kind != "f":  # Large integers can differ by less than float64 resolves.
        return np.asarray(np.maximum(gap, actual != expected))
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def finite(values: Array) -> Array:
    """With 0 for each NaN and infinity."""
    return np.where(np.isfinite(values), values, 0)


def largest(values: Array) -> float:
    """The largest finite magnitude."""
    return float(np.abs(finite(values)).max(initial=0))


def span(values: Array) -> float:
    """The range of the finite values. It includes zero, so that a single value has one."""
    return float(finite(values).max(initial=0)) - float(finite(values).min(initial=0))


def rms(values: Array) -> float:
    """The root mean square, in which NaN and infinity count as 0."""
    return float(np.sqrt(np.square(finite(values), dtype=np.float64).sum() / max(values.size, 1)))


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, over the range of what was expected; infinite for a stray NaN."""
    if actual.shape != expected.shape:
        return np.inf
    return float(distance(actual, expected).max(initial=0)) / (span(expected) or 1)


def agrees(
    actual: Array,
    expected: Array,
    limit: float,
    steps: int = 0,
    of: Callable[[Array], float] = span,
) -> bool:
    """Whether floats differ by at most `limit` of their range, and integers by at most `steps`."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    is_float = expected.dtype.kind == "f"
    slack = limit * of(expected) + _LAST_BITS * np.abs(finite(expected)) if is_float else steps
    return bool((distance(actual, expected) <= slack).all())
