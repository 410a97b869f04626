"""How `farm compare` shares its time among the ways to run a model, and which it recommends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from farm.ir.target import DEFAULT_BACKEND
from farm.records.ways import FARM, Way, WayTiming
from farm.search.ties import MISSABLE_GAIN

# How many times as fast tuning may make default configs. A GPU's are the rougher guess.
CPU_GAIN, ACCELERATOR_GAIN = 1.5, 3.0
TIE = 1 + MISSABLE_GAIN
USUAL_SECONDS = 240.0  # for each class


@dataclass(frozen=True)
class Standing:
    """Where a way stands after a timing.

    `tunings` counts how often it has been tuned. It `needs_tuning` if `farm build` could not
    otherwise make it again: only a tuning stores the precisions that samples gave.
    """

    timing: WayTiming
    tunings: int = 0
    can_gain: bool = True
    needs_tuning: bool = False

    @property
    def most_gain(self) -> float:
        way = self.timing.way
        if way.runtime != FARM or not self.can_gain:
            return 1.0
        untuned = CPU_GAIN if way.backend == DEFAULT_BACKEND else ACCELERATOR_GAIN
        return math.pow(untuned, 0.5**self.tunings)

    @property
    def latency_ms(self) -> float:
        return self.timing.latency_ms or math.inf


class Contest(Protocol):
    """The ways of one device class, with the means to time and tune them."""

    @property
    def seconds_left(self) -> float: ...

    @property
    def shortest_tuning(self) -> float:
        """Seconds, below which a tuning is all overhead."""

    def time(self) -> Sequence[Standing]:
        """Times the ways in turn, and gives those that work."""

    def tune(self, way: Way, seconds: float) -> None: ...


def halve(contest: Contest) -> None:
    """Successive halving: each round tunes half as many ways as the last, and times them all."""
    most: int | None = None
    while True:
        before = contest.seconds_left
        standings = contest.time()
        left, least = contest.seconds_left, contest.shortest_tuning
        shares = next_round(standings, most, left, before - left, least)
        if not shares:
            return
        for way, seconds in shares.items():
            contest.tune(way, max(least, min(seconds, contest.seconds_left)))
            if contest.seconds_left < least:  # Tunings may overrun.
                break
        most = math.ceil(len(shares) / 2) if len(shares) > 1 else 0


def next_round(
    standings: Sequence[Standing],
    most: int | None,
    seconds: float,
    timing_seconds: float,
    shortest: float,
) -> Mapping[Way, float]:
    """At `most` so many ways, with the seconds of tuning for each. Empty if the contest is over.

    The rounds that remain share the `seconds` equally, and each ends with a timing.
    """
    lead = min((each.latency_ms for each in standings), default=0.0)
    hopeful = [e for e in standings if e.most_gain > 1 and e.latency_ms / e.most_gain < TIE * lead]
    # By what tuning is likely to make of them, so one that was left out may come back.
    hopeful.sort(key=lambda each: each.latency_ms / math.sqrt(each.most_gain))
    for count in range(len(hopeful[:most]), 0, -1):
        rounds = 1 + math.ceil(math.log2(count))
        if (share := (seconds / rounds - timing_seconds) / count) >= shortest:
            return {each.timing.way: share for each in hopeful[:count]}
    order = (each.way for each in ranked([each.timing for each in standings]))
    built = next((way for way in order if way.runtime == FARM), None)
    return {e.timing.way: shortest for e in standings if e.timing.way == built and e.needs_tuning}


def ranked(timings: Sequence[WayTiming]) -> list[WayTiming]:
    """In order of merit: the fastest first, but of those that tie, the one with fewer cores.

    Then the smaller error decides. Finalists were timed together, so they come before the others.
    """
    left = [each for each in timings if each.latency_ms and not each.problem]
    order, unusable = [], [each for each in timings if each not in left]
    while left:
        rivals = [each for each in left if each.finalist] or left
        limit = TIE * min(map(_latency, rivals))
        tied = (each for each in rivals if _latency(each) <= limit)
        order.append(min(tied, key=lambda e: (e.way.threads, e.noise or 0.0, _latency(e))))
        left.remove(order[-1])
    return order + unusable


def thread_counts(usual: int, most: int) -> list[int]:
    """The powers of two below a device's usual count, that count, and the most."""
    usual = min(usual, most)
    return sorted({usual, most, *(2**power for power in range(usual.bit_length()))})


def _latency(timing: WayTiming) -> float:
    return timing.latency_ms or math.inf
