"""Feeds the planner's proposals to builders and devices, and their trials back."""

import collections
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from farm.errors import FarmError
from farm.host import cores
from farm.host.background import Stopped, spawn
from farm.records import Trial
from farm.search.planner import Planner
from farm.search.task_search import Proposal
from farm.tuning.logbook import Logbook
from farm.tuning.trials import Trials
from farm.tuning.workshop import Workshop

TICK = 0.5
HOPELESS_AFTER = 32
# Heat is polled, so timings from this many seconds before it was seen are suspect too.
HEAT_LAG = 15.0


@dataclass(frozen=True)
class Budget:
    """The limits of a search. `deadline` is on the monotonic clock."""

    trials: int | None = None
    deadline: float | None = None
    skip_converged: bool = False

    @property
    def ends_with_gains(self) -> bool:
        return self.skip_converged or (self.trials is None and self.deadline is None)

    def share(self, number: int, count: int) -> "Budget":
        """For one of some runs that follow each other, as it starts. Spare time passes on."""
        now = time.monotonic()
        trials = self.trials and max(1, (self.trials + count - 1 - number) // count)
        deadline = self.deadline and now + (self.deadline - now) / (count - number)
        return replace(self, trials=trials, deadline=deadline)


class Search:
    """The loop that keeps trials under way until the budget is spent.

    `reserved_seconds` says how much of the time to leave for what follows the search.
    """

    def __init__(
        self,
        shop: Workshop,
        planner: Planner,
        trials: Trials,
        budget: Budget,
        reserved_seconds: Callable[[], float],
    ) -> None:
        self._shop, self._planner, self._trials = shop, planner, trials
        self._logbook, self._budget, self._stop = trials.logbook, budget, shop.builder.stop
        self._reserved_seconds = reserved_seconds
        self._started = time.monotonic()
        # A finished trial, or None for a finished build.
        self._events: queue.SimpleQueue[tuple[Proposal, Future[Trial]] | None] = queue.SimpleQueue()
        self._issued = self._under_way = self._building = 0
        self._recent: collections.deque[tuple[Proposal, Trial]] = collections.deque(maxlen=1000)
        self._heat_seen: dict[str, float] = {}
        self._retakes: list[Proposal] = []
        self.estimated_seconds = planner.estimated_seconds()

    def run(self) -> None:
        arrived: list[tuple[Proposal, Trial]] = []
        while True:
            with cores.working(self._stop), self._shop.devices.preparing():
                arrived += self._collect(0)
                for proposal, trial in arrived:
                    self._planner.observe(proposal, trial)
                self.estimated_seconds = self._planner.estimated_seconds()
                self._note_heat(arrived)
                self._issue()
            if not self._under_way:
                return
            arrived = self._collect(TICK)
            if self._stop.is_set():
                raise Stopped
            if self._logbook.trials >= HOPELESS_AFTER:
                require_a_timing(self._logbook)

    @property
    def seconds_left(self) -> float | None:
        """Of the search; None when only the gains will tell."""
        now, budget, done = time.monotonic(), self._budget, self._logbook.trials
        left = self._deadline - now
        if budget.trials is not None and done:
            left = min(left, (budget.trials - done) * (now - self._started) / done)
        return max(left, 0.0) if math.isfinite(left) else None

    @property
    def _deadline(self) -> float:
        if self._budget.deadline is None:
            return math.inf
        # However tight the time is, some of it goes to the search.
        available = self._budget.deadline - self._started
        return self._budget.deadline - min(self._reserved_seconds(), available * 2 / 3)

    def _issue(self) -> None:
        shop, depth = self._shop, self._shop.depth
        builders, takes_turns = shop.builder.pool.width, shop.devices.takes_turns
        while self._under_way < depth and (takes_turns or self._building < 2 * builders):
            proposal = self._next()
            if proposal is None:
                return
            self._issued += 1
            self._under_way += 1
            self._building += 1
            self._start(proposal)

    def _next(self) -> Proposal | None:
        budget = self._budget
        if budget.trials is not None and self._issued >= budget.trials:
            return None
        if time.monotonic() > self._deadline:
            return None
        if self._retakes:
            return self._retakes.pop()
        if budget.ends_with_gains and self._planner.finished:
            return None
        return self._planner.propose()

    def _start(self, proposal: Proposal) -> None:
        attempt = spawn(self._trials.attempt, proposal, lambda: self._events.put(None))
        attempt.add_done_callback(lambda done: self._events.put((proposal, done)))

    def _collect(self, timeout: float) -> list[tuple[Proposal, Trial]]:
        arrived = []
        try:
            while True:
                event, timeout = self._events.get(timeout=timeout), 0
                if event is None:
                    self._building -= 1
                else:
                    self._under_way -= 1
                    arrived.append((event[0], event[1].result()))
        except queue.Empty:
            return arrived

    def _note_heat(self, arrived: list[tuple[Proposal, Trial]]) -> None:
        """Queues again what a device timed just before it was found to be throttling."""
        self._recent += [(proposal, trial) for proposal, trial in arrived if trial.seconds]
        for device in self._shop.devices.devices:
            hot_at = device.throttled_at
            if hot_at is None or hot_at == self._heat_seen.get(device.name):
                continue
            self._heat_seen[device.name] = hot_at
            for proposal, trial in list(self._recent):
                if trial.device == device.name and trial.created > hot_at - HEAT_LAG:
                    self._recent.remove((proposal, trial))
                    self._retakes.append(replace(proposal, config=trial.config))


def require_a_timing(logbook: Logbook) -> None:
    if logbook.first_error and not logbook.tasks_timed:
        raise FarmError(
            f"nothing could be timed. The first error was in {logbook.first_error}\n"
            "Run `farm doctor` to check the devices and their targets."
        )
