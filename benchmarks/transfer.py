"""Tunes ResNet-50 at another size, from an empty database and with ResNet-50 already in it.

Both runs are judged by one yardstick: every config that led its task at some point is timed
again, in turn with the task's others. Needs the ResNet-50 run of `networks`.
"""

import argparse
import shutil
import sqlite3
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from benchmarks import homes, subjects
from benchmarks.homes import Home
from benchmarks.kernel_timing import KernelTimer
from benchmarks.markdown import print_table
from benchmarks.subjects import Subject
from farm import backends
from farm.backends import space
from farm.frontend import lowering
from farm.ir.config import Config
from farm.records import Trial
from farm.search.ledger import Ledger

MARGINS = (0.05, 0.02)
ROUNDS = 15

Leaders = list[dict[str, Config]]


def leaders_by_trial(defaults: Mapping[str, Config], trials: Sequence[Trial]) -> Leaders:
    """The model's configs before the first trial, and after each."""
    ledgers: dict[str, Ledger] = defaultdict(Ledger)
    steps = [dict(defaults)]
    for trial in trials:
        ledgers[trial.task_id].add(trial)
        best = ledgers[trial.task_id].fastest or defaults[trial.task_id]
        steps.append({**steps[-1], trial.task_id: best})
    return steps


def latency_by_trial(subject: Subject, runs: Mapping[str, Home]) -> dict[str, list[float]]:
    """The sum of the leaders' timings, in seconds."""
    records = {name: home.records() for name, home in runs.items()}
    first = next(iter(records.values()))
    target, threads = first.device_class.target, first.run.scope.threads
    machine = backends.machine_for(target, threads)
    kernels = lowering.lower(subject.load()).kernels
    defaults = {key: space.default_config(kernel.task, machine) for key, kernel in kernels.items()}
    leaders = {
        name: leaders_by_trial(defaults, [trial for trial in record.trials if not trial.final])
        for name, record in records.items()
    }
    timer, seconds = KernelTimer(target, threads), {}
    for key, kernel in kernels.items():
        configs = dict.fromkeys(step[key] for steps in leaders.values() for step in steps)
        for config, samples in timer.measure(kernel, list(configs), ROUNDS).items():
            seconds[key, config] = kernel.count * statistics.median(samples)
    return {
        name: [sum(seconds[choice] for choice in step.items()) for step in steps]
        for name, steps in leaders.items()
    }


def trials_to_reach(latencies: Sequence[float], goal: float) -> int | str:
    return next((trials for trials, now in enumerate(latencies) if now <= goal), "never")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark transfer", description=__doc__)
    parser.add_argument("--network", default="resnet50", help="a built-in image network")
    parser.add_argument("--size", type=int, default=160, help="the other height and width")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, help="for each run (default: until gains dry up)")
    parser.add_argument("--again", action="store_true", help="only judge the last runs again")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    original = subjects.subject(options.network, options.work)
    source = homes.home_of(original, options.threads)
    source.last_tuning()
    (image,) = original.sample().inputs
    subject = replace(original, shapes={image: (1, 3, options.size, options.size)})
    runs = {name: Home(source.folder / f"{name}-{options.size}") for name in ("empty", "warm")}
    if not options.again:
        for home in runs.values():
            shutil.rmtree(home.folder, ignore_errors=True)
            home.folder.mkdir()
        with (
            closing(sqlite3.connect(source.database)) as tuned,
            closing(sqlite3.connect(runs["warm"].database)) as copy,
        ):
            tuned.backup(copy)
        budget = [f"--trials={options.trials}"] if options.trials else []
        for home in runs.values():
            home.tune(subject, options.threads, *budget)

    latencies = latency_by_trial(subject, runs)
    final = min(curve[-1] for curve in latencies.values())
    print("Latency is the sum of kernel timings; the final one is the better run's.\n")
    print_table(
        ["Database", "Trials", "Untuned, ms", "Tuned, ms"]
        + [f"Trials to within {margin:.0%} of final" for margin in MARGINS],
        [
            [name, len(curve) - 1, f"{curve[0] * 1e3:.1f}", f"{curve[-1] * 1e3:.1f}"]
            + [trials_to_reach(curve, final * (1 + margin)) for margin in MARGINS]
            for name, curve in latencies.items()
        ],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
