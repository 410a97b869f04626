"""Times several ways of running a model in turn, so that drift treats them alike."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from farm.measure import sampling
from farm.measure.sampling import Timer
from farm.models import reference
from farm.models.model import Model
from farm.models.network import Network

_BUDGET_SECONDS = 10.0
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_RUNS_IN_A_TURN, _MOST_TURNS = 5, 10
_QUIET_SECONDS, _MOST_LOOKS = 0.05, 20


@dataclass(frozen=True)
class Latency:
    """Of single passes. `std_ms` is the sample standard deviation."""

    mean_ms: float
    median_ms: float
    std_ms: float
    p90_ms: float
    runs: int


def summarise(seconds: Sequence[float]) -> Latency:
    milliseconds = 1e3 * np.array(seconds)
    return Latency(
        mean_ms=float(milliseconds.mean()),
        median_ms=float(np.median(milliseconds)),
        std_ms=float(milliseconds.std(ddof=1)) if len(seconds) > 1 else 0.0,
        p90_ms=float(np.percentile(milliseconds, 90)),
        runs=len(seconds),
    )


def latencies(timers: Mapping[str, Timer], runs: int | None) -> dict[str, Latency]:
    """Each timer warms up before its passes. Without `runs`, they fill about ten seconds."""
    if runs is None:
        one_each = sum(timer(1)[0] for timer in timers.values())
        runs = sampling.rounds_to_fill(_BUDGET_SECONDS, one_each, _FEWEST_RUNS, _MOST_RUNS)
    samples = sampling.time_in_turn(timers, runs, max(_RUNS_IN_A_TURN, runs // _MOST_TURNS))
    return {name: summarise(seconds) for name, seconds in samples.items()}


def onnxruntime_timer(model: Model, threads: int, cpus: Collection[int]) -> Timer:
    """With all its optimisations, in this process, on the given cores."""
    with _on_cpus(cpus):  # Its threads stay where they are started.
        network = Network(model.graph, model.weights)
        session = reference.Session(network, reference.fastest_options(threads))
    feed = reference.sample_feed(model)

    def timer(passes: int) -> list[float]:
        seconds = []
        if threads > 1:
            _wait_for_quiet(cpus)
        with _on_cpus(cpus):
            for _ in range(1 + passes):
                start = time.perf_counter()
                session.run(feed)
                seconds.append(time.perf_counter() - start)
        return seconds[1:]

    return timer


def _wait_for_quiet(cpus: Collection[int]) -> None:
    """After its turn, the device's server spins for a while on the cores that this needs."""
    for _ in range(_MOST_LOOKS):
        loads = psutil.cpu_percent(_QUIET_SECONDS, percpu=True)
        if all(load < 50 for cpu, load in enumerate(loads) if cpu in cpus):
            return


@contextlib.contextmanager
def _on_cpus(cpus: Collection[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
