"""Memory after 20,000 trials over that after 2,000.

By default four simulated devices answer at once and nothing is compiled, which takes minutes.
With --real, kernels are compiled and timed on this machine, which takes an hour or more.

With --peak, it gives instead the most memory that all of farm's processes held at once, on two
cores: while tuning ResNet-50, and while building one convolution of a 1024x1024 image.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks import scaling, searches, simulated
from benchmarks.markdown import print_table
from farm.builds.builder import LibraryBuilder
from farm.frontend.loading import load_model
from farm.tuning.progress import Progress

LAYERS = 40


def varied_network(folder: Path) -> Path:
    """Convolutions that all differ. ResNet-50's spaces hold too few configs for this."""
    nodes = [f"x{n + 1} = Conv <pads = [1,1,1,1]> (x{n}, w{n})" for n in range(LAYERS)]
    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> '
        f"varied (float[1,64,28,28] x0) => (x{LAYERS}) {{ {' '.join(nodes)} }}"
    )
    for n in range(LAYERS):
        weights = np.random.default_rng(n).normal(0, 0.03, (68 + 4 * n, 64 + 4 * n, 3, 3))
        network.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype("f"), f"w{n}"))
    onnx.save(network, folder / "varied.onnx")
    return folder / "varied.onnx"


def resident_megabytes() -> tuple[float, float]:
    """Of this process, and of all that share its FARM_HOME."""
    own, others = psutil.Process().memory_info().rss, 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            same_home = process.environ().get("FARM_HOME") == os.environ["FARM_HOME"]
            if same_home and process.pid != os.getpid():
                others += process.memory_info().rss
    return own / 1e6, (own + others) / 1e6


def large_convolution(folder: Path) -> Path:
    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> '
        "large (float[1,3,1024,1024] x) => (y) { y = Conv <pads = [1,1,1,1]> (x, w) }"
    )
    weights = np.random.default_rng().normal(0, 0.2, (64, 3, 3, 3))  # never in the cache
    network.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype("f"), "w"))
    onnx.save(network, folder / "large.onnx")
    return folder / "large.onnx"


def peak_of(arguments: Sequence[object], home: Path) -> list[str]:
    """The seconds and megabytes of a command. A page that its processes share counts once."""
    (home / "devices.yaml").write_text("tracker: 127.0.0.1:0\ndashboard:\n")
    settings = {"FARM_HOME": str(home), "FARM_CONFIG": str(home / "devices.yaml")}
    command, started = [sys.executable, "-m", "farm", *map(str, arguments)], time.monotonic()
    with psutil.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as farm:
        farm.cpu_affinity(farm.cpu_affinity()[:2])
        family, peak = {farm}, 0
        while farm.poll() is None:
            held = 0
            with contextlib.suppress(psutil.Error):
                family.update(farm.children(recursive=True))
            for process in list(family):
                try:
                    held += process.memory_full_info().pss
                except psutil.Error:
                    family.remove(process)
            peak = max(peak, held)
            time.sleep(0.25)
    if farm.returncode:
        raise SystemExit(farm.returncode)
    return [f"{time.monotonic() - started:.0f}", f"{peak / 1e6:.0f}"]


def print_peaks(trials: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        tuning = ["tune", "resnet50", "--trials", trials]
        commands = {
            f"Tuning ResNet-50, {trials} trials": tuning,
            "Again, beside the first run's library": tuning,
            "Building the convolution": ["build", large_convolution(home), "-o", home / "out"],
        }
        rows = [[name, *peak_of(arguments, home)] for name, arguments in commands.items()]
    print_table(["", "Seconds", "Peak, MB"], rows)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark memory", description=__doc__)
    parser.add_argument("--trials", type=int, help="20,000, or 200 with --peak")
    parser.add_argument("--peak", action="store_true")
    parser.add_argument("--real", action="store_true")
    options = parser.parse_args(argv)
    options.trials = options.trials or (200 if options.peak else 20_000)
    if options.peak:
        print_peaks(options.trials)
        return
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(str(varied_network(Path(folder))))
    marks = [options.trials // 10, options.trials]
    readings: list[tuple[int, float, float]] = []

    def enough(progress: Progress) -> bool:
        if progress.trials >= marks[len(readings)]:
            readings.append((progress.trials, *resident_megabytes()))
        return len(readings) == len(marks)

    here = {"name": "here", "key": "local", "via": "local"}
    with searches.new_farm(here) if options.real else scaling.simulated_farm(4, 0) as farm:
        builder = LibraryBuilder if options.real else simulated.SimulatedBuilder
        searches.search(farm, model, builder, enough, compiles=options.real)
    early, late = readings
    rows = [[trials, f"{own:.0f}", f"{total:.0f}"] for trials, own, total in readings]
    print_table(
        ["Trials" if options.real else "Simulated trials", "The run, MB", "All processes, MB"],
        [*rows, ["Ratio", f"{late[1] / early[1]:.2f}", f"{late[2] / early[2]:.2f}"]],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
