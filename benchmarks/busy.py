"""Times a library on its own threads beside busy loops, in turn with ONNX Runtime.

An app shares its cores with other work. The library has default configs.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

import farm
from benchmarks import runtimes, subjects
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.turns import Ratio, time_in_turn
from farm.report.words import figure


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark busy", description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet50", "mobilenetv2", "minilm"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--loops", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)

    rows = []
    for network in options.networks:
        subject = subjects.subject(network, options.work)
        home, inputs = Home(subject.folder / "busy"), subject.sample().inputs
        home.run("build", *subject.arguments, f"--threads={options.threads}", "-o", "out")
        with farm.load(home.folder / "out") as model:
            calls = {
                "farm": lambda model=model, inputs=inputs: model(**inputs),
                "peer": runtimes.onnx_runtime(subject, options.threads)["fixed shapes"],
            }
            for count in options.loops:
                with busy_loops(count):
                    ours, theirs = time_in_turn(calls, options.seconds).values()
                medians = (figure(statistics.median(each)) for each in (ours, theirs))
                rows.append([subject.name, count, *medians, Ratio.of(ours, theirs)])
    print_table(["Network", "Busy loops", "farm, ms", "ONNX Runtime", "Over ONNX Runtime"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
