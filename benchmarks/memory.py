"""Memory after 20,000 trials over that after 2,000.

By default four simulated devices answer at once and nothing is compiled, which takes minutes.
With --real, kernels are compiled and timed on this machine, which takes an hour or more.
"""

import argparse
import contextlib
import os
import sys
import tempfile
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


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark memory", description=__doc__)
    parser.add_argument("--trials", type=int, default=20_000)
    parser.add_argument("--real", action="store_true")
    options = parser.parse_args(argv)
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
