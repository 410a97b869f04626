"""Records this machine's timing noise, and replays it through the test for regressions.

A reading is what a night takes: the fastest of 25 samples of a library that farm built, each after
a pass to warm up, and the same of the peak kernel.
tests/nightly/noise/ holds such recordings.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.markdown import print_table
from farm.nightly import regression
from farm.nightly.regression import Reading

SAMPLES = 25
# The least that a reading takes, and so how many readings lie between a night's timings.
_READING_SECONDS = 0.5
_LAG = round(regression.SECONDS_BETWEEN_TIMINGS / _READING_SECONDS)
_NETWORK = """<ir_version: 10, opset_import: ["": 17]>
noise (float[1,128,14,14] x) => (float[1,128,14,14] y) {
    a = Conv <pads = [1,1,1,1]> (x, w0)
    b = Relu (a)
    c = Conv <pads = [1,1,1,1]> (b, w1)
    d = Relu (c)
    y = Conv <pads = [1,1,1,1]> (d, w2)
}"""


def play(
    readings: Sequence[Reading], slowdown: float = 0.1
) -> tuple[list[bool], list[bool], list[bool]]:
    """For each night: whether it raised a false alarm, and whether a slowdown that began with it
    would have been caught that night, if it were the model's and if it were the device's.

    Each reading opens one night, in a random order: real nights are too far apart to be alike.
    """
    nights: list[Reading] = []
    models, devices = [], []
    for start in random.Random(0).sample(range(len(readings)), len(readings)):
        earlier = nights[-regression.NIGHTS_READ :]
        timings = [readings[(start + n * _LAG) % len(readings)] for n in range(regression.TIMINGS)]
        nights.append(regression.confirm(earlier, iter(timings)))
        if len(earlier) >= regression.NIGHTS_TO_KNOW_NOISE:
            models.append(_caught(earlier, timings, 1 + slowdown, 1))
            devices.append(_caught(earlier, timings, 1 + slowdown, 1 + slowdown))
    return [night.regressed for night in nights], models, devices


def _caught(
    earlier: Sequence[Reading], timings: Sequence[Reading], model: float, reference: float
) -> bool:
    slowed = (
        Reading(model * timing.latency_ms, reference_ms=reference * (timing.reference_ms or 0))
        for timing in timings
    )
    return regression.confirm(earlier, slowed).regressed


def read(path: Path) -> list[Reading]:
    pairs = np.loadtxt(path, encoding="utf-8").reshape(-1, 2).tolist()
    return [Reading(latency, reference_ms=reference) for latency, reference in pairs]


def record(count: int) -> Iterator[Reading]:
    os.environ["TVM_NUM_THREADS"] = "1"
    import onnx
    import tvm
    from tvm import relax

    import farm
    from farm import backends
    from farm.backends.cpu import peak
    from farm.devices.local import local_class

    draw = np.random.default_rng(0)
    model = onnx.parser.parse_model(_NETWORK)
    for index in range(3):
        weights = draw.normal(0, 0.03, (128, 128, 3, 3)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARM_HOME"] = folder
        onnx.save(model, Path(folder, "noise.onnx"))
        built = farm.build(Path(folder, "noise.onnx"), folder, key="local", threads=1, untuned=True)
        library = tvm.runtime.load_module(str(built.library))
    target = local_class().target
    machine = backends.machine_for(target, 1)
    peak_kernel = peak.module("kernel", target, machine)["kernel"]
    ones = [tvm.runtime.tensor(np.ones(peak.size(machine), np.float32)) for _ in range(2)]
    for _ in range(count):
        run = relax.VirtualMachine(library, tvm.cpu())["main"]
        image = tvm.runtime.tensor(draw.normal(size=(1, 128, 14, 14)).astype(np.float32))
        samples = []
        for _ in range(SAMPLES):
            samples.append((_sample(run, image), _sample(peak_kernel, *ones)))
            time.sleep(_READING_SECONDS / SAMPLES)
        latency_ms, reference_ms = np.min(samples, axis=0).tolist()
        yield Reading(latency_ms, reference_ms=reference_ms)


def _sample(function: Callable[..., object], *arguments: object) -> float:
    function(*arguments)
    start = time.perf_counter()
    function(*arguments)
    return 1e3 * (time.perf_counter() - start)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=800)
    parser.add_argument("--save", type=Path, help="write the readings here, in milliseconds")
    parser.add_argument("--replay", type=Path, help="take the readings from this file")
    options = parser.parse_args(argv)
    readings = read(options.replay) if options.replay else list(record(options.nights))
    if options.save:
        pairs = [(reading.latency_ms, reading.reference_ms) for reading in readings]
        np.savetxt(options.save, np.array(pairs), "%.4f")
    alarms, models, devices = play(readings)
    spread = np.percentile([reading.latency_ms for reading in readings], (5, 50, 95))
    print_table(
        [
            *("Nights", "5th, 50th and 95th percentile, ms", "False alarms"),
            *("A model 10% slower is caught", "A device 10% slower"),
        ],
        [
            [
                len(alarms),
                ", ".join(f"{value:.2f}" for value in spread),
                sum(alarms),
                *(f"{fmean(catches):.0%}" for catches in (models, devices)),
            ]
        ],
    )


if __name__ == "__main__":
    main()
