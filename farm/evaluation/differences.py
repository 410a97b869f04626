"""How far a library's answers are from float32's, over any number of samples."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farm.evaluation.scores import Outputs
from farm.networks.network import Array
from farm.verify.compare import distance

_LISTED = 10
_CONSTANT = 1e-6  # a part whose deviation is this share of its RMS varies only by rounding


@dataclass(frozen=True)
class PartSums:
    """What the quantisation error of one part of an output needs, in a form that can be added.

    `spread` sums the squared deviations of float32's values from their `mean`, and `wrong` the
    squared differences. For integers it counts those that differ, and there is no `mean`.
    """

    count: int
    wrong: float
    mean: float | None = None
    spread: float = 0.0

    @staticmethod
    def of(ours: Array, exact: Array) -> "PartSums":
        if exact.dtype.kind != "f":
            return PartSums(exact.size, float(np.count_nonzero(ours != exact)))
        right = exact.astype(np.float64)
        with np.errstate(all="ignore"):
            gaps = ours - right
            wrong = float(np.einsum("i,i", gaps, gaps))
        if not math.isfinite(wrong):  # A model may well answer minus infinity.
            wrong, right = float(np.square(distance(ours, exact)).sum()), right[np.isfinite(right)]
        mean = float(right.sum()) / max(right.size, 1)
        right -= mean
        return PartSums(right.size, wrong, mean, float(np.einsum("i,i", right, right)))

    def __add__(self, other: "PartSums") -> "PartSums":
        count, wrong = self.count + other.count, self.wrong + other.wrong
        if self.mean is None or other.mean is None:
            return PartSums(count, wrong)
        step, share = other.mean - self.mean, other.count / max(count, 1)
        spread = self.spread + other.spread + step**2 * self.count * share
        return PartSums(count, wrong, self.mean + step * share, spread)

    @property
    def error(self) -> float:
        if self.mean is None or not self.wrong:
            return self.wrong / max(self.count, 1)
        size = self.spread + self.count * self.mean**2
        scale = self.spread if self.spread > _CONSTANT**2 * size else size
        return math.sqrt(self.wrong / scale) if scale else math.inf


Sums = dict[tuple[int, int], PartSums]  # by output and part


@dataclass(frozen=True)
class Change:
    """How one sample's answer differs from float32's. `noise` is its own quantisation error."""

    sample: Path
    noise: float
    agreement: float | None
    cosine: float | None


def part_sums(ours: Outputs, exact: Outputs, parts: Sequence[Array]) -> Sums:
    sums = {}
    for at, (a, b) in enumerate(zip(ours, exact, strict=True)):
        if a.shape != b.shape:
            sums[at, -1] = PartSums(1, math.inf)
        elif not parts:
            sums[at, 0] = PartSums.of(a.ravel(), b.ravel())
        else:
            for number in np.flatnonzero(np.bincount(parts[at].ravel())).tolist():
                sums[at, number] = PartSums.of(a[parts[at] == number], b[parts[at] == number])
    return sums


def worst_error(sums: Sums) -> float:
    return max((each.error for each in sums.values()), default=0.0)


def cosine(ours: Array, exact: Array) -> float | None:
    if ours.shape != exact.shape or exact.dtype.kind != "f":
        return None
    a, b = (np.ravel(each).astype(np.float64) for each in (ours, exact))
    with np.errstate(all="ignore"):
        value = float(np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b)))
    return min(value, 1.0) if math.isfinite(value) else float(np.array_equal(a, b))


class Differences:
    """Totals over the samples that were compared, and those that changed most."""

    def __init__(self) -> None:
        self.count = 0
        self.most_changed: list[Change] = []
        self._sums: Sums = {}
        self._agreements, self._cosines = np.zeros(2), np.zeros(2)  # a sum and a count

    def add(self, change: Change, sums: Sums) -> None:
        self.count += 1
        for part, each in sums.items():
            self._sums[part] = self._sums[part] + each if part in self._sums else each
        for total, value in ((self._agreements, change.agreement), (self._cosines, change.cosine)):
            total += (value or 0, value is not None)
        if change.noise:
            changes = [*self.most_changed, change]
            self.most_changed = heapq.nlargest(_LISTED, changes, key=lambda each: each.noise)

    @property
    def noise(self) -> float:
        return worst_error(self._sums)

    @property
    def agreement(self) -> float | None:
        return _mean(self._agreements)

    @property
    def cosine(self) -> float | None:
        return _mean(self._cosines)


def _mean(total: Array) -> float | None:
    return float(total[0] / total[1]) if total[1] else None
