"""The rules of `farm check`: whether a model's figures are within a release's limits."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from farm.errors import InputError
from farm.search import ties

MAX_GROWTH, MAX_ACCURACY_DROP = 0.1, 0.01
# A model that gives one value for everything has a change of 1 or more, and an unrelated one 1.4.
MAX_CHANGE = 0.9
# Size and memory may always grow by this many megabytes, so that a small model may change configs.
FREE_MEGABYTES = 1.0
# Where a library's memory lies can slow it for a whole session, so a miss is timed in several.
FEWEST_SESSIONS, MOST_SESSIONS = 2, 3
_ROUNDING = 1e-9
_SHARES = ("min_accuracy", "max_accuracy_drop")
_SLOWDOWN, _CHANGE = "latency over baseline", "change of answers"

Status = Literal["passed", "missed", "skipped"]


@dataclass(frozen=True)
class Limits:
    """What a model is held to. The last three are against a baseline, and have defaults."""

    max_latency_ms: float | None = None
    max_size_mb: float | None = None
    max_memory_mb: float | None = None
    tolerance: float | None = None
    min_accuracy: float | None = None
    max_growth: float | None = None
    max_accuracy_drop: float | None = None
    max_change: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{flag} must be a number of 0 or more, not {value}.")
            if name in _SHARES and value is not None and value > 1:
                raise InputError(f"{flag} is a share from 0 to 1, like 0.75, not {value:g}.")
        if self.max_accuracy_drop == 1:
            raise InputError("--max-accuracy-drop 1 would allow any accuracy. One point is 0.01.")

    @property
    def factor(self) -> float:
        """How many times the baseline's latency, size and memory the model may have."""
        return 1 + _or_else(self.max_growth, MAX_GROWTH)


@dataclass(frozen=True)
class Figures:
    """What was found of one library. `noise` is its quantisation error.

    That is on `samples` of the user's data, if any, and must then be within its mix's `tolerance`.
    """

    size_bytes: int
    planned_bytes: int
    noise: float = 0.0
    measured_bytes: int | None = None
    tolerance: float | None = None
    samples: int = 0
    metric: str | None = None
    accuracy: float | None = None

    @property
    def memory_bytes(self) -> int:
        return self.planned_bytes if self.measured_bytes is None else self.measured_bytes


@dataclass(frozen=True)
class Turns:
    """The milliseconds of a pass in each turn of one session, which line up by round."""

    model: Sequence[float]
    baseline: Sequence[float] = ()


@dataclass(frozen=True)
class Verdict:
    """How one figure stands against its limit. `value` is None if it is skipped or infinite.

    `note` says how it was found, or why it was skipped.
    """

    subject: str
    status: Status
    value: float | None = None
    limit: float | None = None
    unit: str = ""
    note: str = ""
    is_minimum: bool = False


def judge(
    limits: Limits,
    ours: Figures,
    baseline: Figures | None,
    sessions: Sequence[Turns],
    sustained_ms: float | None = None,
) -> Iterator[Verdict]:
    if limits.max_latency_ms is not None:
        yield at_most("latency", latency_ms(sessions), limits.max_latency_ms, "ms", "median")
        if sustained_ms is not None:
            note = "median of the last tenth"
            yield at_most("sustained latency", sustained_ms, limits.max_latency_ms, "ms", note)
    if limits.max_size_mb is not None:
        yield at_most("size", ours.size_bytes / 1e6, limits.max_size_mb, "MB")
    if limits.max_memory_mb is not None:
        note = "estimated" if ours.measured_bytes is None else "measured"
        yield at_most("memory", ours.memory_bytes / 1e6, limits.max_memory_mb, "MB", note)
    on_data = f"on {ours.samples:,} samples" if ours.samples else ""
    if (tolerance := ours.tolerance if limits.tolerance is None else limits.tolerance) is not None:
        yield at_most("quantisation error", ours.noise, tolerance, note=on_data)
    if limits.min_accuracy is not None:
        note = f"{ours.metric} {on_data}"
        yield _at_least("accuracy", ours.accuracy or 0.0, limits.min_accuracy, note)
    if baseline:
        yield judge_slowdown(sessions, limits)
        yield _grown("size", ours.size_bytes, baseline.size_bytes, limits)
        yield _grown("estimated memory", ours.planned_bytes, baseline.planned_bytes, limits)
        if ours.accuracy is not None:
            subject = "accuracy beside baseline"
            if baseline.accuracy is None:
                yield Verdict(subject, "skipped", note="the labels don't suit the baseline")
                return
            least = max(
                baseline.accuracy - _or_else(limits.max_accuracy_drop, MAX_ACCURACY_DROP), 0
            )
            note = f"it was {baseline.accuracy:.3g}"
            yield _at_least(subject, ours.accuracy, least, note)


