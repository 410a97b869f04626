"""Notices that other work slowed a timing, and takes it again while there is time."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from farm.rpc.session import RpcSession
from farm.search import ties

T = TypeVar("T")

# A round is disturbed if its threads waited for their cores for this share of its time,
WAITING_SHARE = 0.1
# or if a sample took this many times as long as that rival's fast ones.
SPREAD = 1.25
# A device is steady if more than this share of its rounds are within that spread.
STEADY_SHARE = 0.8
# A stage may add this share to the time that its run has taken.
PATIENCE_SHARE = 0.1
# The most seconds for one timing of kernels, and for that of whole models.
MOST_SECONDS, MOST_MODEL_SECONDS = 30.0, 300.0
# The timing of whole models gets these seconds on top, so that a short run has some too.
EXTRA_MODEL_SECONDS = 1.0
MOST_ROUNDS = 100
PAUSE = 0.2  # seconds in which other work is left to finish


@dataclass
class Patience:
    """The time that one stage of a run may spend on waiting and repeating.

    `started` and `deadline` are the run's, on the monotonic clock.
    """

    started: float
    deadline: float | None = None
    is_for_models: bool = False
    spent: float = 0.0

    @property
    def allowance(self) -> float:
        """Seconds for the next timing, were there no deadline."""
        earned = PATIENCE_SHARE * (time.monotonic() - self.started) - self.spent
        if self.is_for_models:
            return min(earned + EXTRA_MODEL_SECONDS, MOST_MODEL_SECONDS)
        return min(earned, MOST_SECONDS)

    @property
    def left(self) -> float:
        return max(0.0, min(self.allowance, (self.deadline or math.inf) - time.monotonic()))


@dataclass(frozen=True)
class Rounds(Generic[T]):
    """The rounds to go by, and those that were `dropped`. Too few were quiet if `disturbed`."""

    kept: list[T]
    dropped: list[T]
    disturbed: bool


def take_rounds(
    one_round: Callable[[], T],
    seconds: Callable[[T], Sequence[float]],
    count: int,
    session: RpcSession,
    patience: Patience | None,
    is_settled: Callable[[list[T]], bool] = lambda kept: True,
    was_slowed: Callable[[T], bool] = lambda taken: False,
) -> Rounds[T]:
    """`count` rounds, and then more until enough are quiet and the caller's question is settled.

    `seconds` gives each rival's time in a round. `patience` is None on an emulator, whose timings
    are not worth judging.
    """
    if patience is None:
        return Rounds([one_round() for _ in range(count)], [], False)
    kept: list[T] = []
    dropped: list[T] = []

    def take() -> bool:
        taken = one_round()
        is_hit = was_kept_waiting(session) or was_slowed(taken)
        (dropped if is_hit else kept).append(taken)
        return is_hit

    started, enough = time.monotonic(), min(count, max(3, count // 3))
    hits = [take() for _ in range(count)]
    planned_end = time.monotonic()
    last_start = planned_end + patience.left - (planned_end - started) / count
    while True:
        # A round that is only slow stays: dropping it would favour the rival with a lucky draw.
        is_quiet = _count_quiet([seconds(each) for each in kept]) >= enough
        pause = PAUSE if hits[-2:] == [True, True] and not is_quiet else 0.0
        is_over = time.monotonic() + pause > last_start or len(hits) >= MOST_ROUNDS
        if is_over or (is_quiet and is_settled(kept)):
            break
        time.sleep(pause)
        hits.append(take())
    patience.spent += time.monotonic() - planned_end
    if len(kept) < enough:
        return Rounds(kept + dropped, [], True)
    return Rounds(kept, dropped, not is_quiet)


def was_kept_waiting(session: RpcSession) -> bool:
    """In the timings since this was last asked."""
    return session.waiting_share() > WAITING_SHARE


def quiet_samples(samples: Sequence[float]) -> list[float]:
    """Without those of a slow spell."""
    limit = _quiet_limit(samples)
    return [sample for sample in samples if sample <= limit]


def is_final_settled(tasks: Sequence[Sequence[Sequence[float]]]) -> bool:
    """Each task has its finalists' seconds, by round.

    On a steady device more rounds would only refine the small tasks, whose timings are rough.
    """
    totals = [sum(map(sum, each)) for each in zip(*tasks, strict=True)]
    is_steady = not totals or len(quiet_samples(totals)) > STEADY_SHARE * len(totals)
    return is_steady or all(map(ties.is_settled, tasks))


def _count_quiet(rounds: Sequence[Sequence[float]]) -> int:
    limits = [_quiet_limit(own) for own in zip(*rounds, strict=True)]
    return sum(all(s <= limit for s, limit in zip(each, limits, strict=True)) for each in rounds)


def _quiet_limit(samples: Sequence[float]) -> float:
    return SPREAD * sorted(samples)[len(samples) // 10]
