"""How long to wait and how long to time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from farm.kernels import describe
from farm.kernels.task import Task

# These compare a kernel's time with that of its task's best checked one. Below the first it is
# checked at once, lest a wrong one steer the search; a smaller lead can wait for the finals, since
# a check costs several timings.
LEADER_FACTOR = 0.9
# Above this it is as good as endless.
ENDLESS_FACTOR = 50
# A kernel this much slower than the fastest on its device is not worth a careful timing.
LOSER_FACTOR = 1.05
# A finalist that takes this much longer than it did before was disturbed.
DISTURBED_FACTOR = 1.15
# Until a task has a timing. An emulated board manages several times this.
SLOWEST_FLOPS = 5e6


@dataclass(frozen=True)
class Patience:
    """Seconds. Those for kernels grow with the task's own timings."""

    # For a device, when none is left. Ten times this while devices are busy or cooling.
    device: float = 120.0
    # For any answer from a device.
    answer: float = 15.0
    # A lease takes no new work after this, so that other users get their turn.
    lease: float = 10.0
    # A lease without work is given back.
    idle: float = 1.0
    # Before a config that was running when its device went silent runs again. Devices tend to
    # go together, and that must not count twice.
    retry: float = 2.0
    build: float = 120.0

    def for_kernel(self, calls: int, best_seconds: float | None, flops: int) -> float:
        each = ENDLESS_FACTOR * best_seconds if best_seconds else flops / SLOWEST_FLOPS
        return self.answer + calls * each


def work_of(task: Task) -> int:
    """In flops, with a byte moved counting as one, for the kernels that only move."""
    return describe.flops(task) + describe.traffic(task)


def calls_to_fill(duration: float, seconds: float | None) -> int:
    """How many calls of a kernel take `duration`, so that the clock's grain doesn't matter."""
    return math.ceil(duration / max(seconds, 1e-7)) if seconds else 1


def rounds_to_fill(duration: float, round_seconds: float, least: int, most: int) -> int:
    return max(least, min(most, int(duration / max(round_seconds, 1e-7))))


def is_clear_leader(seconds: float, best_seconds: float | None) -> bool:
    return best_seconds is None or seconds < LEADER_FACTOR * best_seconds


def is_clear_loser(seconds: float, fastest: float | None) -> bool:
    return fastest is not None and seconds > LOSER_FACTOR * fastest


def is_disturbed(seconds: float, before: float | None) -> bool:
    return before is not None and seconds > DISTURBED_FACTOR * before


def typical(samples: Sequence[float]) -> float:
    """The lower quartile. Disturbances only ever add time, and the minimum is one lucky draw."""
    return max(sorted(samples)[len(samples) // 4], 1e-9)
