"""A simulated device with a clock of its own, for tests of timing under noise."""

import itertools

from farm.measure import comparison, disturbance, sampling, watching
from farm.measure.comparison import LibraryResult
from farm.measure.disturbance import Patience

PEAK = 0.001


class NoisyDevice:
    """Stands in for a session and for the clock. Each sample takes the next of `slowdowns`.

    While `is_busy(now)`, everything takes 2.7 times as long, which a stock server can't tell.
    """

    def __init__(self, monkeypatch, slowdowns=(1.0,), is_busy=lambda now: False, is_stock=False):
        self._slowdowns, self._is_busy = itertools.cycle(slowdowns), is_busy
        self._is_stock, self._waited, self.now = is_stock, False, 0.0
        monkeypatch.setattr(disturbance, "time", self)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def waiting_share(self):
        waited, self._waited = self._waited, False
        return float(waited and not self._is_stock)

    def sample(self, seconds, slowdown=None):
        is_busy = self._is_busy(self.now)
        self._waited |= is_busy
        seconds *= (slowdown or next(self._slowdowns)) * (2.7 if is_busy else 1)
        self.now += seconds + max(seconds, comparison.SAMPLE)
        return seconds

    def hold_final(self, finalists, run_seconds=60.0):
        """Each finalist's seconds, as a final would store them."""
        rounds = disturbance.take_rounds(
            lambda: list(map(self.sample, finalists)),
            lambda seconds: [sum(seconds)],
            watching.ROUNDS[1],
            self,
            Patience(self.now - run_seconds),
            lambda kept: disturbance.is_final_settled([kept]),
        )
        return sampling.typical_of_each(rounds.kept)

    def compare(self, plans, run_seconds=60.0, deadline=None):
        """The results by name, and whether they are disturbed. `plans` has their true seconds."""
        round_seconds = sum(each + max(each, comparison.SAMPLE) for each in plans.values())
        rounds = comparison.take_rounds(
            lambda: [self.sample(PEAK, 1.0), *map(self.sample, plans.values())],
            sampling.rounds_to_fill(comparison.DURATION, round_seconds, *comparison.ROUNDS),
            PEAK,
            self,
            Patience(self.now - run_seconds, deadline, is_for_models=True),
        )
        _, *samples = zip(*rounds.kept, strict=True)
        results = (LibraryResult(0, tuple(1e3 * s for s in own)) for own in samples)
        return dict(zip(plans, results, strict=True)), rounds.disturbed
