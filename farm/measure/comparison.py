"""The whole model has the last word: selections are checked and timed in turn on one device."""

import functools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.builds.builder import Built
from farm.devices.status import DeviceStatus
from farm.host.timeouts import Timeouts
from farm.measure import sampling
from farm.measure.runner import DeviceRunner
from farm.models.model import Model
from farm.precision.mixed import Verdict, check_model
from farm.rpc import vm
from farm.rpc.vm import RemoteModel

# Seconds for all rounds together, and for one sample.
DURATION, SAMPLE = 8.0, 0.01
ROUNDS = (3, 25)
# New configs must be faster by this much, or noise alone would replace the old ones.
MARGIN = 0.005
TRANSFER_LIMIT = 1800.0  # seconds to send the libraries
_PEAK = "peak kernel"


@dataclass(frozen=True)
class LibraryResult:
    """How one library did. The samples of all libraries line up by round."""

    error: float
    samples_ms: tuple[float, ...]
    problem: str | None = None
    noise: float | None = None
    top1_agreement: float | None = None
    footprint: vm.Footprint | None = None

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


def check(library: Path, model: Model, pass_timeout: float, runner: DeviceRunner) -> Verdict:
    session = runner.session
    runner.needs_new_session = True
    name = session.upload_library(library)
    with runner.running(library):
        remote = RemoteModel(session, session.load_library(name, library.stat().st_size))
        return check_model(model, functools.partial(remote.run, timeout=pass_timeout))


def compare(
    libraries: Mapping[Path, Model],
    peak_kernel: Built,
    timeouts: Timeouts,
    pass_timeout: float,
    runner: DeviceRunner,
) -> Comparison:
    session = runner.session
    runner.needs_new_session = True  # Only the session's end frees the weights.
    names = {library: session.upload_library(library) for library in libraries}
    remote, footprints, checks, guesses = {}, {}, {}, {}
    for library, name in names.items():
        with runner.running(library):
            remote[library], footprints[library] = vm.start(
                session,
                name,
                library.stat().st_size,
                libraries[library].sample_inputs,
                pass_timeout,
            )
            run = functools.partial(remote[library].run, timeout=pass_timeout)
            checks[library] = check_model(libraries[library], run)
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
        library: LibraryResult(
            samples_ms=tuple(1e3 * s for s in samples[library]),
            footprint=footprints[library],
            **vars(verdict),
        )
        for library, verdict in checks.items()
    }
    return Comparison(results, 1e3 * min(samples[_PEAK]), runner.device)
