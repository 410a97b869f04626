"""Which task deserves the next trial, and when a task has had enough."""

from dataclasses import dataclass

# A task isn't searched below this share of the model's time. The share is higher for a task that
# samples MetaSchedule traces, which cost more to build than templates and win less often.
MIN_SHARE = 0.002
MIN_SAMPLED_SHARE = 0.02
# A task stops after this many trials without progress: the minimum, plus one for each percent of
# the model's time that it takes.
MIN_PATIENCE = 4
MAX_PATIENCE = 32
NEAR_PEAK = 0.92


@dataclass(frozen=True)
class SearchState:
    """Where the search of one task stands.

    `share` is its part of the model's time, and `stale` counts its trials since the last progress.
    `peak_share` is how much of the device's peak it reaches, or 0 if no known peak limits it.
    """

    share: float
    stale: int
    pending: int = 0
    timed: bool = True
    sampled: bool = False
    peak_share: float = 0.0


def worth_searching(task: SearchState) -> bool:
    return not task.timed or task.share >= (MIN_SAMPLED_SHARE if task.sampled else MIN_SHARE)


def trials_wanted(task: SearchState, most_patience: int = MAX_PATIENCE) -> int:
    """How many more trials the task gets if none of them makes progress."""
    if not worth_searching(task) or task.peak_share >= NEAR_PEAK:
        return 0
    patience = MIN_PATIENCE * (2 if task.sampled else 1) + round(100 * task.share)
    return max(min(patience, most_patience) - task.stale, 0)


def expected_saving(task: SearchState, promise: float) -> float:
    """The share of the whole model's time that one more trial may save."""
    headroom = max(1.0 - task.peak_share, 0.01)
    return task.share * min(promise, headroom)
