"""Compares search policies on recorded timings, with no device.

A trial gives one of its config's recorded timings, noise and all. As in a run, the few configs that
look best then meet the default in finals, which are taken to find the truly fastest of them.
"""

import argparse
import itertools
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import recordings
from benchmarks.markdown import print_table
from benchmarks.recordings import RecordedTask, Recording
from farm.ir.config import Config
from farm.ir.machine import AVX512, NEON
from farm.records import Outcome, Scope, Trial
from farm.search.cost_model import CostModel, TaskTimings
from farm.search.ledger import Ledger
from farm.search.planner import FINALIST_MARGIN, FINALISTS, Planner

SCOPE = Scope("recorded", 1, "recorded")
OTHER_CPUS = {"NEON": NEON, "AVX-512": AVX512}
TRIALS_PER_TASK = (2, 4, 8, 16)

Timer = Callable[[str, Config], Trial]
Policy = Callable[[Recording, Timer, int], Iterator[Trial]]


class Untrained(CostModel):
    """Keeps to the analytic estimate."""

    def fit(self, tasks: Sequence[TaskTimings]) -> None:
        pass


def at_random(recording: Recording, timer: Timer, seed: int) -> Iterator[Trial]:
    shuffler = random.Random(seed)

    def shuffled(recorded: RecordedTask) -> list[Config]:
        default, *rest = recorded.timings
        return [default, *shuffler.sample(rest, len(rest))]

    return _task_by_task(recording, timer, shuffled)


def by_estimate(recording: Recording, timer: Timer, seed: int) -> Iterator[Trial]:
    return _task_by_task(recording, timer, lambda recorded: list(recorded.timings))


def planned(
    recording: Recording, timer: Timer, seed: int, kind: type[CostModel] = CostModel
) -> Iterator[Trial]:
    tasks = [(recorded.task, recorded.count) for recorded in recording.tasks]
    planner = Planner(
        tasks, recording.machine, seed=seed, spaces=recording.spaces(), model=kind(seed)
    )
    while (proposal := planner.propose()) and proposal.config:
        trial = timer(proposal.task_id, proposal.config)
        planner.observe(proposal, trial)
        yield trial


POLICIES: dict[str, Policy] = {
    "Random": at_random,
    "In the order of the estimate": by_estimate,
    "farm, without XGBoost": partial(planned, kind=Untrained),
    "farm": planned,
}


def noisy_timer(recording: Recording, seed: int) -> Timer:
    """For one seed, every policy meets the same luck with each config."""
    luck = random.Random(seed)
    drawn = {
        (recorded.task.id, config): luck.choice(timings)
        for recorded in recording.tasks
        for config, timings in recorded.timings.items()
    }
    return lambda task, config: Trial(task, config, SCOPE, Outcome.OK, drawn[task, config], "")


def excess(recording: Recording, trials: Sequence[Trial]) -> float:
    """How much slower the model is after these trials than with the best recorded configs."""
    ledgers: dict[str, Ledger] = defaultdict(Ledger)
    for trial in trials:
        ledgers[trial.task_id].add(trial)
    found = best = 0.0
    for recorded in recording.tasks:
        default = next(iter(recorded.timings))
        leaders = ledgers[recorded.task.id].leaders(FINALISTS, FINALIST_MARGIN)
        found += recorded.count * min(map(recorded.seconds, [default, *leaders]))
        best += recorded.count * min(map(recorded.seconds, recorded.timings))
    return found / best - 1


def mean_excess(
    recording: Recording, policy: Policy, budgets: Sequence[int], seeds: int
) -> list[float]:
    """After each of these numbers of trials."""
    rows = []
    for seed in range(seeds):
        search = policy(recording, noisy_timer(recording, seed), seed)
        trials = list(itertools.islice(search, max(budgets)))
        rows.append([excess(recording, trials[:budget]) for budget in budgets])
    return [statistics.mean(column) for column in zip(*rows, strict=True)]


def _task_by_task(
    recording: Recording, timer: Timer, order: Callable[[RecordedTask], list[Config]]
) -> Iterator[Trial]:
    queues = [[(each.task.id, config) for config in order(each)] for each in recording.tasks]
    for turn in itertools.zip_longest(*queues):
        yield from itertools.starmap(timer, filter(None, turn))


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark replay", description=__doc__)
    parser.add_argument("recording", nargs="?", type=Path, default=recordings.RECORDING)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args(argv)

    recording = recordings.read(options.recording)
    budgets = [trials * len(recording.tasks) for trials in TRIALS_PER_TASK]
    configs = sum(len(recorded.timings) for recorded in recording.tasks)
    print(f"{recording.about}: {len(recording.tasks)} tasks, {configs} configs.")
    print("Time above the best recorded configs.\n")
    others = {} if recording.machine.gpu else OTHER_CPUS
    foreign = {f"{name}'s estimate": recording.foreign(unit) for name, unit in others.items()}
    for title, played in {"Its own estimate": recording, **foreign}.items():
        title += f" (the defaults: {excess(played, []):.1%})"
        rows = [
            [name, *(f"{mean:.1%}" for mean in mean_excess(played, policy, budgets, options.seeds))]
            for name, policy in POLICIES.items()
        ]
        print_table([title, *(f"{budget} trials" for budget in budgets)], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
