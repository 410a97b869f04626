"""Times built libraries in turn with ONNX Runtime, OpenVINO and others; tunes nothing.

Each peer first tries its settings, and competes with the fastest that gives the right answer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks import runtimes, subjects
from benchmarks.markdown import print_table
from benchmarks.runtimes import INT8_PEERS, PEERS, Call
from benchmarks.subjects import Sample, Subject
from benchmarks.turns import Ratio, time_in_turn

# A peer that is further off than this isn't computing the same model in float32.
PEER_ERROR_LIMIT = 1e-2
# In int8 it may have this many times the noise of near ties. That is more than farm allows itself,
# since a peer may round in other places than the model says.
PEER_NOISE_MARGIN = 3


@dataclass(frozen=True)
class Contest:
    """By library or peer: the milliseconds of each round, the error, and a peer's setting.

    A peer whose answer is wrong has only an error.
    """

    rounds: dict[str, list[float]]
    errors: dict[str, float]
    settings: dict[str, str]

    def milliseconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def ratio(self, name: str, other: str) -> Ratio:
        return Ratio.of(self.rounds[name], self.rounds[other])

    @property
    def fastest_peer(self) -> str:
        return min(self.settings, key=self.milliseconds)

    @staticmethod
    def read(path: Path) -> "Contest":
        return Contest(**json.loads(path.read_text(encoding="utf-8")))


def compete_apart(
    subject: Subject, libraries: Mapping[str, Path], threads: int, seconds: float, result: Path
) -> Contest:
    """In a new process, since TVM's thread count is fixed once it has run a kernel."""
    command = [sys.executable, "-m", "benchmarks.peers", subject.source]
    command += [f"{name}={path}" for name, path in libraries.items()]
    command += [f"--threads={threads}", f"--seconds={seconds}", f"--save={result}"]
    command += [f"--work={subject.folder.parent}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return Contest.read(result)


def compete(
    subject: Subject,
    libraries: Mapping[str, Path],
    peers: Sequence[str],
    threads: int,
    seconds: float,
) -> Contest:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    sample = subject.sample()
    limit = max(PEER_ERROR_LIMIT, PEER_NOISE_MARGIN * (sample.tie_noise or 0))
    calls, settings, wrong = {}, {}, {}
    for peer in peers or (PEERS if sample.tie_noise is None else INT8_PEERS):
        try:
            variants = INT8_PEERS[peer](subject, threads)
        except NotImplementedError as reason:
            print(f"{peer} can't run {subject.name}: {reason}", file=sys.stderr)
            continue
        errors = {name: _error(call, sample) for name, call in variants.items()}
        right = {name: call for name, call in variants.items() if errors[name] < limit}
        if not right:
            wrong[peer] = min(errors.values())
            print(f"{peer} gives a wrong answer for {subject.name}; left out", file=sys.stderr)
            continue
        audition = time_in_turn(right, seconds=0, rounds=3)
        settings[peer] = min(audition, key=lambda name: min(audition[name]))
        calls[peer] = right[settings[peer]]
    calls |= {name: runtimes.library(path, subject) for name, path in libraries.items()}
    rounds = time_in_turn(calls, seconds)
    errors = {name: _error(call, sample) for name, call in calls.items()}
    return Contest(rounds, errors | wrong, settings)


def _error(call: Call, sample: Sample) -> float:
    """The largest error, relative to the range of its output. Of a quantised model, the noise."""
    if sample.tie_noise is not None:
        return sample.noise(call())
    errors = [
        np.abs(np.reshape(actual, expected.shape) - expected).max() / np.ptp(expected)
        for actual, expected in zip(call(), sample.outputs.values(), strict=True)
    ]
    return float(np.max(errors))


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark peers", description=__doc__)
    parser.add_argument("network", help=f"{', '.join(subjects.FIVE)} or an ONNX file")
    parser.add_argument("libraries", nargs="*", metavar="[NAME=]MODEL.SO")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="for all the rounds together")
    parser.add_argument("--peers", nargs="+", choices=INT8_PEERS, default=[], help="default: all")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write every round as JSON")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    named = (text.rpartition("=") for text in options.libraries)
    libraries = {name or path: Path(path) for name, _, path in named}
    subject = subjects.subject(options.network, options.work)
    contest = compete(subject, libraries, options.peers, options.threads, options.seconds)
    if options.save:
        options.save.write_text(json.dumps(asdict(contest)), encoding="utf-8")
    print_table(
        [f"{subject.name}, threads: {options.threads}", "ms", "Over the fastest peer", "Error"],
        [
            [
                f"{name} ({contest.settings[name]})" if name in contest.settings else name,
                f"{contest.milliseconds(name):.2f}",
                contest.ratio(name, contest.fastest_peer),
                f"{contest.errors[name]:.0e}",
            ]
            for name in contest.rounds
        ],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
