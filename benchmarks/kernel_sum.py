"""The sum of a tuned network's kernels, each timed alone as in tuning, over the whole model's time.

The two are timed in turn, since a machine's speed can change between a run's search and its end.
`networks` tunes and builds what this needs.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence

from benchmarks import homes, runtimes, subjects
from benchmarks.kernel_timing import KernelTimer
from benchmarks.markdown import print_table
from benchmarks.subjects import Subject
from benchmarks.turns import MIN_ROUNDS, Ratio
from farm.compiler import lowering
from farm.devices.local import local_class


def measure(subject: Subject, threads: int, seconds: float) -> Ratio:
    home, timer = homes.home_of(subject, threads), KernelTimer(local_class().target, threads)
    configs = home.records().selection.configs
    kernels = [
        (kernel.count, timer.load(kernel, configs[task_id]))
        for task_id, kernel in lowering.lower(subject.load()).kernels.items()
    ]
    model = runtimes.library(home.folder / "tuned" / "model.so", subject)
    sums: list[float] = []
    wholes = []
    deadline = time.monotonic() + seconds
    while len(sums) < MIN_ROUNDS or time.monotonic() < deadline:
        sums.append(sum(count * _seconds(call) for count, call in kernels))
        wholes.append(_seconds(model))
    return Ratio.of(sums, wholes)


def _seconds(call: Callable[[], object]) -> float:
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=3))


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark kernel_sum", description=__doc__)
    parser.add_argument("networks", nargs="*", default=subjects.FIVE, help="default: all five")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10, help="for each network")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)
    chosen = (subjects.subject(network, options.work) for network in options.networks)
    print_table(
        ["Network", "Kernels' sum over the model"],
        [[subject.name, measure(subject, options.threads, options.seconds)] for subject in chosen],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
