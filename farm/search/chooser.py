"""Which config of one task to try next."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from farm.ir.config import Config
from farm.ir.machine import Machine
from farm.ir.task import Task
from farm.search import transfer
from farm.search.cost_model import CostModel, TaskTimings, stack
from farm.search.ledger import Ledger
from farm.search.spaces import ConfigTable, Indices, Spaces
from farm.search.surface import Points, expected_gains

# Features are slow to compute, so configs get them this many at a time, best estimate first.
SLICE = 128
# How many untried configs, and how many tried ones, the Gaussian process of `surface` looks at.
CANDIDATES = 96
EVIDENCE = 32
NEIGHBOURS = 12  # of the fastest config. They are candidates whatever their estimate is.


class Chooser:
    """The order in which one task's configs are tried.

    It offers each config once: first the winners of similar tasks, then the most promising.
    """

    def __init__(
        self,
        task: Task,
        machine: Machine,
        spaces: Spaces,
        model: CostModel,
        ledger: Ledger,
        precedents: Sequence[transfer.Precedent],
    ) -> None:
        self._task, self._machine, self._spaces = task, machine, spaces
        self._model, self._ledger, self._precedents = model, ledger, precedents
        self._table = ConfigTable(spaces.configs(task, machine))
        size = len(self._table.configs)
        self._untried = np.ones(size, bool)
        self._log_seconds = np.full(size, np.nan)
        self._pending: list[int] = []
        self._heard: list[int] = []
        self._row = np.full(size, -1)
        self._rows = np.empty((0, 1), np.float32)
        self._predicted = np.empty(0)
        self._generation = -1
        self.left = size
        self._outlook: tuple[int, int, float] | None = None  # generation, best candidate, gain
        self.templates = self._table.templates
        for config in [*ledger.seconds, *ledger.failed]:
            self.hear(config)

    @cached_property
    def _guesses(self) -> Indices:
        """Other tasks' winners, or the nearest configs that this task has."""
        guesses = transfer.first_guesses(self._task, self._machine, self._precedents)
        anywhere = np.ones_like(self._untried)
        found = [index for guess in guesses for index in self._table.nearest(guess, anywhere, 1)]
        return np.array(found, np.intp)

    @property
    def has_guess(self) -> bool:
        return bool(self._untried[self._guesses].any())

    @property
    def promise(self) -> float:
        """The share of the task's time that its next trial is expected to save."""
        return self._next()[1] if self.left else 0.0

    def choose(self) -> Config:
        """Call only while some are `left`. The choice counts as pending."""
        config = self._table.configs[self._next()[0]]
        self.take(config)
        return config

    def _next(self) -> tuple[int, float]:
        if self._outlook is None or self._outlook[0] != self._model.generation:
            guesses, evidence = self._guesses[self._untried[self._guesses]], self._evidence()
            candidates = guesses if len(guesses) else self._favourites()
            self._open(np.concatenate([candidates, evidence]))
            timed = evidence[~np.isnan(self._log_seconds[evidence])]
            gains = expected_gains(
                self._points(candidates), self._points(evidence), self._log_seconds[timed]
            )
            self._outlook = self._model.generation, int(candidates[gains.argmax()]), gains.max()
        return self._outlook[1:]

    def take(self, config: Config) -> None:
        if (index := self._table.index.get(config)) is not None:
            self._mark_tried(index)
            self._pending.append(index)

    def give_back(self, config: Config) -> None:
        if (index := self._table.index.get(config)) in self._pending:
            self._pending.remove(index)
            self._outlook = None
            if config not in self._ledger:
                self._untried[index] = True
                self.left += 1

    def hear(self, config: Config) -> None:
        """Updates the config's time from the ledger."""
        if (index := self._table.index.get(config)) is None:
            return
        self._mark_tried(index)
        if index in self._pending:
            self._pending.remove(index)
        if np.isnan(self._log_seconds[index]):
            self._heard.append(index)
        self._log_seconds[index] = math.log(self._ledger.seconds.get(config, math.inf))

    def timings(self) -> TaskTimings:
        timed = np.flatnonzero(np.isfinite(self._log_seconds))
        self._open(timed)
        return TaskTimings(self._rows[self._row[timed]], self._log_seconds[timed])

    def _mark_tried(self, index: int) -> None:
        self._outlook = None
        self.left -= int(self._untried[index])
        self._untried[index] = False

    def _favourites(self) -> Indices:
        if (self._untried & (self._row >= 0)).sum() < CANDIDATES:
            unopened = np.flatnonzero(self._untried & (self._row < 0))
            self._open(np.concatenate([unopened[:SLICE], self._landmarks]))
        opened = np.flatnonzero(self._untried & (self._row >= 0))
        ranked = opened[np.argsort(self._points(opened).predicted, kind="stable")]
        others, best = self._landmarks[self._untried[self._landmarks]], self._ledger.fastest
        nearby = self._table.nearest(best, self._untried, NEIGHBOURS) if best else others
        return np.unique(np.concatenate([ranked[:CANDIDATES], others, nearby]))

    @cached_property
    def _landmarks(self) -> Indices:
        return self._table.landmarks()

    def _evidence(self) -> Indices:
        """The fastest and the latest of the tried configs, then the pending ones."""
        heard = np.array(self._heard, np.intp)
        if len(heard) > EVIDENCE:
            fastest = heard[np.argsort(self._log_seconds[heard])[: EVIDENCE // 2]]
            heard = np.union1d(fastest, heard[-EVIDENCE // 2 :])
        pending = [i for i in self._pending[-EVIDENCE:] if np.isnan(self._log_seconds[i])]
        return np.concatenate([heard, np.array(pending, np.intp)])

    def _open(self, indices: Indices) -> None:
        """Computes the features of those of these configs that have none yet."""
        new = np.unique(indices[self._row[indices] < 0])
        if not len(new):
            return
        configs = [self._table.configs[index] for index in new]
        features = [self._spaces.features(self._task, c, self._machine) for c in configs]
        rows = self._model.encode(configs, features, self._spaces.flops(self._task))
        self._row[new] = len(self._rows) + np.arange(len(new))
        self._rows = stack([self._rows, rows])

    def _points(self, indices: Indices) -> Points:
        if self._generation != self._model.generation:
            self._generation, self._predicted = self._model.generation, np.empty(0)
        if len(unrated := self._rows[len(self._predicted) :]):
            self._predicted = np.concatenate([self._predicted, self._model.predict(unrated)])
        predicted = self._predicted[self._row[indices]]
        return Points(self._table.template[indices], self._table.points[indices], predicted)
