"""Finals: the best few configs of a task, timed on one device so that all have the same one."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future

from farm.host.background import spawn
from farm.ir.config import Config
from farm.records import Trial
from farm.tuning.logbook import TaskNotes
from farm.tuning.trials import Trials

DEVICE_BESTS = 4


def contenders(
    notes: TaskNotes, nominated: Iterable[Config], fits: Callable[[Config], bool]
) -> list[Config]:
    """A task's finalists; none if all of them have been in an undisturbed final before.

    The best config may have had the slowest device, so each device's own best is invited.
    """
    device_bests = [config for _, config in sorted(notes.device_bests.values(), key=lambda b: b[0])]
    fastest = sorted(notes.verified, key=notes.verified.__getitem__)[:1]
    invited = [*nominated, *list(dict.fromkeys(device_bests))[:DEVICE_BESTS], *fastest]
    invited += [notes.winner] if notes.winner else []
    finalists = [c for c in dict.fromkeys(invited) if c not in notes.failed and fits(c)]
    return [] if notes.met.issuperset(finalists) else finalists


def hold(
    trials: Trials, finalists: Mapping[str, Sequence[Config]], at_once: int, deadline: float | None
) -> list[Trial]:
    """Holds the finals in the order given, as far as the time allows.

    One that pauses before a retake makes way for the next.
    """
    places, until = threading.Semaphore(at_once), deadline or math.inf

    def hold_one(task_id: str) -> list[Trial]:
        make_way = functools.cache(places.release)
        try:
            return trials.hold_finals(task_id, finalists[task_id], until, make_way)
        finally:
            make_way()

    started: list[Future[list[Trial]]] = []
    for task_id in finalists:
        places.acquire()
        if time.monotonic() > until or any(each.done() and each.exception() for each in started):
            break
        started.append(spawn(hold_one, task_id))
    return [trial for finals in started for trial in finals.result()]
