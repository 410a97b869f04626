"""Tunes networks from an empty database, builds them, and times them against the peers.

Each step leaves its results in the work folder, so that it can be repeated alone. With no step,
the tables are printed from what is there.
"""

import argparse
import math
import shutil
import statistics
import sys
from collections.abc import Sequence

from benchmarks import homes, peers, subjects
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.peers import Contest
from benchmarks.runtimes import PEERS
from benchmarks.subjects import Subject
from farm.report.words import figure

STEPS = ("tune", "build", "time")
LATENCY = (
    *("Network", "Threads", "farm, ms", "ONNX Runtime", "OpenVINO", "MNN"),
    *("Over the fastest peer", "Tuned over untuned", "Error"),
)
TUNING = (
    *("Network", "Threads", "Tasks", "Trials", "Tuning, s", "Peak memory, GB", "Share of peak"),
    "Kernels' sum over the model",
)


def run_steps(subject: Subject, threads: int, options: argparse.Namespace) -> None:
    home = homes.home_of(subject, threads)
    if "tune" in options.steps:
        subject.original_file()  # A download isn't tuning.
        shutil.rmtree(home.folder, ignore_errors=True)
        home.tune(subject, threads, f"--time={options.time}")
    if "build" in options.steps:
        for name, flags in (("tuned", []), ("untuned", ["--untuned"])):
            home.run("build", *subject.arguments, f"--threads={threads}", *flags, "-o", name)
    if "time" in options.steps:
        libraries = {name: home.folder / name / "model.so" for name in ("tuned", "untuned")}
        result = home.folder / "contest.json"
        peers.compete_apart(subject, libraries, threads, options.seconds, result)


def latency_row(contest: Contest) -> list[object]:
    return [
        *(
            figure(contest.milliseconds(name)) if name in contest.rounds else "wrong"
            for name in ("tuned", *PEERS)
        ),
        contest.ratio("tuned", contest.fastest_peer),
        f"{contest.ratio('tuned', 'untuned').median:.2f}",
        f"{contest.errors['tuned']:.0e}",
    ]


def tuning_row(home: Home) -> list[object]:
    """All from the run itself, so that only timings of the same few minutes are compared.

    Flops are counted in the direct form, so Winograd and Strassen can take the share past 100%.
    """
    tuning, records = home.last_tuning(), home.records()
    seconds = records.selection.latency_ms / 1e3
    flops = sum(count * task.flops() for task, count in records.tasks)
    # A task whose final didn't fit the time counts with its timing alone.
    timed = sorted((t for t in records.trials if t.seconds), key=lambda t: t.final)
    finals = {(t.task_id, t.config): t.seconds for t in timed}
    configs = records.selection.configs
    kernels = sum(
        n * finals.get((task.id, configs.get(task.id)), math.nan) for task, n in records.tasks
    )
    return [
        tuning.result["tasks"],
        tuning.result["trials"],
        f"{tuning.wall_seconds:.0f}",
        f"{tuning.peak_bytes / 1e9:.1f}",
        f"{flops / seconds / peak:.0%}" if (peak := records.peak_flops) else "unknown",
        f"{kernels / seconds:.2f}",
    ]


def print_mean(ratios: Sequence[float]) -> None:
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Over the fastest peer, in the geometric mean: {mean:.2f}\n")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark networks", description=__doc__)
    parser.add_argument("networks", nargs="*", default=subjects.FIVE + subjects.EXPORTED)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", default="3m", help="for each tuning (default: 3m)")
    parser.add_argument("--seconds", type=float, default=40, help="for each contest with the peers")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    latency, tuning, ratios = [], [], []
    for network in options.networks:
        subject = subjects.subject(network, options.work)
        for threads in options.threads:
            run_steps(subject, threads, options)
            home = homes.home_of(subject, threads)
            if (path := home.folder / "contest.json").exists():
                contest = Contest.read(path)
                latency.append([subject.name, threads, *latency_row(contest)])
                ratios.append(contest.ratio("tuned", contest.fastest_peer).median)
            if (home.folder / "tuning.json").exists():
                tuning.append([subject.name, threads, *tuning_row(home)])
    print_table(LATENCY, latency)
    print_mean(ratios)
    print_table(TUNING, tuning)


if __name__ == "__main__":
    main(sys.argv[1:])
