"""Lowers float networks within the default tolerance, and gives their speed and their noise.

The part `int8` tunes on this machine, and times against the peers in float32. `float16` runs small
sizes on an emulated Cortex-A76. `digits` gives a classifier's accuracy on labelled data.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks import peers, precision_models, precision_samples, subjects
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.precision_samples import OTHER_PHOTOS, PHOTOS
from benchmarks.subjects import Subject
from farm.measure import host_model
from farm.precision import simulation
from farm.precision.folders import read_samples
from farm.precision.recipe import Recipe
from farm.verify.quantisation_error import quantisation_error, top1_agreement
from farm.vision.images import Preprocessing

PARTS = ("int8", "float16", "digits")
# Pixels or tokens: at full size, and under emulation.
SIZES = {"resnet50": (224, 64), "mobilenetv2": (224, 64), "minilm": (128, 16), "vit": (224, 32)}
SAMPLES, DIGIT_ROWS = 32, 15
CORTEX_A76 = {
    "name": "emulated",
    "key": "arm64",
    "via": "local",
    "threads": 1,
    "emulator": "qemu-aarch64 -cpu cortex-a76 -L /usr/aarch64-linux-gnu",
    "target": {"mtriple": "aarch64-unknown-linux-gnu", "mcpu": "cortex-a76"},
}
HEADINGS = {
    "int8": (
        *("Network", "Threads", "int8, ms", "Over farm's float32", "Over the fastest peer"),
        *(
            "Work in int8",
            "Noise: judged",
            "Unseen, alike",
            "Other photos",
            "Size, MB",
            "Tuning, s",
        ),
    ),
    "float16": ("Network", "Pixels or tokens", "Work in float16", "Noise", "Tolerance", "Size, MB"),
    "digits": ("Precision", "Work lowered", "Right", "Accuracy", "Noise", "Size, kB"),
}


@dataclass(frozen=True)
class Case:
    """The first of `folders` calibrates. The others are unseen: alike, then unlike."""

    subject: Subject
    folders: list[Path]
    pixels: str = "imagenet"

    def flags(self, precision: str) -> list[str]:
        return [
            f"--precision={precision}",
            f"--calibrate={self.folders[0]}",
            f"--pixels={self.pixels}",
        ]


def make_case(name: str, size: int, work: Path) -> Case:
    is_built_in, data = name in ("resnet50", "minilm"), work / "samples"
    source = name if is_built_in else str(precision_models.model_file(name, size, work))
    subject = replace(subjects.subject(source, work), folder=work / f"{name}-{size}")
    subject.folder.mkdir(exist_ok=True)
    if name == "minilm":
        folders = [
            precision_samples.save_passages(data / f"text-{size}-{seed}", size, SAMPLES, seed)
            for seed in range(2)
        ]
        return Case(replace(subject, shapes={"input_ids": (1, size)}), folders)
    folders = [
        precision_samples.save_crops(data / f"photos-{seed}", photos, SAMPLES, seed)
        for seed, photos in enumerate((PHOTOS, PHOTOS, OTHER_PHOTOS))
    ]
    shapes = {"data": (1, 3, size, size)} if is_built_in else {}
    return Case(replace(subject, shapes=shapes), folders, "-1..1" if name == "vit" else "imagenet")


def empty_home(folder: Path) -> Home:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return Home(folder)


def unseen_noise(case: Case, library: Path, threads: int) -> list[str]:
    """For each folder that tuning didn't see, with the agreement in top-1 of a classifier."""
    model, cells = case.subject.load(), []
    how = Preprocessing(pixels=case.pixels)
    with host_model.running(library, threads, 600) as run:
        for folder in case.folders[1:]:
            samples = read_samples(folder, model, (), how)
            feeds = [*samples.calibrating.values(), *samples.judging.values()]
            actual = [run([feed[spec.name] for spec in model.inputs]) for feed in feeds]
            expected = simulation.answers(model, Recipe(), feeds)
            top1 = top1_agreement(actual, expected)
            same = "" if top1 is None else f" (top-1 {top1:.0%})"
            cells.append(f"{quantisation_error(actual, expected):.3f}{same}")
    return [*cells, ""][:2]


