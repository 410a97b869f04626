"""Times several ways of running a model in turn, so that drift treats them alike."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from farm.measure import disturbance, sampling
from farm.measure.disturbance import Patience
from farm.measure.sampling import Timer
from farm.rpc.session import RpcSession
from farm.search import ties

BUDGET_SECONDS = 10.0
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_RUNS_IN_A_TURN, _FEWEST_TURNS, _MOST_TURNS = 5, 3, 10


@dataclass(frozen=True)
class Latency:
    """Of single passes.

    `std_ms` is the sample standard deviation, and `cpu_ms` the CPU time of all threads together.
    """

    mean_ms: float
    median_ms: float
    std_ms: float
    p90_ms: float
    runs: int
    cpu_ms: float | None = None


@dataclass(frozen=True)
class Timings:
    """Each contender's latency, the median seconds of each of its turns, and every pass's."""

    latencies: Mapping[str, Latency]
    turns: Mapping[str, Sequence[float]]
    disturbed: bool
    samples: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def with_cpu_time(self, seconds: Mapping[str, Sequence[float]]) -> "Timings":
        """From that of a pass in each turn."""
        measured = {
            name: replace(self.latencies[name], cpu_ms=1e3 * statistics.median(each))
            for name, each in seconds.items()
            if each
        }
        return replace(self, latencies={**self.latencies, **measured})

    def speedup(self, name: str, baseline: str) -> float | None:
        """How many times as fast it is, or None if the difference is within the noise."""
        found = ties.ratio(self.turns[baseline], self.turns[name])
        return 1.0 if name == baseline else None if found.is_tie else found.median


def summarise(seconds: Sequence[float]) -> Latency:
    milliseconds = 1e3 * np.array(seconds)
    return Latency(
        mean_ms=float(milliseconds.mean()),
        median_ms=float(np.median(milliseconds)),
        std_ms=float(milliseconds.std(ddof=1)) if len(seconds) > 1 else 0.0,
        p90_ms=float(np.percentile(milliseconds, 90)),
        runs=len(seconds),
    )


def time_in_turn(
    timers: Mapping[str, Timer],
    runs: int | None,
    session: RpcSession,
    patience: Patience | None,
    seconds: float = BUDGET_SECONDS,
) -> Timings:
    """Each timer warms up before its passes. Without `runs`, they fill about `seconds`."""
    if runs is None:
        one_each = sum(timer(1)[0] for timer in timers.values())
        runs = sampling.rounds_to_fill(seconds, one_each, _FEWEST_RUNS, _MOST_RUNS)
    passes = max(1, min(_RUNS_IN_A_TURN, runs // _FEWEST_TURNS), math.ceil(runs / _MOST_TURNS))
    count = math.ceil(runs / passes)
    rounds = disturbance.take_rounds(
        lambda: {name: timer(passes) for name, timer in timers.items()},
        lambda turns: list(map(statistics.median, turns.values())),
        count,
        session,
        patience,
        is_settled=lambda kept: len(kept) >= count,
    )
    used = (rounds.kept[-count:] + rounds.dropped)[:count]
    samples = {name: [s for turns in used for s in turns[name]][:runs] for name in timers}
    return Timings(
        {name: summarise(each) for name, each in samples.items()},
        {name: [statistics.median(turns[name]) for turns in used] for name in timers},
        rounds.disturbed or len(rounds.kept) < count,
        samples,
    )
