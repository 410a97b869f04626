"""Tunes some built-in networks on one device, and writes its timings beside farm's estimates.

The file has no name, address or serial number, and nothing is sent anywhere.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import farm
from farm import backends
from farm.backends import space
from farm.coordinator.client import connect
from farm.frontend.loading import load_model
from farm.settings import load_settings
from farm.store.database import open_store
from farm.store.files import write_whole

NETWORKS = ("mobilenetv2", "resnet18")
SAMPLES, MOST_TRIALS = 8, 100_000
# Only these parts of a result are kept: its other fields and its errors may name the device.
RESULT_FIELDS = (
    *("model", "status", "precision", "work_shares", "latency_ms", "default_latency_ms"),
    *("load_ms", "peak_memory_bytes", "disturbed"),
)


def tune_all(networks: Sequence[str], trials: int, folder: Path) -> Iterator[farm.TuneResult]:
    """The weights and inputs are random, so any quantisation error will do."""
    for network in networks:
        for precision in ("float32", "float16", "int8"):
            print(f"Tuning {Path(network).name} in {precision}.", flush=True)
            lowering: dict[str, Any] = {"precision": precision, "tolerance": 1.0}
            lowering["calibrate"] = samples_for(network, folder)
            options = {} if precision == "float32" else lowering
            yield from farm.tune(
                network, trials=trials, random_weights=network in NETWORKS, **options
            )


def samples_for(network: str, folder: Path) -> Path:
    folder /= f"{Path(network).name}-samples"
    if not folder.exists():
        folder.mkdir()
        (image,) = load_model(network, random_weights=network in NETWORKS).inputs
        for seed in range(SAMPLES):
            values = np.random.default_rng(seed).standard_normal(image.shape, np.float32)
            np.save(folder / f"{seed}.npy", values)
    return folder


def figures(results: Sequence[farm.TuneResult]) -> dict[str, Any]:
    with open_store() as store:
        run = next((store.run(result.run_id) for result in results if result.run_id), None)
        if run is None:
            raise farm.FarmError(results[0].error or "No device was timed.")
        known = next(each for each in store.classes() if each.id == run.scope.device_class)
        machine, timings = backends.machine_for(known.target, run.scope.threads), defaultdict(list)
        for task, _, trial in store.experience(run.scope, MOST_TRIALS):
            if trial.seconds:
                estimate = space.features(task, trial.config, machine)["estimate"]
                microseconds = round(1e6 * trial.seconds, 2)
                timings[task].append(
                    (trial.config.text, microseconds, round(estimate), trial.disturbed)
                )
        peak = store.peak(run.scope)
    return {
        "farm": farm.__version__,
        "class": known.id,
        "cores": "emulated" if known.emulated else known.description,
        "target": known.target.to_json(),
        "threads": run.scope.threads,
        "peak_gflops": peak and round(peak / 1e9, 1),
        "models": [{name: getattr(each, name) for name in RESULT_FIELDS} for each in results],
        "columns": ["config", "microseconds", "estimated_cycles", "disturbed"],
        "tasks": [{"id": t.id, "label": t.label(), "timings": own} for t, own in timings.items()],
    }


def write_figures(
    device: dict[str, str], output: Path, trials: int, networks: Sequence[str] = NETWORKS
) -> None:
    """In a farm of its own, so that none of the user's models or records can get in."""
    with tempfile.TemporaryDirectory(prefix="farm-") as home:
        settings, entry = Path(home, "devices.yaml"), {"name": "device", "key": "device", **device}
        settings.write_text(
            json.dumps({"tracker": "127.0.0.1:0", "dashboard": None, "devices": [entry]})
        )
        os.environ.update(FARM_HOME=home, FARM_CONFIG=str(settings))
        with connect(load_settings()):
            found = figures(list(tune_all(networks, trials, Path(home))))
    write_whole(output, [json.dumps(found, separators=(",", ":")), "\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-board", description=__doc__)
    parser.add_argument("host", nargs="?", help="as ssh takes it. Default: this machine")
    parser.add_argument("--phone", action="store_true", help="the phone that adb would choose")
    parser.add_argument("--trials", type=int, default=100, help="for each network and precision")
    parser.add_argument("--output", type=Path, default=Path("farm-figures.json"))
    options = parser.parse_args()
    device = {"via": "ssh", "host": options.host} if options.host else {"via": "local"}
    if options.phone:
        serial = os.environ.get("ANDROID_SERIAL")
        device = {"via": "adb", **({"serial": serial} if serial else {})}
    try:
        write_figures(device, options.output, options.trials)
    except farm.FarmError as error:
        parser.exit(error.exit_status, f"farm: {error}\n")
    print(f"Wrote {options.output}. Nothing was sent: read it, and share it if you like.")


if __name__ == "__main__":
    main()
