"""Runs a model without pause, to show how far the device slows as it warms up."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from farm.errors import InputError
from farm.measure import sampling
from farm.measure.sampling import Timer

MOST_SECONDS = 3600.0
# The passes go to the device in about this many batches, of at most this many passes each.
_BATCHES, _MOST_PASSES = 100, 10_000


@dataclass(frozen=True)
class Sustained:
    """The median latency in the first and the last tenth of a run that had no pause.

    The temperatures are the latest readings as those tenths ended, or None without a sensor.
    """

    seconds: float
    runs: int
    first_ms: float
    last_ms: float
    first_celsius: float | None = None
    last_celsius: float | None = None

    def describe(self) -> str:
        from farm.report.words import change, degrees, figure

        first, last = (
            f"{figure(ms)} ms" + ("" if celsius is None else f" at {degrees(celsius)}")
            for ms, celsius in (
                (self.first_ms, self.first_celsius),
                (self.last_ms, self.last_celsius),
            )
        )
        return (
            f"Over {self.seconds:.0f} s without pause, the first tenth took {first} and the last "
            f"{last} ({change(self.last_ms / self.first_ms - 1)})."
        )


def check_duration(seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds <= MOST_SECONDS:
        raise InputError(f"--sustain must be above zero and at most an hour, not {seconds:g} s.")


def sustain(timer: Timer, seconds: float, temperature: Callable[[], float | None]) -> Sustained:
    """Call it within one lease: the farm lets a device cool only between leases."""
    first: list[float] = []
    last: list[float] = []
    started, passes, runs, first_celsius = time.monotonic(), 1, 0, None
    while not last or time.monotonic() - started < seconds:
        samples = timer(passes)
        latency, share = (
            max(statistics.median(samples), 1e-9),
            (time.monotonic() - started) / seconds,
        )
        if share <= 0.1 or not first:
            first.append(latency)
            first_celsius = temperature()
        elif share >= 0.9:
            last.append(latency)
        runs += passes
        passes = sampling.rounds_to_fill(seconds / _BATCHES, latency, 1, _MOST_PASSES)
    return Sustained(
        time.monotonic() - started,
        runs,
        1e3 * statistics.median(first),
        1e3 * statistics.median(last),
        first_celsius,
        temperature(),
    )
