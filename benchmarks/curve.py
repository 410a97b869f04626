"""Plots latency against tuning time, for runs that `networks` has made.

A sum of best timings would flatter the search with every lucky one. So a library is built from
the configs that led at each moment, and all are timed in turn with the final one and the peers.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import homes, peers, subjects
from benchmarks.markdown import print_table
from benchmarks.peers import Contest
from benchmarks.subjects import Subject
from farm.frontend import lowering
from farm.link import library
from farm.link.variant import Variant
from farm.settings import Settings
from farm.toolchains import toolchain_for


def measure(subject: Subject, threads: int, at: Sequence[int], seconds: float) -> Contest:
    home = homes.home_of(subject, threads)
    tuning, records = home.last_tuning(), home.records()
    target, end = records.device_class.target, round(tuning.wall_seconds)
    lowered, toolchain = lowering.lower(subject.load()), toolchain_for(target, Settings())
    libraries = {"0": home.folder / "untuned" / "model.so"}
    for moment in sorted(moment for moment in at if 0 < moment < end):
        so_far = (trial for trial in records.trials if trial.created <= tuning.started + moment)
        path = libraries[str(moment)] = home.folder / f"after-{moment}s.so"
        variant = Variant(lowered, homes.leaders(so_far), target, threads)
        library.build_library([variant], toolchain, path)
    libraries[str(end)] = home.folder / "tuned" / "model.so"
    return peers.compete_apart(subject, libraries, threads, seconds, home.folder / "curve.json")


def moments(contest: Contest) -> list[str]:
    return sorted((name for name in contest.rounds if name.isdigit()), key=int)


def plot(contests: Mapping[str, Contest], threads: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="the fastest peer")
    for network, contest in contests.items():
        times = [int(name) for name in moments(contest)]
        ratios = [contest.ratio(name, contest.fastest_peer) for name in moments(contest)]
        (line,) = axes.plot(times, [ratio.median for ratio in ratios], marker="o", label=network)
        low, high = [ratio.low for ratio in ratios], [ratio.high for ratio in ratios]
        axes.fill_between(times, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_title(f"Threads: {threads}. Medians of the rounds, with quartiles", fontsize=10)
    axes.set_xlabel("Seconds of tuning, from an empty database")
    axes.set_ylabel("Latency over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark curve", description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet50"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--at", type=int, nargs="+", default=[30, 60, 120], metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=60, help="for each contest")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: in the work folder")
    parser.add_argument("--again", action="store_true", help="only draw the last results again")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    contests = {}
    for network in options.networks:
        subject = subjects.subject(network, options.work)
        contests[subject.name] = (
            Contest.read(homes.home_of(subject, options.threads).folder / "curve.json")
            if options.again
            else measure(subject, options.threads, options.at, options.seconds)
        )
    path = options.plot or options.work / "tuning-time.png"
    plot(contests, options.threads, path)
    print_table(
        ["Network", "Tuning, s", "ms", "Over the final library", "Over the fastest peer"],
        [
            [
                network,
                moment,
                f"{contest.milliseconds(moment):.1f}",
                contest.ratio(moment, moments(contest)[-1]),
                contest.ratio(moment, contest.fastest_peer),
            ]
            for network, contest in contests.items()
            for moment in moments(contest)
        ],
    )
    print(f"The plot is {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
