"""The whole model has the last word: selections are checked and timed in turn on one device."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.builds.builder import Built
from farm.compiler import accuracy
from farm.devices.status import DeviceStatus
from farm.host import limits
from farm.host.limits import Patience
from farm.measure.stand import Stand
from farm.models.model import Model
from farm.rpc.vm import RemoteModel

# Seconds for all rounds together, and for one sample.
DURATION, SAMPLE = 8.0, 0.01
ROUNDS = (3, 25)
# New configs must be faster by this much, or noise alone would replace the old ones.
MARGIN = 0.005


@dataclass(frozen=True)
class Showing:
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

    def beats(self, other: "Showing") -> bool:
        ratios = [
            ours / theirs for ours, theirs in zip(self.samples_ms, other.samples_ms, strict=True)
        ]
        return statistics.median(ratios) < 1 - MARGIN and self.latency_ms < other.latency_ms


@dataclass(frozen=True)
class Comparison:
    showings: Mapping[Path, Showing]
    reference_ms: float
    device: DeviceStatus


def champion(showings: Mapping[str, Showing]) -> str | None:
    """The first that is right, unless a later one is both right and faster."""
    best = None
    for name, showing in showings.items():
        if showing.is_right and (best is None or showing.beats(showings[best])):
            best = name
    return best


def compare(
    libraries: Sequence[Path],
    model: Model,
    reference: Built,
    patience: Patience,
    pass_timeout: float,
    stand: Stand,
) -> Comparison:
    session = stand.session
    stand.spoilt = True  # Only the session's end frees the weights.
    names = {library: session.upload_library(library) for library in libraries}
    remote, checks, guesses = {}, {}, {}
    for library, name in names.items():
        with stand.running(library):
            remote[library] = RemoteModel(
                session, session.load_library(name, library.stat().st_size)
            )
            run = functools.partial(remote[library].run, timeout=pass_timeout)
            checks[library] = accuracy.check_model(model, run)
            (guesses[library],) = remote[library].time(timeout=2 * pass_timeout)
    yardstick = stand.load(reference)

    # Each sample follows a pass to warm up, which brings that library's weights back.
    round_seconds = sum(seconds + max(seconds, SAMPLE) for seconds in guesses.values())
    samples: dict[Path, list[float]] = {library: [] for library in libraries}
    reference_samples = []
    for _ in range(limits.rounds_to_fill(DURATION, round_seconds, *ROUNDS)):
        reference_samples += yardstick.time(1, 1, patience.answer)
        for library, seconds in guesses.items():
            number = limits.calls_to_fill(SAMPLE, seconds)
            timeout = patience.for_kernel(number + 1, seconds, 0)
            with stand.running(library):
                samples[library] += remote[library].time(number=number, timeout=timeout)
    showings = {
        library: Showing(check.error, tuple(1e3 * s for s in samples[library]), check.problem)
        for library, check in checks.items()
    }
    return Comparison(showings, 1e3 * min(reference_samples), stand.device)
