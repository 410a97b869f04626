"""The whole model has the last word: selections are checked and timed in turn on one device."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.builds.builder import Built
from farm.compiler import accuracy
from farm.devices.status import DeviceStatus
from farm.host.timeouts import Timeouts
from farm.measure import sampling
from farm.measure.runner import DeviceRunner
from farm.models.model import Model
from farm.rpc.vm import RemoteModel

# Seconds for all rounds together, and for one sample.
DURATION, SAMPLE = 8.0, 0.01
ROUNDS = (3, 25)
# New configs must be faster by this much, or noise alone would replace the old ones.
MARGIN = 0.005
_PEAK = "peak kernel"


@dataclass(frozen=True)
class LibraryResult:
    """How one library did. The samples of all libraries line up by round."""

    error: float
    samples_ms: tuple[float, ...]
    problem: str | None = None

    @property
    def latency_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def is_right(self) -> bool:
        return self.problem is None

    def beats(self, other: "LibraryResult") -> bool:
        ratios = [
            ours / theirs for ours, theirs in zip(self.samples_ms, other.samples_ms, strict=True)
        ]
        return statistics.median(ratios) < 1 - MARGIN and self.latency_ms < other.latency_ms


@dataclass(frozen=True)
class Comparison:
    """How some libraries, and the peak kernel between them, did on one device."""

    results: Mapping[Path, LibraryResult]
    peak_kernel_ms: float
    device: DeviceStatus


def choose_winner(results: Mapping[str, LibraryResult]) -> str | None:
    """The first that is right, unless a later one is both right and faster."""
    best = None
    for name, result in results.items():
        if result.is_right and (best is None or result.beats(results[best])):
            best = name
    return best


def compare(
    libraries: Sequence[Path],
    model: Model,
    peak_kernel: Built,
    timeouts: Timeouts,
    pass_timeout: float,
    runner: DeviceRunner,
) -> Comparison:
    session = runner.session
    runner.needs_new_session = True  # Only the session's end frees the weights.
    names = {library: session.upload_library(library) for library in libraries}
    remote, checks, guesses = {}, {}, {}
    for library, name in names.items():
        with runner.running(library):
            remote[library] = RemoteModel(
                session, session.load_library(name, library.stat().st_size)
            )
            run = functools.partial(remote[library].run, timeout=pass_timeout)
            checks[library] = accuracy.check_model(model, run)
            (guesses[library],) = remote[library].time(timeout=2 * pass_timeout)
    peak = runner.load(peak_kernel)

    def time_library(library: Path, repeat: int) -> list[float]:
        number = sampling.calls_to_fill(SAMPLE, guesses[library])
        timeout = timeouts.for_kernel(1 + number * repeat, guesses[library], 0)
        with runner.running(library):
            return remote[library].time(number=number, repeat=repeat, timeout=timeout)

    timers: dict[Path | str, sampling.Timer] = {
        _PEAK: lambda repeat: peak.time(1, repeat, timeouts.answer),
        **{library: functools.partial(time_library, library) for library in libraries},
    }
    # Each sample follows a pass to warm up, which brings that library's weights back.
    round_seconds = sum(seconds + max(seconds, SAMPLE) for seconds in guesses.values())
    rounds = sampling.rounds_to_fill(DURATION, round_seconds, *ROUNDS)
    samples = sampling.time_in_turn(timers, rounds)
    results = {
        library: LibraryResult(check.error, tuple(1e3 * s for s in samples[library]), check.problem)
        for library, check in checks.items()
    }
    return Comparison(results, 1e3 * min(samples[_PEAK]), runner.device)
