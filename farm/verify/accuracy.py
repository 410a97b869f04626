"""Whether an answer is right: close to ONNX Runtime's, or else close enough to the exact one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from farm.ir.strides import Array

if TYPE_CHECKING:
    from farm.verify.exact import Exact
    from farm.verify.samples import Sample

# Of an output's range. A kernel's is tighter, since the errors of a model's kernels add up.
MODEL_LIMIT, KERNEL_LIMIT = 1e-4, 4e-5
HALF_LIMIT = 4e-3  # for sums whose runs may be taken in float16
# An answer may be this many times as far from the exact one as ONNX Runtime's, or a disturbed one.
_RUNTIME_MARGIN, _NOISE_MARGIN = 2, 4
# And a quantised one this many times as far from ONNX Runtime's as near ties can take it.
_TIE_MARGIN = 2
_MOST_REPLACED = 0.5  # of the rows of an output, by close calls
_PUSHED_RUNS = (2, 6, 16)  # More are made only while the answer is in doubt.
# Rounding moves a stable output by a few last places of its type at most. An unstable one's answer
# is wrong all the same if it is this many times as far off as a disturbed run.
_LAST_PLACES, _UNSTABLE_REACH = 10, 100
_MOST_MILDER = 3  # inputs that are tried in place of one on which the model is unstable

Run = Callable[[Sequence[Array]], Sequence[Array]]


class Checkable(Protocol):
    """What the check needs of a model."""

    @property
    def samples(self) -> Sequence[Sample]: ...

    @property
    def has_float16_products(self) -> bool: ...


@dataclass(frozen=True)
class Agreement:
    """How an answer compares with the right one. A `problem` reads on from "the model".

    `error` is the largest difference, over the range of the right values.
    """

    error: float
    problem: str | None = None


@dataclass(frozen=True)
class Expected:
    """The right `values` of a tensor, and how far from each an answer may be.

    `noise` is how far it may be from them all together, as `_noise` measures it.
    """

    values: Array
    slack: Array
    noise: float = np.inf

    @staticmethod
    def near(values: Array, limit: float) -> Expected:
        """Within `limit` of the range, or the last place of a coarser type. Integers are equal."""
        if values.dtype.kind != "f":
            return Expected(values, np.zeros(()))
        slack, precision = np.asarray(limit * _range(values)), np.finfo(values.dtype)
        if precision.eps > limit:
            places = precision.eps * _finite(values, np.abs(values))
            slack = np.maximum(slack, np.maximum(places, precision.smallest_subnormal))
        return Expected(values, slack)

    @staticmethod
    def around(exact: Exact | None, runtime: Array, limit: float) -> Expected:
        """Also allows for ONNX Runtime's own error, and for what rounding does to the value."""
        near = Expected.near(runtime, limit)
        if exact is None or exact.values.shape != runtime.shape:
            return near
        noises = [_distance(other, exact.values) for other in exact.disturbed]
        noise, drift = np.maximum(*noises), _distance(runtime, exact.values)
        # A tie in one place excuses nothing in another, unless later nodes have spread it.
        if exact.ties is not exact.ties.IN_PLACE:
            noise, drift = noise + max(map(_typical, noises)), np.maximum(drift, _typical(drift))
        slack = np.maximum(_NOISE_MARGIN * noise, _RUNTIME_MARGIN * drift)
        if exact.ties is exact.ties.IN_PLACE and np.maximum(noise, drift).max(initial=0) <= 1:
            slack = np.maximum(noise, drift)  # A tie is worth one step, and no more.
        return Expected(exact.values, np.maximum(near.slack, slack))

    @staticmethod
    def amid(pushed: Sequence[Array], runtime: Array, limit: float, is_spread: bool) -> Expected:
        """Also allows for what near ties do to the value, as they did in the `pushed` runs."""
        near = Expected.near(runtime, limit)
        moved = np.max([_distance(other, runtime) for other in pushed], axis=0)
        if not is_spread:
            return Expected(runtime, near.slack + moved)
        noise = _TIE_MARGIN * max(_noise(other, runtime) for other in pushed)
        slack = near.slack + _TIE_MARGIN * _finite(moved, moved).max(initial=0)
        if _is_choice(runtime):
            return Expected(runtime, np.asarray(np.inf if noise else 0), noise)
        return Expected(runtime, slack, noise + _typical(near.slack))

    def slack_around(self, other: Array) -> Array:
        """How far from another answer a right one may be."""
        return np.asarray(self.slack + _distance(other, self.values))

    def check(self, actual: Array) -> Agreement:
        if actual.shape != self.values.shape:
            return Agreement(1.0, f"gives the shape {actual.shape} and not {self.values.shape}")
        distance = _distance(actual, self.values)
        error = float(_finite(distance, distance).max(initial=0)) / _range(self.values)
        wrong = np.where(distance > self.slack, distance, 0)
        if not wrong.any():
            if self.noise == np.inf or (noise := _noise(actual, self.values)) <= self.noise:
                return Agreement(error)
            return Agreement(
                error, f"is off by {noise:.2g} on the whole, where ties explain {self.noise:.2g}"
            )
        worst = np.unravel_index(wrong.argmax(), wrong.shape)
        example = f"{actual[worst]:.7g} where {self.values[worst]:.7g} is right"
        count = f"{np.count_nonzero(wrong):,} of {wrong.size:,} values are wrong"
        if np.isinf(wrong[worst]):
            return Agreement(max(error, 1.0), f"gives {example} ({count})")
        share = wrong[worst] / _range(self.values)
        return Agreement(
            error, f"is off by {share:.2g} of its output's range: it gives {example} ({count})"
        )


