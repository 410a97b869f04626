"""Whose fault it is when a job fails on a device: the code's, the device's or nobody's."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto

# Failures of devices at one job, after which the job is given up.
MAX_LOSSES = 20


class Verdict(Enum):
    """What a failure is put down to. The job runs again unless it is CODE or EVERY_DEVICE."""

    NOBODY = auto()
    CODE_OR_DEVICE = auto()
    CODE = auto()
    DEVICE = auto()
    EVERY_DEVICE = auto()


@dataclass(frozen=True)
class Failures:
    """One job's failures so far: the code that was running in some, and a count of the others."""

    suspects: frozenset[Hashable] = frozenset()
    losses: int = 0


def judge(before: Failures, running: Hashable, *, was_cut_off: bool) -> tuple[Verdict, Failures]:
    """`running` names the code under test that ran when the session failed, or is None.

    From the host, a crash looks like a lost device. So code is blamed only for its second failure,
    and the caller runs the peak kernel first whenever a job has suspects. A session `was_cut_off`
    if the host ended it or its coordinator is silent, which says nothing of code or device.
    """
    if was_cut_off:
        return Verdict.NOBODY, before
    if running is None:
        after = replace(before, losses=before.losses + 1)
        return Verdict.DEVICE if after.losses < MAX_LOSSES else Verdict.EVERY_DEVICE, after
    if running in before.suspects:
        return Verdict.CODE, before
    return Verdict.CODE_OR_DEVICE, replace(before, suspects=before.suspects | {running})