def int8_row(name: str, threads: int, options: argparse.Namespace) -> list[object]:
    case = make_case(name, SIZES[name][0], options.work)
    subject = case.subject
    home = empty_home(subject.folder / f"int8-{threads}")
    subject.original_file()  # A download isn't tuning.
    tuning = home.tune(subject, threads, f"--time={options.time}", *case.flags("int8"))
    libraries = {kind: home.folder / kind / "model.so" for kind in ("int8", "float32")}
    for kind in libraries:
        flags = f"--threads={threads}", f"--precision={kind}"
        home.run("build", *subject.arguments, *flags, "-o", kind)
    record = home.folder / "contest.json"
    contest = peers.compete_apart(subject, libraries, threads, options.seconds, record)
    result = tuning.result
    return [
        *(name, threads, f"{contest.milliseconds('int8'):.1f}", contest.ratio("int8", "float32")),
        f"{contest.ratio('int8', contest.fastest_peer)}, {contest.fastest_peer}",
        f"{sum(s for form, s in result['work_shares'].items() if form.startswith('int8')):.0%}",
        f"{result['noise']:.3f}",
        *unseen_noise(case, libraries["int8"], threads),
        f"{result['library_bytes'] / 1e6:.1f}",
        f"{tuning.wall_seconds:.0f}",
    ]


def float16_row(name: str, work: Path) -> list[object]:
    size = SIZES[name][1]
    case = make_case(name, size, work)
    home = empty_home(case.subject.folder / "float16")
    (home.folder / "devices.yaml").write_text(json.dumps({"devices": [CORTEX_A76]}))
    result = home.tune(case.subject, 1, "--trials=0", *case.flags("float16")).result
    share, megabytes = result["work_shares"].get("float16", 0), result["library_bytes"] / 1e6
    figures = f"{share:.0%}", f"{result['noise']:.4f}", result["tolerance"], f"{megabytes:.1f}"
    return [name, size, *figures]


def digits_rows(work: Path) -> list[list[object]]:
    """A perceptron, trained and calibrated on one half of the digits and tested on the other."""
    from sklearn import datasets, model_selection, neural_network

    pixels, labels = datasets.load_digits(return_X_y=True)
    seen, unseen, taught, right = model_selection.train_test_split(
        np.float32(pixels / 16), labels, test_size=60 * DIGIT_ROWS, random_state=0
    )
    trained = neural_network.MLPClassifier((256, 256), random_state=0).fit(seen, taught)
    home = empty_home(work / "digits")
    path, folder = home.folder / "digits.onnx", home.folder / "samples"
    onnx.save(precision_models.perceptron(trained.coefs_, trained.intercepts_, DIGIT_ROWS), path)
    folder.mkdir()
    for number, batch in enumerate(np.split(seen[: SAMPLES * DIGIT_ROWS], SAMPLES)):
        np.save(folder / f"{number}.npy", batch)
    rows, answers = [], {}
    for kind in ("float32", "int8"):
        flags = [f"--precision={kind}", f"--calibrate={folder}"]
        result = home.tune(subjects.subject(str(path), work), 1, "--trials=10", *flags).result
        home.run("build", str(path), "--threads=1", f"--precision={kind}", "-o", kind)
        with host_model.running(home.folder / kind / "model.so", 1, 60) as run:
            answers[kind] = [run([batch]) for batch in unseen.reshape(-1, DIGIT_ROWS, 64)]
        count = np.sum(np.argmax(answers[kind], axis=-1).ravel() == right)
        lowered = sum(share for form, share in result["work_shares"].items() if form != "float32")
        rows.append(
            [
                *(kind, f"{lowered:.0%}", f"{count} of {len(right)}", f"{count / len(right):.1%}"),
                f"{quantisation_error(answers[kind], answers['float32']):.4f}",
                f"{result['library_bytes'] / 1e3:.0f}",
            ]
        )
    return rows


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark precision", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--networks", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", default="5m", help="for each tuning in int8 (default: 5m)")
    parser.add_argument("--seconds", type=float, default=20, help="for each contest with the peers")
    subjects.add_work_option(parser)
    options = parser.parse_args(argv)
    options.work = options.work.absolute() / "precision"

    def rows(part: str) -> list[list[object]]:
        if part == "int8":
            return [int8_row(n, t, options) for n in options.networks for t in options.threads]
        if part == "float16":
            return [float16_row(name, options.work) for name in options.networks]
        return digits_rows(options.work)

    for part in options.parts:
        print_table(HEADINGS[part], rows(part))


if __name__ == "__main__":
    main(sys.argv[1:])