@dataclass(frozen=True)
class Rows(Expected):
    """The right rows in any order. Close calls may replace the share `noise` of them."""

    limit: float = MODEL_LIMIT

    @staticmethod
    def shuffled(shaken: Sequence[Array], runtime: Array, limit: float) -> Rows:
        moved = max(_unmatched(other, runtime, limit) for other in shaken)
        one_row = 1 / max(len(_rows(runtime)), 1)
        allowed = min(_TIE_MARGIN * (moved + one_row), _MOST_REPLACED)
        return Rows(runtime, np.asarray(np.inf), allowed, limit)

    def check(self, actual: Array) -> Agreement:
        share = _unmatched(actual, self.values, self.limit)
        if share <= self.noise:
            return Agreement(share)
        return Agreement(
            share, f"gives {share:.0%} other rows, where close calls explain {self.noise:.0%}"
        )


def _rows(values: Array) -> Array:
    """A list of single numbers has a row for each."""
    is_list = values.ndim < 2 or 1 in (values.shape[-2], max(values.shape[-1], 1))
    return np.asarray(np.nan_to_num(values.reshape(-1, 1 if is_list else values.shape[-1])), float)


def _unmatched(actual: Array, expected: Array, limit: float) -> float:
    """The larger share of either's rows that the other lacks."""
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    ours, theirs = _rows(actual), _rows(expected)
    if not (ours.size and theirs.size) or ours.shape[1] != theirs.shape[1]:
        return float(ours.size != theirs.size)
    slack = float(Expected.near(expected, limit).slack.max())
    gaps = (KDTree(a).query(b, p=np.inf)[0] for a, b in ((ours, theirs), (theirs, ours)))
    return max(float(np.mean(gap > slack)) for gap in gaps)


def check_outputs(actual: Sequence[Array], expected: Sequence[Expected]) -> Agreement:
    if len(actual) != len(expected):
        return Agreement(1.0, f"gives {len(actual)} outputs and not {len(expected)}")
    return _worst([right.check(array) for array, right in zip(actual, expected, strict=True)])


def check_sample(sample: Sample, outputs: Sequence[Array], limit: float) -> Agreement:
    if len(outputs) != len(sample.outputs):
        return Agreement(1.0, f"gives {len(outputs)} outputs and not {len(sample.outputs)}")
    return _worst([_check_output(sample, at, actual, limit) for at, actual in enumerate(outputs)])


def _check_output(sample: Sample, number: int, actual: Array, limit: float) -> Agreement:
    for expected in _expectations(sample, number, limit):
        if not (agreement := expected.check(actual)).problem:
            break
    return agreement


def expected_of(sample: Sample, limit: float) -> list[Expected]:
    """The last word on each output."""
    return [[*_expectations(sample, number, limit)][-1] for number in range(len(sample.outputs))]


def _expectations(sample: Sample, number: int, limit: float) -> Iterator[Expected]:
    """Of one output. Each is slower to work out than the last, so only doubt leads to it."""
    runtime = sample.outputs[number]
    yield Expected.near(runtime, limit)
    for count in _PUSHED_RUNS if sample.is_quantised else ():
        pushed = [outputs[number] for outputs in sample.pushed_outputs(count)]
        yield Expected.amid(pushed, runtime, limit, sample.is_spread[number])
    if sample.has_close_calls[number]:
        yield Rows.shuffled([each[number] for each in sample.shaken_outputs], runtime, limit)
    elif not sample.is_spread[number]:
        yield Expected.around(sample.exact_outputs[number], runtime, limit)


