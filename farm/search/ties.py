"""Whether one rival is faster than another, or only seems so through timing noise."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# A smaller gain is not worth a change, however certain it is.
LEAST_GAIN = 0.005
# Timing goes on, if there is time, while a gain of this much may be hidden in the noise.
MISSABLE_GAIN = 0.03


@dataclass(frozen=True)
class Ratio:
    """One rival's time over another's: the median of their rounds, and a confidence interval."""

    low: float
    median: float
    high: float

    def wins(self, least_gain: float = LEAST_GAIN) -> bool:
        return self.high < 1 and self.median < 1 - least_gain

    @property
    def is_tie(self) -> bool:
        return not self.wins() and not (self.low > 1 and self.median > 1 + LEAST_GAIN)

    @property
    def is_settled(self) -> bool:
        """Whether more rounds are needless: it wins, or can't be MISSABLE_GAIN faster."""
        return self.wins() or self.low > 1 - MISSABLE_GAIN


def is_settled(rounds: Sequence[Sequence[float]]) -> bool:
    """Whether timing can stop: no rival that may be the fastest has a gain hidden in the noise."""
    rivals = list(zip(*rounds, strict=True))
    unbeaten = (a for a in rivals if not any(ratio(b, a).wins() for b in rivals))
    return all(ratio(a, b).is_settled for a in unbeaten for b in rivals)


def ratio(ours: Iterable[float], theirs: Iterable[float]) -> Ratio:
    """The ratio of timings that were taken in turn, and so line up by round.

    The interval is that of the sign test, which assumes no distribution: timing noise is bursty.
    """
    ratios = sorted(max(a, 1e-12) / max(b, 1e-12) for a, b in zip(ours, theirs, strict=True))
    count, median = len(ratios), statistics.median(ratios)
    if count < 3:
        return Ratio(0.0, median, math.inf)
    # 1.5 at five rounds and 2.5 at a hundred: each added round is another chance for a fluke.
    deviations = math.sqrt(1.4 * math.log(count))
    outliers = round((count - deviations * math.sqrt(count)) / 2) - 1
    if outliers >= 0:
        return Ratio(ratios[outliers], median, ratios[-1 - outliers])
    # So few rounds can all agree by chance, so they must also lie close together.
    slack = (ratios[-1] - ratios[0]) / 2
    return Ratio(ratios[0] - slack, median, ratios[-1] + slack)
