"""Spends a run's trials where they can save the most time in the whole model."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.task import Task
from farm.records import Trial
from farm.search import budget, transfer
from farm.search.budget import SearchState
from farm.search.cost_model import CostModel, TaskTimings
from farm.search.spaces import Spaces
from farm.search.task_search import Proposal, TaskSearch

FINALISTS = 4
FINALIST_MARGIN = 0.08
# The cost model is refitted when its data has grown by this share, within these bounds.
REFIT_GROWTH = 0.125
REFIT_TRIALS = (12, 512)


class Planner:
    """The search of one model in one scope. Not thread-safe.

    Any number of proposals may be pending; each ends with `observe` or `withdraw`. `history` holds
    the stored trials of these tasks in this scope, and `experience` those of other tasks and
    scopes, the most relevant first. `peak_flops` is for all of the threads.
    """

    def __init__(
        self,
        tasks: Sequence[tuple[Task, int]],
        machine: Machine,
        history: Sequence[Trial] = (),
        experience: Sequence[tuple[Task, Machine, Trial]] = (),
        seed: int | None = 0,
        peak_flops: float | None = None,
        *,
        spaces: Spaces | None = None,
        model: CostModel | None = None,
    ) -> None:
        seed = random.Random(seed).getrandbits(32)
        self._machine, self._peak_flops = machine, peak_flops
        self._spaces = spaces or Spaces()
        self._model = model or CostModel(seed)
        past = defaultdict(list)
        for trial in sorted(history, key=lambda trial: trial.created):
            past[trial.task_id].append(trial)
        own = {trial.id for trial in history}
        operators = {task.op for task, _ in tasks}
        self._precedents = transfer.precedents(
            row for row in experience if row[0].op in operators and row[2].id not in own
        )
        known = self._precedents + transfer.precedents(
            (task, machine, trial) for task, _ in tasks for trial in past[task.id]
        )
        searches = [
            TaskSearch(task, count, machine, self._spaces, self._model, past[task.id], known, seed)
            for task, count in tasks
        ]
        searches.sort(key=lambda search: -search.estimated_cycles)
        self._searches = {search.task.id: search for search in searches}

        self._training_data: list[TaskTimings] | None = None
        self._observed, self._refit_at = len(history), 0
        self._just_started: TaskSearch | None = None
        # A task whose search ended in another model's run stays closed, even if it matters more
        # here.
        self._tuned_before = {
            search
            for search, state in self._states()
            if budget.worth_searching(state)
            and not budget.trials_wanted(state, budget.MIN_PATIENCE)
        }

    @property
    def finished(self) -> bool:
        """Whether the search has converged. `propose` still works, for a run with budget left."""
        if any(search.awaits_default for search in self._searches.values()):
            return False
        return not any(self._wanted(search, state) for search, state in self._states())

    def propose(self) -> Proposal | None:
        """None when every config that is worth a trial has been tried or is pending."""
        search = self._opening()
        if not (search and search.needs_default):
            self._refit()
        search = search or self._most_promising()
        return search.propose() if search else None

    def observe(self, proposal: Proposal, trial: Trial) -> None:
        self._searches[proposal.task_id].observe(proposal, trial)
        self._observed += 1

    def withdraw(self, proposal: Proposal) -> None:
        """Takes back a proposal that wasn't timed, through no fault of its config."""
        self._searches[proposal.task_id].withdraw(proposal)

    def best_seconds(self, task_id: str) -> float | None:
        ledger = self._searches[task_id].ledger
        return None if ledger.fastest is None else ledger.least_seconds

    def finalists(self, task_id: str) -> list[Config]:
        """The configs within timing noise of the best, fastest first, and the default."""
        search = self._searches[task_id]
        leaders = search.ledger.leaders(FINALISTS, FINALIST_MARGIN)
        return list(dict.fromkeys([*leaders, search.default]))

    def estimated_seconds(self) -> float | None:
        """The sum of the best timings over the model; None until every task has one."""
        total = sum(s.count * s.ledger.least_seconds for s in self._searches.values())
        return total if math.isfinite(total) else None

    def _opening(self) -> TaskSearch | None:
        """Each task's default comes first, heaviest task first, then a similar task's winner."""
        started, self._just_started = self._just_started, None
        if started is not None and started.chooser.has_guess:
            return started
        search = next((search for search in self._searches.values() if search.needs_default), None)
        self._just_started = search
        return search

    def _most_promising(self) -> TaskSearch | None:
        states = list(self._states())
        choices = [(s, now) for s, now in states if self._wanted(s, now) > now.pending]
        if not choices:
            # Keep the devices busy. Tasks tuned before are reopened only once the search has
            # converged.
            spared = set() if self.finished else self._tuned_before
            choices = [
                (search, state)
                for search, state in states
                if search not in spared and (budget.worth_searching(state) or not search.sampled)
            ]
        if not choices:
            return None
        return max(
            choices, key=lambda choice: budget.expected_saving(choice[1], choice[0].promise)
        )[0]

    def _wanted(self, search: TaskSearch, state: SearchState) -> int:
        if search in self._tuned_before:
            return budget.trials_wanted(state, budget.MIN_PATIENCE)
        return budget.trials_wanted(state)

    def _states(self) -> Iterator[tuple[TaskSearch, SearchState]]:
        """The state of each task with configs left. One with no timing gets the average share."""
        searches = self._searches.values()
        weights = [search.count * search.ledger.record for search in searches]
        known = [weight for weight in weights if weight < math.inf]
        usual = sum(known) / len(known) if known else 1.0
        for search, weight in zip(searches, weights, strict=True):
            if search.can_offer:
                share = (weight if weight < math.inf else usual) / (usual * len(searches))
                yield search, search.state(share, self._peak_flops)

    def _refit(self) -> None:
        if self._observed < self._refit_at:
            return
        if self._training_data is None:
            self._training_data = transfer.training_data(
                self._precedents, self._machine, self._spaces, self._model
            )
        own = [
            s.chooser.timings()
            for s in self._searches.values()
            if s.ledger.steps > 1 and not s.sampled
        ]
        self._model.fit(own + self._training_data)
        least, most = REFIT_TRIALS
        self._refit_at = self._observed + min(max(int(self._observed * REFIT_GROWTH), least), most)
