"""How close an answer must be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from farm.kernels.strides import Array

if TYPE_CHECKING:
    from farm.models.model import Model

MODEL_LIMIT = 1e-4
# Tighter, since the errors of a model's kernels add up.
KERNEL_LIMIT = 4e-5


@dataclass(frozen=True)
class Agreement:
    """How an answer compares with the right one. A `problem` reads on from "the model"."""

    error: float
    problem: str | None = None


def check_model(model: Model, run: Callable[[Sequence[Array]], Sequence[Array]]) -> Agreement:
    """Judges what `run` makes of the model's samples."""
    return compare(run(model.sample_inputs), model.reference_outputs, MODEL_LIMIT)


def compare(actual: Sequence[Array], expected: Sequence[Array], limit: float) -> Agreement:
    error = max(map(relative_error, actual, expected)) if len(actual) == len(expected) else math.inf
    return Agreement(error, None if error <= limit else f"is off by {error:.2g} of its range")


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, over the range of what was expected.

    The range is taken to include zero, so that a single value has one. Integers must be equal,
    and infinities and NaNs must lie where they are expected.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    difference = float(np.abs(actual - expected).max(initial=0))
    if math.isnan(difference):
        return math.inf
    return difference / (float(expected.max(initial=0)) - float(expected.min(initial=0)) or 1.0)
