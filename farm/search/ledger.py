"""What the trials of one task have shown."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from farm.ir.config import Config
from farm.records import Outcome, Trial
from farm.records.ranking import Ranking

# A smaller gain is more often timing noise than progress.
PROGRESS = 0.02
KEPT_TIMINGS = 5


@dataclass(frozen=True, slots=True)
class _Timings:
    seconds: tuple[float, ...] = ()
    trust: tuple[bool, bool] = (False, False)  # whether they are quiet, and of a final
    fingerprint: str | None = None


class Ledger:
    """The search's view of one task's timings, checked or not. Replayed trials give the same view.

    `fastest` only guides the search and names finalists; `Ranking` says which config is best.
    `steps` counts the search's trials, `stale` those since it last made progress, and `record` is
    their least time. Finals change none of the three. If a config now generates different code, its
    earlier timings count until the new code has been timed.
    """

    def __init__(self) -> None:
        self.seconds: dict[Config, float] = {}
        self.fastest: Config | None = None
        self.steps = 0
        self.stale = 0
        self.record = math.inf
        self._mark = math.inf
        self._timings: dict[Config, _Timings] = {}
        self._ranking = Ranking()

    @property
    def failed(self) -> Mapping[Config, Outcome]:
        return self._ranking.failed

    def __contains__(self, config: Config) -> bool:
        return config in self.seconds or config in self.failed

    def add(self, trial: Trial) -> None:
        config = trial.config
        if not trial.final:
            self.steps += 1
            self.stale += 1
        if not self._ranking.add(trial):
            return
        if trial.seconds:
            if not trial.final:
                self._note_progress(trial.seconds)
            self._add_timing(trial, trial.seconds)
        else:
            self._forget(config)
        if (
            self.fastest in (None, config)
            or self.seconds.get(config, math.inf) < self.least_seconds
        ):
            self.fastest = min(self.seconds, key=self.seconds.__getitem__, default=None)

    @property
    def least_seconds(self) -> float:
        return math.inf if self.fastest is None else self.seconds[self.fastest]

    def leaders(self, limit: int, margin: float) -> list[Config]:
        """The fastest configs, as far as they are within `margin` of the fastest."""
        ceiling = self.least_seconds * (1 + margin)
        close = [config for config, seconds in self.seconds.items() if seconds <= ceiling]
        return sorted(close, key=self.seconds.__getitem__)[:limit]

    def _note_progress(self, seconds: float) -> None:
        self.record = min(self.record, seconds)
        if seconds < self._mark * (1 - PROGRESS):
            self._mark = seconds
            self.stale = 0

    def _add_timing(self, trial: Trial, seconds: float) -> None:
        """Quiet timings replace disturbed ones, and a final's long timings replace the search's.

        The search's short timings are biased, since a lucky one is what makes a config a finalist.
        """
        config, fingerprint = trial.config, trial.fingerprint
        trust = not trial.disturbed, trial.final
        known = self._timings.get(config, _Timings())
        if known.fingerprint != fingerprint:
            known = _Timings()
        if known.trust > trust:
            return
        earlier = known.seconds[1 - KEPT_TIMINGS :] if known.trust == trust else ()
        self._timings[config] = _Timings((*earlier, seconds), trust, fingerprint)
        self.seconds[config] = statistics.median_low((*earlier, seconds))

    def _forget(self, config: Config) -> None:
        self._timings.pop(config, None)
        self.seconds.pop(config, None)
        if config == self.fastest:
            # What a fast but wrong config seemed to reach must not end the search.
            self.record = self._mark = min(self.seconds.values(), default=math.inf)
            self.stale = 0
