"""What every metric has in common: its samples, its results, and how certain a difference is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from scipy import special

from farm.errors import InputError
from farm.networks.network import Array
from farm.precision.samples import Feed

Outputs = Sequence[Array]
Interval = tuple[float, float]
GROUPS = 20  # into which samples are dealt for a jackknife
_UPPER = 0.975  # of a 95% interval


@dataclass(frozen=True)
class Example:
    """One sample of --data. A photo has a `size`: its width and height.

    `label` is a classifier's class, a mask of classes, a detector's boxes as COCO's annotations, or
    whatever an .npz file holds under that name.
    """

    file: Path
    feed: Feed
    label: Any = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Score:
    """One metric, for the library and for float32.

    With 95% confidence, `value - float32` on other data of the same kind is within `interval`.
    """

    metric: str
    value: float
    float32: float | None
    interval: Interval | None


class Metric(Protocol):
    """It sees each sample once, in order, and keeps only what its scores need."""

    def add(self, example: Example, ours: Outputs, exact: Outputs) -> None: ...

    def scores(self) -> list[Score]: ...

    @property
    def notices(self) -> Sequence[str]: ...


UserMetric = Callable[[Mapping[str, Array], Example], float]


class MeanOf:
    """The mean over the samples of a user's function."""

    notices = ()

    def __init__(self, function: UserMetric, output_names: Sequence[str]) -> None:
        self._function, self._names = function, output_names
        self._count, self._sums = 0, np.zeros(3)

    def add(self, example: Example, ours: Outputs, exact: Outputs) -> None:
        value = self._value(example, ours)
        float32 = value if exact is ours else self._value(example, exact)
        self._count += 1
        self._sums += value, float32, (value - float32) ** 2

    def scores(self) -> list[Score]:
        value, float32, square = (self._sums / self._count).tolist()
        freedom, interval = self._count - 1, None
        if freedom:
            variance = max(square - (value - float32) ** 2, 0) / freedom
            interval = _around(value - float32, variance, freedom)
        return [Score(getattr(self._function, "__name__", "metric"), value, float32, interval)]

    def _value(self, example: Example, outputs: Outputs) -> float:
        value = float(self._function(dict(zip(self._names, outputs, strict=True)), example))
        if not math.isfinite(value):
            raise InputError(f"The metric gives {value} for {example.file}. It must be finite.")
        return value


def share_interval(gained: int, lost: int, count: int) -> Interval:
    """For samples that are right or wrong, by Bonett and Price's rule for paired proportions.

    It keeps a width where no sample has changed, as a few samples prove little.
    """
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    return _around(up - down, (up + down - (up - down) ** 2) / (count + 2), math.inf)


def jackknifed(
    names: Sequence[str], count: int, values_without: Callable[[int], Array]
) -> list[Score]:
    """For metrics that are no mean over samples. Sample n is in the group n % GROUPS.

    `values_without` a group gives a row for the library and one for float32, a column a metric.
    """
    whole, groups = values_without(GROUPS), min(count, GROUPS)
    changes = [np.subtract(*values_without(group)) for group in range(groups) if groups > 1]
    variances = (groups - 1) * np.var(changes, axis=0) if changes else [math.nan] * len(names)
    return [
        Score(name, a, b, _around(a - b, variance, groups - 1) if variance >= 0 else None)
        for name, (a, b), variance in zip(names, whole.T.tolist(), variances, strict=True)
    ]


def _around(centre: float, variance: float, freedom: float) -> Interval:
    half = float(special.stdtrit(min(freedom, 1e9), _UPPER)) * math.sqrt(variance)
    return centre - half, centre + half
