"""Times several ways of running a model in turn, so that drift treats them alike."""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from farm.frontend.model import Model
from farm.measure import disturbance, sampling
from farm.measure.disturbance import Patience
from farm.measure.sampling import Timer
from farm.networks import reference
from farm.networks.network import Network
from farm.rpc.session import RpcSession
from farm.search import ties

_BUDGET_SECONDS = 10.0
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_RUNS_IN_A_TURN, _FEWEST_TURNS, _MOST_TURNS = 5, 3, 10
_SPIN_SECONDS = 0.02


@dataclass(frozen=True)
class Latency:
    """Of single passes. `std_ms` is the sample standard deviation."""

    mean_ms: float
    median_ms: float
    std_ms: float
    p90_ms: float
    runs: int


@dataclass(frozen=True)
class Timings:
    """Each contender's latency, and the median seconds of each of its turns."""

    latencies: Mapping[str, Latency]
    turns: Mapping[str, Sequence[float]]
    disturbed: bool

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
    timers: Mapping[str, Timer], runs: int | None, session: RpcSession, patience: Patience | None
) -> Timings:
    """Each timer warms up before its passes. Without `runs`, they fill about ten seconds."""
    if runs is None:
        one_each = sum(timer(1)[0] for timer in timers.values())
        runs = sampling.rounds_to_fill(_BUDGET_SECONDS, one_each, _FEWEST_RUNS, _MOST_RUNS)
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
    return Timings(
        {name: summarise([s for turns in used for s in turns[name]][:runs]) for name in timers},
        {name: [statistics.median(turns[name]) for turns in used] for name in timers},
        rounds.disturbed or len(rounds.kept) < count,
    )


def onnxruntime_timer(model: Model, threads: int, cpus: Collection[int]) -> Timer:
    """With all its optimisations, in this process, on the given cores."""
    with _on_cpus(cpus):  # Its threads stay where they are started.
        network = Network(model.graph, model.weights)
        session = reference.Session(network, reference.fastest_options(threads))
    feed = model.sample.feed

    def timer(passes: int) -> list[float]:
        seconds = []
        if threads > 1:
            time.sleep(_SPIN_SECONDS)  # After its turn, the server's threads spin on these cores.
        with _on_cpus(cpus):
            for _ in range(1 + passes):
                start = time.perf_counter()
                session.run(feed)
                seconds.append(time.perf_counter() - start)
        return seconds[1:]

    return timer


@contextlib.contextmanager
def _on_cpus(cpus: Collection[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
