"""A shipped library's size, memory and start, and the first build for an architecture.

Nothing is tuned: the libraries have default configs. Each first answer comes from a new process,
with the file in the system's cache. Its memory is the resident peak, mapped files included, above
that of the process with the runtime imported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import yaml

from benchmarks import precision_samples
from benchmarks.first_answer import RUNTIMES
from benchmarks.homes import Home
from benchmarks.markdown import print_table
from benchmarks.subjects import Subject, add_work_option, subject
from farm.devices.local import local_class

PARTS = ("sizes", "lengths", "int8", "start", "cold")
NETWORKS = ("resnet50", "minilm")
LENGTHS = (16, 32, 64, 128, 256)
ROOT = Path(__file__).parents[1]
_MOST_NOISE = 1e-4


def build(network: Subject, label: str, threads: int, *options: str) -> Path:
    home = Home(network.folder / "shipping")
    home.run("build", network.source, "--untuned", f"--threads={threads}", *options, "-o", label)
    return home.folder / label / "model.so"


def size_rows(parts: Sequence[str], work: Path, threads: int) -> Iterator[list[str]]:
    def row(title: str, name: str, limit: float, label: str, *options: str) -> list[str]:
        network = subject(name, work)
        ours = build(network, label, threads, *options).stat().st_size
        original = network.original_file().stat().st_size
        sizes = f"{ours / 1e6:.1f}", f"{original / 1e6:.1f}", f"{ours / original:.3f}"
        return [title, *sizes, str(limit)]

    if "sizes" in parts:
        yield from (row(name, name, 1.1, "float32") for name in NETWORKS)
    if "lengths" in parts:
        shapes = (f"--shape=input_ids=1x{length}" for length in LENGTHS)
        yield row(f"minilm at {len(LENGTHS)} lengths", "minilm", 1.2, "lengths", *shapes)
    if "int8" in parts:
        photos = precision_samples.save_crops(work / "photos", precision_samples.PHOTOS[:5], 10, 0)
        options = "--precision=int8", f"--calibrate={photos}"
        yield row("resnet50 in int8", "resnet50", 0.4, "int8", *options)


def first_answer(runtime: str, file: Path, network: Subject, threads: int) -> tuple[float, float]:
    """Seconds, and peak bytes. Only a right answer counts."""
    sample = network.sample()
    arguments = runtime, str(file), str(network.folder), str(threads)
    command = [sys.executable, "-m", "benchmarks.first_answer", *arguments]
    seconds, peak = json.loads(subprocess.check_output(command, cwd=ROOT))
    noise = sample.noise(list(np.load(network.folder / "answer.npz").values()))
    if not noise <= _MOST_NOISE:
        sys.exit(f"{runtime} gave a wrong answer for {network.name}: its noise is {noise:.1e}.")
    return seconds, peak


def start_rows(network: Subject, threads: int, repeats: int) -> Iterator[list[str]]:
    library = build(network, "float32", threads)
    files = dict.fromkeys(RUNTIMES, library) | {"ONNX Runtime": network.original_file()}
    rounds = [
        [first_answer(runtime, file, network, threads) for runtime, file in files.items()]
        for _ in range(repeats)
    ]
    for runtime, figures in zip(files, zip(*rounds, strict=True), strict=True):
        seconds, peak = map(statistics.median, zip(*figures, strict=True))
        yield [network.name, runtime, f"{peak / 1e6:.0f}", f"{1e3 * seconds:.0f}"]


def cold_seconds(checkout: Path, *arguments: str) -> float:
    """Of one command of that checkout's farm, with an empty cache and one device."""
    # `env` emulates nothing, but makes the device use the agent, as a board does.
    target = {"mtriple": local_class().target.mtriple}
    device = {"name": "board", "key": "board", "via": "local", "emulator": "env", "target": target}
    settings = {"tracker": "127.0.0.1:0", "dashboard": None, "devices": [device]}
    text = '<ir_version: 10, opset_import: ["": 17]> g (float[8] x) => (float[8] y) {y = Relu (x)}'
    with tempfile.TemporaryDirectory() as folder:
        if arguments[0] == "up":
            Path(folder, "devices.yaml").write_text(yaml.safe_dump(settings))
        onnx.save(onnx.parser.parse_model(text), Path(folder, "m.onnx"))
        places = {"FARM_HOME": f"{folder}/home", "FARM_CACHE": f"{folder}/cache"}
        environment = {**os.environ, **places, "PYTHONPATH": str(checkout.absolute())}
        environment.pop("FARM_CONFIG", None)

        def farm(*words: str, check: bool = True) -> None:
            command = [sys.executable, "-m", "farm", *words]
            subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=check)

        start = time.perf_counter()
        try:
            farm(*arguments)
            return time.perf_counter() - start
        finally:
            farm("down", check=False)


def cold_rows(against: Path | None) -> Iterator[list[str]]:
    bundle = "build", "m.onnx", "--bundle", "-o", "out"
    for title, command in (("`farm up`", ("up", "--detach")), ("`--bundle`", bundle)):
        ours = cold_seconds(ROOT, *command)
        theirs = cold_seconds(against, *command) if against else None
        compared = [f"{theirs:.0f}", f"{ours / theirs:.2f}"] if theirs else ["", ""]
        yield [title, f"{ours:.0f}", *compared]
    yield ["`--bundle --name`", f"{cold_seconds(ROOT, *bundle, '--name=net'):.0f}", "", ""]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark shipping", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5, help="first answers for each median")
    parser.add_argument("--against", type=Path, help="another checkout, to time its cold builds")
    add_work_option(parser)
    options = parser.parse_args(argv)
    work, threads = options.work.absolute(), options.threads

    if sizes := list(size_rows(options.parts, work, threads)):
        print_table(["Library", "MB", "ONNX file, MB", "Ratio", "Goal"], sizes)
    if "start" in options.parts:
        networks = [subject(name, work) for name in NETWORKS]
        rows = [row for each in networks for row in start_rows(each, threads, options.repeats)]
        print_table(["Network", "Through", "Peak above idle, MB", "First answer, ms"], rows)
    if "cold" in options.parts:
        rows = list(cold_rows(options.against))
        print_table(["From an empty cache", "Seconds", "The other checkout", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
