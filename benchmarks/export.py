"""Exports pretrained networks within the default tolerance, and gives their error on unseen input.

A file for `qnn` also runs on the emulated Hexagon, with the CPU fallback off. That says nothing of
its speed.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import onnxruntime

import farm
from benchmarks import hexagon, precision, subjects
from benchmarks.markdown import print_table
from farm.exporting.targets import TARGETS
from farm.networks import reference
from farm.precision import simulation
from farm.precision.folders import read_samples
from farm.verify.quantisation_error import quantisation_error

NETWORKS = ("resnet50", "mobilenetv2", "minilm")
HEADINGS = (
    *("Network", "For", "Work", "Error: judged", "Unseen, on the CPU"),
    *("Unseen, emulated Hexagon (the CPU on the same)", "Size, MB", "Export, s"),
)


def row(name: str, target: str, options: argparse.Namespace) -> list[object]:
    case = precision.make_case(name, precision.SIZES[name][0], options.work)
    subject, how = case.subject, farm.Preprocessing(pixels=case.pixels)
    model, started = subject.load(), time.monotonic()
    result = farm.export(
        subject.original_file(),
        subject.folder / f"{target}.onnx",
        target=target,
        shapes={spec.name: spec.shape for spec in model.inputs},
        calibrate=case.folders[0],
        preprocessing=how,
    )
    seconds, data = time.monotonic() - started, result.path.read_bytes()

    unseen = read_samples(case.folders[1], model, (), how)
    feeds = [*unseen.calibrating.values(), *unseen.judging.values()]
    settings = reference.fastest_options(1) if TARGETS[target].is_cpu else reference.plain_options()
    session = onnxruntime.InferenceSession(data, settings, providers=["CPUExecutionProvider"])
    on_cpu, expected = [session.run(None, f) for f in feeds], simulation.answers_of(model, feeds)
    emulated, few = "", slice(options.emulated)
    if target == "qnn":
        error = quantisation_error(hexagon.answers(data, feeds[few]), expected[few])
        emulated = f"{error:.3f} ({quantisation_error(on_cpu[few], expected[few]):.3f})"
    shares = sorted(result.work_shares.items(), key=lambda share: -share[1])
    return [
        *(name, target, ", ".join(f"{share:.0%} {form}" for form, share in shares)),
        *(f"{result.noise:.3f}", f"{quantisation_error(on_cpu, expected):.3f}", emulated),
        *(f"{result.file_bytes / 1e6:.1f}", f"{seconds:.0f}"),
    ]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark export", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--emulated", type=int, default=8, help="samples to run on the Hexagon")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)
    options.work = options.work.absolute() / "precision"
    rows = [row(name, target, options) for name in options.networks for target in options.targets]
    print_table(HEADINGS, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
