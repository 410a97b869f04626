"""The store and the reports at the size of a farm that has run for a year.

The records are made up: these figures say how fast farm reads them, and nothing about any device.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from farm.backends import space
from farm.ir.config import Config
from farm.ir.target import DeviceClass, Target
from farm.ir.task import Operand, Task
from farm.operators.matmul import Matmul
from farm.records import (
    ModelIdentity,
    ModelTiming,
    Night,
    Outcome,
    Run,
    RunStatus,
    Scope,
    Selection,
    Trial,
)
from farm.store.database import Store, open_store

DAY = 86_400.0
TASKS_PER_MODEL = 30
_CONFIGS_PER_TASK = 400
# SQLite copies each trial, which fills a database several times faster than Python does.
_COPIES = 10


@dataclass(frozen=True)
class Tuned:
    model: ModelIdentity
    scope: Scope
    key: str
    tasks: Sequence[Task]


def fill(store: Store, models: int, classes: int, nights: int, trials: int) -> list[Tuned]:
    """Every model is tuned on every class every night, with `trials` spread evenly over all."""
    chance = random.Random(0)
    knobs = space.KNOBS["matmul", 1]
    configs = [
        Config.of("matmul", 1, **{name: chance.choice(values) for name, values in knobs.items()})
        for _ in range(_CONFIGS_PER_TASK)
    ]
    found = [_describe(store, model, kind) for model in range(models) for kind in range(classes)]
    trials_a_night = math.ceil(trials / (len(found) * nights * (1 + _COPIES)))
    with store.db.writing():
        for tuned in found:
            _play_nights(store, tuned, configs, nights, trials_a_night, chance)
        store.db.change(
            """WITH RECURSIVE copies(n) AS (SELECT 1 UNION SELECT n + 1 FROM copies WHERE n < ?)
            INSERT INTO trials
            SELECT id || n, scope, task, config, outcome, seconds * (1 + n / 9.0),
                device, cpus, checked, final, error, temperature, run, created + n / 1e4, imported,
                fingerprint, disturbed
            FROM trials CROSS JOIN copies""",
            [_COPIES],
        )
    return found


def _describe(store: Store, model: int, kind: int) -> Tuned:
    target = Target("aarch64-unknown-linux-gnu")
    device_class = DeviceClass(f"class-{kind}", f"Made-up board {kind}", target, 4)
    identity = ModelIdentity(f"model-{model}", f"{model:064x}", "data=1x3x224x224")
    tasks = []
    for index in range(TASKS_PER_MODEL):
        rows, depth = 16 * (index + 1), 256 + 16 * model
        inputs = Operand.dense((rows, depth)), Operand.dense((depth, 256), constant=True)
        tasks.append(Task(Matmul(), inputs, (rows, 256)))
    store.save_class(device_class, f"key-{kind}")
    store.save_model(identity, [(task, 2) for task in tasks])
    return Tuned(identity, Scope(device_class.id, 4, "0.27.0"), f"key-{kind}", tasks)


def _play_nights(
    store: Store,
    tuned: Tuned,
    configs: Sequence[Config],
    nights: int,
    trials_a_night: int,
    chance: random.Random,
) -> None:
    device, speed = f"board of {tuned.key}", chance.uniform(10e9, 40e9)
    floors = {task.id: task.flops() / speed for task in tuned.tasks}
    best: dict[str, tuple[float, Config]] = {}
    default_ms = 2e3 * 1.6 * sum(floors.values())
    selection, count = None, 0
    for night in range(nights):
        started = time.time() - (nights - night) * DAY
        run = Run(tuned.model, tuned.key, tuned.scope, "0.1.0", {}, started=started)
        store.add(replace(run, status=RunStatus.DONE, finished=started + 600))
        heat = chance.gauss(45 + 4 * int(tuned.key[-1]), 2)
        for index in range(trials_a_night):
            task_id, config = tuned.tasks[count % TASKS_PER_MODEL].id, chance.choice(configs)
            seconds = floors[task_id] * (chance.uniform(1, 3) if task_id in best else 1.6)
            failed = task_id in best and chance.random() < 0.01
            wins = not failed and seconds < best.get(task_id, (1e9,))[0]
            if wins:
                best[task_id] = seconds, config
            count += 1
            store.add(
                Trial(
                    task_id,
                    config,
                    tuned.scope,
                    Outcome.TIMED_OUT if failed else Outcome.OK,
                    None if failed else seconds,
                    device,
                    checked=wins,
                    temperature=heat,
                    run_id=run.id,
                    created=started + 590 * index / trials_a_night,
                )
            )
        latency = 2e3 * sum(best.get(task, (1.6 * floor,))[0] for task, floor in floors.items())
        ended = started + 600
        if selection is None or latency < 0.99 * selection.latency_ms:
            chosen = {task_id: config for task_id, (_, config) in best.items()}
            selection = Selection(
                tuned.model, tuned.scope, chosen, latency, default_ms, 1e-6, device
            )
            store.add(replace(selection, run_id=run.id, created=ended))
        regressed = chance.random() < 0.01
        factor = chance.gauss(1.15 if regressed else 1, 0.01)
        timing = ModelTiming(
            run.id, selection.id, device, (), latency * factor, default_ms * factor
        )
        store.add(replace(timing, samples_ms=(timing.latency_ms,) * 20, created=ended))
        store.add(
            Night(run.id, tuned.model.name, timing.latency_ms, latency, None, regressed, (), ended)
        )


def _seconds(action: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times)


def _report_seconds(home: Path, *arguments: str) -> float:
    command = [sys.executable, "-m", "farm", "report", *arguments]
    environment = {**os.environ, "FARM_HOME": str(home)}
    return _seconds(
        lambda: subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    )


def _measure(label: str, models: int, classes: int, nights: int, trials: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        database, page = Path(folder, "farm.db"), Path(folder, "report.html")
        with open_store(database) as store:
            tuned = fill(store, models, classes, nights, trials)[0]
            stored = store.db.value("SELECT count(*) FROM trials")

        def find_best() -> None:
            task_ids = [task.id for task in tuned.tasks]
            with open_store(database) as store:
                store.best_configs(tuned.model, tuned.scope, task_ids)
                # A model with no selection has to go by its tasks' trials.
                store.best_configs(replace(tuned.model, digest="new"), tuned.scope, task_ids)

        cells = [
            label,
            f"{stored:,}",
            f"{database.stat().st_size / 1e6:.0f} MB",
            f"{_report_seconds(database.parent):.2f} s",
            f"{_report_seconds(database.parent, tuned.model.name):.2f} s",
            f"{_seconds(find_best):.3f} s",
            f"{_report_seconds(database.parent, '--html', str(page)):.2f} s",
            f"{page.stat().st_size / 1e6:.1f} MB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--nights", type=int, default=365)
    options = parser.parse_args(argv)
    print(
        "| Made-up records | Trials | File | `farm report` | `farm report MODEL` "
        "| A model's best configs | `--html` | Page |"
    )
    print("| --- " * 8 + "|")
    _measure("One model on one class", 1, 1, 10, options.trials)
    _measure(
        f"{options.nights} nights, 10 models, 5 classes", 10, 5, options.nights, options.trials
    )


if __name__ == "__main__":
    main()