def judge_change(change: float | None, limits: Limits, samples: int) -> Verdict:
    """`samples` counts the real inputs that it was found on."""
    if change is None:
        return Verdict(_CHANGE, "skipped", note="the baseline has other inputs or outputs")
    limit = _or_else(limits.max_change, MAX_CHANGE)
    note = f"on {samples:,} samples" if samples else "on one input"
    if change > limit and limits.max_change is None:
        note += ". If the new weights are good, show it with labelled --data, or raise --max-change"
    return at_most(_CHANGE, change, limit, note=note)


def judge_slowdown(sessions: Sequence[Turns], limits: Limits) -> Verdict:
    """A miss must be over the limit, and slower than the baseline by more than the noise."""
    if not sessions:
        return Verdict(_SLOWDOWN, "skipped", note="it takes a real device")
    found = slowdown(sessions)
    is_slower = found.median > limits.factor and found.low > 1
    note = f"{max(found.low, 0):.2f} to {found.high:.2f} within the noise"
    return Verdict(_SLOWDOWN, _status(not is_slower), found.median, limits.factor, "x", note)


def needs_another_session(sessions: Sequence[Turns], limits: Limits) -> bool:
    """While a limit on time may be missed, and that is in doubt or was seen only once."""
    if len(sessions) >= MOST_SESSIONS:
        return False
    if limits.max_latency_ms is not None and latency_ms(sessions) > limits.max_latency_ms:
        return True
    if not sessions[0].baseline:
        return False
    found = slowdown(sessions)
    is_confirmed = len(sessions) >= FEWEST_SESSIONS and found.low > limits.factor
    return found.high > limits.factor and not is_confirmed


def latency_ms(sessions: Sequence[Turns]) -> float:
    """The median of the best session, since other work only ever adds time."""
    return min(statistics.median(each.model) for each in sessions)


def slowdown(sessions: Sequence[Turns]) -> ties.Ratio:
    """The model's time over the baseline's, in the rounds of all sessions."""
    ours = [ms for each in sessions for ms in each.model]
    return ties.ratio(ours, [ms for each in sessions for ms in each.baseline])


def at_most(subject: str, value: float, limit: float, unit: str = "", note: str = "") -> Verdict:
    status = _status(value <= limit + _ROUNDING)
    return Verdict(subject, status, value if math.isfinite(value) else None, limit, unit, note)


def _at_least(subject: str, value: float, limit: float, note: str) -> Verdict:
    return Verdict(subject, _status(value >= limit - _ROUNDING), value, limit, "", note, True)


def _grown(subject: str, size: int, before: int, limits: Limits) -> Verdict:
    limit = max(before / 1e6 * limits.factor, before / 1e6 + FREE_MEGABYTES)
    note = f"it was {before / 1e6:.3g} MB"
    return at_most(f"{subject} beside baseline", size / 1e6, limit, "MB", note)


def _status(is_within: bool) -> Status:
    return "passed" if is_within else "missed"


def _or_else(given: float | None, default: float) -> float:
    return default if given is None else given
