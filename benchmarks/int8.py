"""Tunes networks that are already quantised, and times them against the peers in int8.

Each step leaves its results in the work folder, so that it can be repeated alone. With no step,
the tables are printed from what is there.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import homes, int8_models, networks, subjects
from benchmarks.markdown import print_table
from benchmarks.peers import Contest
from benchmarks.runtimes import INT8_PEERS

PEER_TITLES = ("ONNX Runtime", "OpenVINO", "MNN", "LiteRT")


def latency_row(contest: Contest) -> list[object]:
    def cell(name: str) -> str:
        if name in contest.rounds:
            return f"{contest.milliseconds(name):.2f}"
        return "wrong" if name in contest.errors else "can't run it"

    ratios = (contest.ratio("tuned", other) for other in (contest.fastest_peer, "untuned"))
    return [*map(cell, ("tuned", *INT8_PEERS)), *ratios]


def noise_row(contest: Contest) -> list[object]:
    names = ("tuned", *INT8_PEERS)
    return [f"{contest.errors[name]:.3f}" if name in contest.errors else "" for name in names]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark int8", description=__doc__)
    known = ", ".join(int8_models.MAKERS)
    parser.add_argument(
        "networks", nargs="*", default=list(int8_models.MAKERS), help=f"default: {known}"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", default="5m", help="the most for each tuning (default: 5m)")
    parser.add_argument("--seconds", type=float, default=20, help="for each contest with the peers")
    parser.add_argument("--steps", nargs="*", choices=networks.STEPS, default=networks.STEPS)
    parser.add_argument("--files", type=Path, help="where the networks are made (default: in WORK)")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    latency, noise, ratios = [], [], []
    for network in options.networks:
        if network in int8_models.MAKERS:
            network = str(int8_models.model_file(network, options.files or options.work / "int8"))
        subject = subjects.subject(network, options.work)
        for threads in options.threads:
            networks.run_steps(subject, threads, options)
            if (path := homes.home_of(subject, threads).folder / "contest.json").exists():
                contest = Contest.read(path)
                latency.append([subject.name, threads, *latency_row(contest)])
                ties = f"{subject.sample().tie_noise:.3f}"
                noise.append([subject.name, threads, *noise_row(contest), ties])
                ratios.append(contest.ratio("tuned", contest.fastest_peer).median)
    over = ("Over the fastest peer", "Tuned over untuned")
    print_table(("Network", "Threads", "farm, ms", *PEER_TITLES, *over), latency)
    print_table(("Network", "Threads", "farm's noise", *PEER_TITLES, "Near ties alone"), noise)
    networks.print_mean(ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