def model_limit(model: Checkable) -> float:
    """ONNX Runtime sums float16 products in float32, which a device need not."""
    return HALF_LIMIT if model.has_float16_products else MODEL_LIMIT


def check_model(model: Checkable, run: Run) -> Agreement:
    """Judges what `run` makes of each of the model's samples. A right model's error is its first's.

    The others may be inputs on which it is unstable, so that their errors mean little.
    """
    return deciding_sample(model, run)[1]


def deciding_sample(model: Checkable, run: Run) -> tuple[Sample, Agreement]:
    """The first sample on which `run` is wrong, or else the model's first."""
    limit, right = model_limit(model), []
    for sample in model.samples:
        for tried in _ever_milder(sample):
            outputs = run(tried.inputs)
            agreement = check_sample(tried, outputs, limit)
            if not agreement.problem:
                right.append((tried, agreement))
                break
            is_unstable = _is_instability(tried, outputs, limit)
            if tried is model.samples[0] or not is_unstable:
                advice = ", where it is unstable (--input gives real data)" * is_unstable
                problem = f"{agreement.problem}, on {tried.kind} input{advice}"
                return tried, replace(agreement, problem=problem)
    return right[0]


def _ever_milder(sample: Sample) -> Iterator[Sample]:
    """Each is made only once the last has decided nothing."""
    yield sample
    for _ in range(_MOST_MILDER):
        if not sample.milder:
            return
        yield (sample := sample.milder)


def _is_instability(sample: Sample, outputs: Sequence[Array], limit: float) -> bool:
    """Whether each wrong output is one that errors as small as rounding's move about as far.

    A few disturbed runs then say too little about single values, so the input decides nothing.
    """
    if not sample.is_made_up or len(outputs) != len(sample.outputs):
        return False
    for number, actual in enumerate(outputs):
        if not _check_output(sample, number, actual, limit).problem:
            continue
        exact = None if sample.is_spread[number] else sample.exact_outputs[number]
        if exact is None or actual.dtype.kind != "f" or exact.ties is exact.ties.IN_PLACE:
            return False
        moved = max(relative_error(other, exact.values) for other in exact.disturbed)
        is_stable = moved <= max(limit, _LAST_PLACES * float(np.finfo(actual.dtype).eps))
        if is_stable or relative_error(actual, exact.values) >= _UNSTABLE_REACH * moved:
            return False
    return True


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, over the range of what was expected; infinite for a stray NaN."""
    if actual.shape != expected.shape:
        return np.inf
    return float(_distance(actual, expected).max(initial=0)) / _range(expected)


def _worst(agreements: Sequence[Agreement]) -> Agreement:
    return max(agreements, key=lambda each: (each.problem is not None, each.error))


def _distance(actual: Array, expected: Array) -> Array:
    """0 between equal infinities and between NaNs, and infinite between those and anything else."""
    with np.errstate(all="ignore"):
        gap = np.abs(np.subtract(actual, expected, dtype=np.float64))
    if expected.dtype.kind != "f":  # Large integers can differ by less than float64 resolves.
        return np.asarray(np.maximum(gap, actual != expected))
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def _is_choice(values: Array) -> bool:
    """Classes, indices and flags, of which no two are nearer than any others. Codes are shorter."""
    return values.dtype.kind == "b" or (values.dtype.kind != "f" and values.itemsize > 4)


def _noise(actual: Array, expected: Array) -> float:
    """The root mean square of the differences, or the share of choices that differ."""
    distance = _distance(actual, expected)
    return float(np.mean(distance > 0)) if _is_choice(expected) else _typical(distance)


def _typical(distance: Array) -> float:
    """The root mean square of the finite ones."""
    return float(np.linalg.norm(_finite(distance, distance).ravel()) / max(distance.size, 1) ** 0.5)


def _range(values: Array) -> float:
    """It is taken to include zero, so that a single value has one."""
    finite = _finite(values, values)
    return float(finite.max(initial=0)) - float(finite.min(initial=0)) or 1.0


def _finite(values: Array, kept: Array) -> Array:
    return np.where(np.isfinite(values), kept, 0)
