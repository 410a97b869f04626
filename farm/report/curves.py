"""The points of the page's charts, as plain lists for JSON."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from farm.report.gathering import tallies_by_device
from farm.report.results import Regression
from farm.report.series import Series
from farm.store import history
from farm.store.database import Store

Point = tuple[float, float]
_DAY_SECONDS = 86_400
# A fall of the estimate by less than this is too small to see.
_VISIBLE_GAIN = 0.002


def tuning_curve(store: Store, series: Series) -> dict[str, Any]:
    """The sum of the tasks' best timings, and the whole model's, against seconds of tuning."""
    place = (series.model_number, series.scope_number)
    last_trial = {t.run: t.latest for t in sorted(series.tallies, key=lambda t: t.latest)}
    runs = [run for run in series.runs if (run.model, run.scope) == place and run.id in last_trial]
    if not runs:
        return {"kernels": _columns([]), "model": _columns([])}
    spans = [(run.started, max(run.started, run.finished or last_trial[run.id])) for run in runs]
    clock = TuningClock(spans)
    steps = [
        (count, _improvements(store, series.scope_number, task_id, until=spans[-1][1]))
        for task_id, count in history.task_counts(store.db, series.model_number)
    ]
    kernels = [(clock.elapsed(moment), 1e3 * seconds) for moment, seconds in estimates(steps)]
    searches = {run.id for run in runs}
    model = [(clock.elapsed(t.created), t.latency_ms) for t in series.timings if t.run in searches]
    if kernels:
        kernels.append((clock.elapsed(math.inf), kernels[-1][1]))
    return {"kernels": _columns(kernels), "model": _columns(model)}


class TuningClock:
    """A clock that runs only during runs.

    Turns a time of day into the seconds that had been spent in runs by then.
    """

    def __init__(self, spans: Sequence[Point]) -> None:
        self._spans = spans
        self._before = [0.0, *accumulate(end - start for start, end in spans)]

    def elapsed(self, moment: float) -> float:
        index = bisect_right(self._spans, (moment, math.inf)) - 1
        if index < 0:
            return 0.0
        start, end = self._spans[index]
        return self._before[index] + min(moment, end) - start


def estimates(tasks: Sequence[tuple[int, Sequence[Point]]]) -> list[Point]:
    """The weighted sum of best timings over time, from each task's count and improvements.

    A task counts with its first timing from the start, since that is its default's.
    """
    timed = [(count, steps) for count, steps in tasks if steps]
    if not timed:
        return []
    total = sum(count * steps[0][1] for count, steps in timed)
    points = [(min(steps[0][0] for _, steps in timed), total)]
    gains = sorted(
        (moment, count * (steps[index][1] - seconds))
        for count, steps in timed
        for index, (moment, seconds) in enumerate(steps[1:])
    )
    for number, (moment, gain) in enumerate(gains, 1):
        total -= gain
        if total < points[-1][1] * (1 - _VISIBLE_GAIN) or number == len(gains):
            points.append((moment, total))
    return points


def history_curve(series: Series, regressions: Mapping[str, Regression]) -> dict[str, Any]:
    marked = [timing for timing in series.nights if timing.run in regressions]
    return {
        **_columns([(round(t.created), t.latency_ms) for t in series.nights]),
        "default": [_rounded(timing.default_latency_ms) for timing in series.nights],
        "regressions": _columns([(round(t.created), t.latency_ms) for t in marked]),
    }


def temperature_curves(series: list[Series]) -> list[dict[str, Any]]:
    """Each device's highest temperature of each day."""
    curves = []
    for (name, _), tallies in tallies_by_device(series).items():
        days: dict[float, Point] = {}
        for tally in tallies:
            day = tally.latest // _DAY_SECONDS
            if tally.hottest is not None and (day not in days or tally.hottest > days[day][1]):
                days[day] = (round(tally.latest), tally.hottest)
        if days:
            curves.append({"name": name, **_columns(days.values())})
    return curves


def _improvements(store: Store, scope: int, task_id: str, until: float) -> list[Point]:
    steps: list[Point] = []
    after, below = -math.inf, math.inf
    while (step := history.improvement(store.db, scope, task_id, after, below)) and step[
        0
    ] <= until:
        steps.append(step)
        after, below = step
    return steps


def _columns(points: Collection[Point]) -> dict[str, list[float]]:
    return {"x": [round(x, 1) for x, _ in points], "y": [_rounded(y) for _, y in points]}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
