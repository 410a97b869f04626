"""Noise: how far answers are from those of the float32 model."""

from collections.abc import Sequence

import numpy as np

from farm.models.model import Array

Answers = Sequence[Sequence[Array]]  # each sample's outputs
_CONSTANT = 1e-6  # an output whose deviation is this share of its RMS varies only by rounding


def noise(actual: Answers, expected: Answers) -> float:
    """Of the worst output, over all samples. It is infinite for a stray NaN or infinity."""
    outputs = zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
    return max(_output_noise(np.stack(ours), np.stack(right)) for ours, right in outputs)


def top1_agreement(actual: Answers, expected: Answers) -> float | None:
    """The share of samples with the same best class. None unless the output is rows of scores."""
    first, *others = expected[0]
    scores = first.squeeze()
    if others or first.dtype.kind != "f" or not (scores.ndim == 1 or first.ndim == 2):
        return None
    classes = first.shape[-1] if first.ndim == 2 else scores.size
    ours, right = (np.reshape(each, (-1, classes)).argmax(axis=1) for each in (actual, expected))
    return float(np.mean(ours == right)) if classes > 1 else None


def _output_noise(actual: Array, expected: Array) -> float:
    if not expected.size:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    finite = np.isfinite(expected)  # A model may well answer minus infinity, as for a masked score.
    is_sound = np.isfinite(actual[finite]).all()
    if not is_sound or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    right = expected[finite].astype(np.float64)
    difference = _rms(actual[finite] - right)
    if not difference:
        return 0.0
    deviation, size = float(right.std()), _rms(right)
    scale = deviation if deviation > _CONSTANT * size else size
    return difference / scale if scale else np.inf


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum() / max(values.size, 1)))
