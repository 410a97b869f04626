"""The search of one task."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.task import Task
from farm.operators.imported import Imported
from farm.records import Outcome, Trial
from farm.search.budget import SearchState
from farm.search.chooser import Chooser
from farm.search.cost_model import CostModel
from farm.search.ledger import Ledger
from farm.search.spaces import Spaces
from farm.search.transfer import Precedent

# Random traces stop gaining long before this, and each takes kilobytes to store.
MAX_SAMPLES = 256
SAMPLED_PROMISE = 0.03  # the expected gain of the first random trace; later ones promise less


@dataclass(frozen=True)
class Proposal:
    """A config to time. None asks for the MetaSchedule trace that `seed` samples."""

    task_id: str
    config: Config | None
    seed: int = 0


class TaskSearch:
    """The search of one task: what it has proposed, and what came of that."""

    def __init__(
        self,
        task: Task,
        count: int,
        machine: Machine,
        spaces: Spaces,
        model: CostModel,
        history: Sequence[Trial],
        precedents: Sequence[Precedent],
        seed: int,
    ) -> None:
        self.task, self.count = task, count
        self._machine, self._spaces = machine, spaces
        self.sampled = isinstance(task.operator, Imported)
        self.default = spaces.default_config(task, machine)
        self.flops = 0 if self.sampled else spaces.flops(task)
        self.pending: list[Proposal] = []
        self.ledger = Ledger()
        usable = {c for c in {trial.config for trial in history} if spaces.fits(task, c, machine)}
        for trial in history:
            if trial.config in usable:
                self.ledger.add(trial)
        self.chooser = Chooser(task, machine, spaces, model, self.ledger, precedents)
        # If no config ever ran, the toolchain may have been at fault, so the default is tried
        # again.
        retry = not self.ledger.seconds and self.ledger.failed.get(self.default) != Outcome.WRONG
        # `needs_default` holds until the default is proposed, `awaits_default` until it is timed.
        self.needs_default = self.awaits_default = retry or self.default not in self.ledger
        # With the history in it, the same --seed samples new traces in each run.
        self._next_seed = zlib.crc32(f"{seed} {task.id} {len(history)}".encode()) % 2**30 + 1

    @cached_property
    def estimated_cycles(self) -> float:
        """The estimate for all of the task's calls with the default config."""
        if self.sampled:
            return math.inf
        return (
            self.count * self._spaces.features(self.task, self.default, self._machine)["estimate"]
        )

    @property
    def can_offer(self) -> bool:
        """Whether it has a config to propose, other than its default."""
        if self.sampled:
            return not self.awaits_default and self.ledger.steps + len(self.pending) < MAX_SAMPLES
        return not self.needs_default and self.chooser.left > 0

    @property
    def promise(self) -> float:
        """The share of its time that one more trial may save."""
        if self.sampled:
            return SAMPLED_PROMISE / (1 + self.ledger.stale + len(self.pending))
        return self.chooser.promise

    def state(self, share: float, peak_flops: float | None) -> SearchState:
        ledger, pending = self.ledger, len(self.pending)
        timed = ledger.fastest is not None
        # A second template is another algorithm, such as Winograd's, which can beat the peak
        # when its speed is counted in the direct form's flops.
        capped = peak_flops if len(self.chooser.templates) == 1 else None
        peak_share = self.flops / ledger.record / capped if capped else 0.0
        return SearchState(share, ledger.stale, pending, timed, self.sampled, peak_share)

    def propose(self) -> Proposal:
        if self.needs_default:
            self.needs_default = False
            self.chooser.take(self.default)
            proposal = Proposal(self.task.id, self.default)
        elif self.sampled:
            self._next_seed += 1
            proposal = Proposal(self.task.id, None, self._next_seed)
        else:
            proposal = Proposal(self.task.id, self.chooser.choose())
        self.pending.append(proposal)
        return proposal

    def observe(self, proposal: Proposal, trial: Trial) -> None:
        if proposal in self.pending:
            self.pending.remove(proposal)
        self.ledger.add(trial)
        self.chooser.hear(trial.config)
        if trial.config == self.default:
            self.needs_default = self.awaits_default = False

    def withdraw(self, proposal: Proposal) -> None:
        if proposal not in self.pending:
            return
        self.pending.remove(proposal)
        if proposal.config is not None:
            self.chooser.give_back(proposal.config)
        if proposal.config == self.default:
            self.needs_default = self.awaits_default
