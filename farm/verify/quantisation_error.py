"""Quantisation error: how far answers in lower precision are from the float32 model's."""

from collections.abc import Sequence

import numpy as np

from farm.ir.strides import Array
from farm.verify.compare import distance, rms

Answers = Sequence[Sequence[Array]]  # each sample's outputs
# For each sample and output, the number of the part that each value is of. Empty if none has parts.
Parts = Sequence[Sequence[Array]]
_CONSTANT = 1e-6  # a part whose deviation is this share of its RMS varies only by rounding


def quantisation_error(actual: Answers, expected: Answers, parts: Parts = ()) -> float:
    """Of the worst part of any output, over all samples. `parts` may have further samples.

    It is infinite for a stray NaN or infinity, and for another shape.
    """
    pairs = (pair for a, b in zip(actual, expected, strict=True) for pair in zip(a, b, strict=True))
    if any(ours.shape != right.shape for ours, right in pairs):
        return np.inf

    def joined(samples: Answers, output: int) -> Array:
        return np.concatenate([each[output].ravel() for each in samples[: len(expected)]])

    worst = 0.0
    for output in range(len(expected[0])):
        ours, right = joined(actual, output), joined(expected, output)
        places: Sequence[Array | slice] = _places(joined(parts, output)) if parts else [slice(None)]
        worst = max(worst, *(_part_error(ours[place], right[place]) for place in places))
    return worst


def top1_agreement(actual: Answers, expected: Answers) -> float | None:
    """The share of samples with the same best class. None unless the output is rows of scores."""
    first, *others = expected[0]
    if len({answer[0].shape for answer in (*actual, *expected)}) > 1:
        return None
    scores = first.squeeze()
    if others or first.dtype.kind != "f" or not (scores.ndim == 1 or first.ndim == 2):
        return None
    classes = first.shape[-1] if first.ndim == 2 else scores.size
    ours, right = (np.reshape(each, (-1, classes)).argmax(axis=1) for each in (actual, expected))
    return float(np.mean(ours == right)) if classes > 1 else None


def _places(numbers: Array) -> list[Array]:
    """The indices of each part."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def _part_error(actual: Array, expected: Array) -> float:
    if not expected.size:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    if np.isinf(distance(actual, expected)).any():
        return np.inf
    finite = np.isfinite(expected)  # A model may well answer minus infinity, as for a masked score.
    right = expected[finite].astype(np.float64)
    difference = rms(actual[finite] - right)
    if not difference:
        return 0.0
    deviation, size = float(right.std()), rms(right)
    scale = deviation if deviation > _CONSTANT * size else size
    return difference / scale if scale else np.inf
