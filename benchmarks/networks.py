"""Tunes networks from an empty database, builds them, and times them against the peers.

Each step leaves its results in the work folder, so that it can be repeated alone. With no step,
the tables are printed from what is there.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence

from benchmarks import homes, peers, subjects
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.peers import Contest
from benchmarks.runtimes import PEERS
from benchmarks.subjects import Subject

STEPS = ("tune", "build", "time")
LATENCY = (
    *("Network", "Threads", "farm, ms", "ONNX Runtime", "OpenVINO", "MNN"),
    *("Over the fastest peer", "Over ONNX Runtime", "Untuned, over ONNX Runtime", "Error"),
)
TUNING = ("Network", "Threads", "Tasks", "Trials", "Tuning, s", "Peak memory, GB", "Share of peak")


def run_steps(subject: Subject, threads: int, options: argparse.Namespace) -> None:
    home = homes.home_of(subject, threads)
    if "tune" in options.steps:
        subject.original_file()  # A download isn't tuning.
        shutil.rmtree(home.folder, ignore_errors=True)
        home.tune(subject, threads, *([f"--time={options.time}"] if options.time else []))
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
            f"{contest.milliseconds(name):.1f}" if name in contest.rounds else "wrong"
            for name in ("tuned", *PEERS)
        ),
        contest.ratio("tuned", contest.fastest_peer),
        contest.ratio("tuned", "onnxruntime"),
        contest.ratio("untuned", "onnxruntime"),
        f"{contest.errors['tuned']:.0e}",
    ]


def tuning_row(home: Home) -> list[object]:
    """All from the run itself, so that only timings of the same few minutes are compared.

    Flops are counted in the direct form, so Winograd and Strassen can take the share past 100%.
    """
    tuning, records = home.last_tuning(), home.records()
    seconds = records.selection.latency_ms / 1e3
    flops = sum(count * task.flops() for task, count in records.tasks)
    return [
        tuning.result["tasks"],
        tuning.result["trials"],
        f"{tuning.wall_seconds:.0f}",
        f"{tuning.peak_bytes / 1e9:.1f}",
        f"{flops / seconds / peak:.0%} of {peak / 1e9:.0f} GFLOPS"
        if (peak := records.peak_flops)
        else "unknown",
    ]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark networks", description=__doc__)
    parser.add_argument("networks", nargs="*", default=subjects.FIVE, help="default: all five")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", help="for each tuning, like 2m (default: until gains dry up)")
    parser.add_argument("--seconds", type=float, default=40, help="for each contest with the peers")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    latency, tuning = [], []
    for network in options.networks:
        subject = subjects.subject(network, options.work)
        for threads in options.threads:
            run_steps(subject, threads, options)
            home = homes.home_of(subject, threads)
            if (contest := home.folder / "contest.json").exists():
                latency.append([subject.name, threads, *latency_row(Contest.read(contest))])
            if (home.folder / "tuning.json").exists():
                tuning.append([subject.name, threads, *tuning_row(home)])
    print("Ratios are medians over the rounds, with the quartiles.\n")
    print_table(LATENCY, latency)
    print_table(TUNING, tuning)


if __name__ == "__main__":
    main(sys.argv[1:])
