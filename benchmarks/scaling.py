"""Trials a second on 1, 16 and 64 simulated devices.

The coordinator, tracker, leases, planner and database are real. The devices wait 500 ms a trial
instead of computing, and nothing is compiled. The first seconds of each search, in which the
planner lists the spaces, are left out of the steady rate and kept in the overall one.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence

from benchmarks import searches, simulated
from benchmarks.markdown import print_table
from farm.coordinator.client import Farm
from farm.frontend.loading import load_model
from farm.frontend.model import Model
from farm.tuning.progress import Progress


def _serve(address: tuple[str, int], count: int, delay: float) -> None:
    for _ in range(count):
        simulated.SimulatedDevice(address, delay)
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()


@contextlib.contextmanager
def simulated_farm(count: int, delay: float) -> Iterator[Farm]:
    """The devices have a process of their own, and are ready."""
    with searches.new_farm(simulated.entry("simulated")) as farm:
        arguments = farm.tracker, count, delay
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        try:
            deadline = time.monotonic() + 180
            while sum(device.is_working for device in farm.devices()) < count:
                if time.monotonic() > deadline:
                    sys.exit(f"The simulated devices didn't come up: {farm.devices()}")
                time.sleep(0.5)
            yield farm
        finally:
            process.kill()
            process.join()


def measure(model: Model, count: int, warm_up: float, seconds: float) -> tuple[float, float]:
    """The steady and the overall rate."""
    first: list[float] = []

    def enough(progress: Progress) -> bool:
        if progress.trials and not first:
            first.append(time.monotonic())
        return bool(first) and time.monotonic() > first[0] + warm_up + seconds

    with simulated_farm(count, 0.5) as farm:
        trials = searches.search(farm, model, simulated.SimulatedBuilder, enough)
    steady = [trial for trial in trials if trial.created > trials[0].created + warm_up]
    return searches.rate(steady), searches.rate(trials)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark scaling", description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--devices", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--warm-up", type=float, default=15)
    parser.add_argument("--seconds", type=float, default=25)
    options = parser.parse_args(argv)
    model = load_model(options.model, random_weights=not options.model.endswith(".onnx"))
    rates = {n: measure(model, n, options.warm_up, options.seconds) for n in [1, *options.devices]}
    print_table(
        ["Simulated devices", "Trials a second", "Over that many times one's", "With the start"],
        [
            [
                n,
                f"{steady:.1f}",
                f"{steady / n / rates[1][0]:.2f}",
                f"{overall / n / rates[1][1]:.2f}",
            ]
            for n, (steady, overall) in rates.items()
        ],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
