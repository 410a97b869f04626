"""How much an untried config may gain, given the cost model and the task's own timings.

The cost model is refitted only now and then, and gives no uncertainty. A small Gaussian process
over its errors takes in each timing at once, and keeps the search from spending trials on near
copies of configs that were tried or are being tried.
"""

import math
from dataclasses import dataclass

import numpy as np

from farm.search.spaces import Floats, Indices

# Standard deviations, in log seconds, of the parts of the cost model's error.
TASK = 3.0
TEMPLATE = 0.12
SINGLE_KNOBS = 0.05
KNOBS_TOGETHER = 0.04
NOISE = 0.03
# How fast the correlation falls with the distance between two values of a knob.
DECAY = 2.0
# Errors are clipped, so that one failed or disturbed timing doesn't rule out all similar configs.
MAX_ERROR = 0.7


@dataclass(frozen=True)
class Points:
    """Configs of one task: their templates, knob coordinates and predicted log seconds."""

    template: Indices
    knobs: Floats
    predicted: Floats


def expected_gains(candidates: Points, tried: Points, log_seconds: Floats) -> Floats:
    """Each candidate's expected saving, as a share of the best time so far.

    `log_seconds` belongs to the first of `tried`; the rest are still being timed.
    """
    timed = len(log_seconds)
    among = _covariance(tried, tried) + NOISE**2 * np.eye(len(tried.predicted))
    across = _covariance(candidates, tried)

    pull = np.linalg.solve(among[:timed, :timed], _errors(log_seconds, tried.predicted[:timed]))
    noiseless = among[:, :timed] - NOISE**2 * np.eye(len(among), timed)
    best = (tried.predicted + noiseless @ pull).min()
    advantage = best - candidates.predicted - across[:, :timed] @ pull

    prior = TASK**2 + TEMPLATE**2 + SINGLE_KNOBS**2 + KNOBS_TOGETHER**2
    explained = ((across @ np.linalg.inv(among)) * across).sum(axis=1)
    deviation = np.sqrt(np.maximum(prior - explained, 1e-6))
    # The mean of max(0, x) for a normal x, with a logistic curve standing in for the normal one.
    scale = deviation * math.sqrt(3) / math.pi
    gains: Floats = scale * np.logaddexp(0.0, advantage / scale)
    return gains


def _errors(log_seconds: Floats, predicted: Floats) -> Floats:
    """The cost model's errors, relative to that on the fastest config. A failure is infinite."""
    if not np.isfinite(log_seconds).any():
        return np.zeros(len(log_seconds))
    errors = log_seconds - predicted
    bounded: Floats = np.minimum(errors - errors[log_seconds.argmin()], MAX_ERROR)
    return bounded


def _covariance(first: Points, second: Points) -> Floats:
    single = np.zeros((len(first.knobs), len(second.knobs)))
    together = np.ones_like(single)
    for ours, theirs in zip(first.knobs.T, second.knobs.T, strict=True):
        likeness = np.exp(-DECAY * np.abs(ours[:, None] - theirs))
        single += 1.0 - likeness
        together *= 0.5 + 0.5 * likeness
    single = 1.0 - single / max(first.knobs.shape[1], 1)
    shared = TEMPLATE**2 + SINGLE_KNOBS**2 * single + KNOBS_TOGETHER**2 * together
    covariance: Floats = TASK**2 + (first.template[:, None] == second.template) * shared
    return covariance
