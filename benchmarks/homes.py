"""The real farm command in a FARM_HOME of a benchmark's own, and what it leaves there."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.subjects import Subject
from farm.ir.config import Config
from farm.ir.target import DeviceClass
from farm.ir.task import Task
from farm.records import Run, Selection, Trial
from farm.search.ledger import Ledger
from farm.store import history, reading
from farm.store.database import open_store

WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Tuning:
    """One `farm tune`, seen from outside. `result` is its entry in the JSON output."""

    started: float
    wall_seconds: float
    peak_bytes: int
    result: dict[str, Any]


@dataclass(frozen=True)
class Records:
    """What the database holds of that run. The trials are in their order."""

    run: Run
    device_class: DeviceClass
    tasks: list[tuple[Task, int]]
    trials: list[Trial]
    selection: Selection
    peak_flops: float | None


@dataclass(frozen=True)
class Home:
    """With no settings, so that this machine is the only device."""

    folder: Path

    @property
    def database(self) -> Path:
        return self.folder / "farm.db"

    def start(self, arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, "FARM_HOME": str(self.folder)}
        environment.pop("FARM_CONFIG", None)
        command = [str(Path(sys.executable).with_name("farm")), *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=environment, **options)

    def run(self, *arguments: str) -> None:
        _expect_success(self.start(arguments, stdout=subprocess.DEVNULL))

    def tune(self, subject: Subject, threads: int, *budget: str) -> Tuning:
        arguments = ["tune", *subject.arguments, f"--threads={threads}", *budget, "--json"]
        with tempfile.TemporaryFile() as output:
            started = time.time()
            process = self.start(arguments, stdout=output)
            peak = self._watch_memory(process)
            seconds = time.time() - started
            _expect_success(process)
            output.seek(0)
            tuning = Tuning(started, seconds, peak, json.load(output)["results"][0])
        (self.folder / "tuning.json").write_text(json.dumps(asdict(tuning)), encoding="utf-8")
        return tuning

    def last_tuning(self) -> Tuning:
        path = self.folder / "tuning.json"
        if not path.exists():
            sys.exit(f"Nothing was tuned in {self.folder}. Run `scripts/benchmark networks` first.")
        return Tuning(**json.loads(path.read_text(encoding="utf-8")))

    def records(self) -> Records:
        """Of the last tuning."""
        with open_store(self.database) as store:
            run = store.run(self.last_tuning().result["run_id"])
            assert run is not None
            model = reading.model_number(store.db, run.model)
            selection = store.best_selection(run.model, run.scope)
            assert model is not None and selection is not None
            counts = dict(history.task_counts(store.db, model))
            tasks = [task for task_id in counts if (task := history.task(store.db, task_id))]
            trials = [trial for trial in store.trials(run.scope, counts) if trial.run_id == run.id]
            return Records(
                run,
                next(each for each in store.classes() if each.id == run.scope.device_class),
                [(task, counts[task.id]) for task in tasks],
                sorted(trials, key=lambda trial: trial.created),
                selection,
                store.peak(run.scope),
            )

    def _watch_memory(self, process: "subprocess.Popen[bytes]") -> int:
        """The peak of the summed resident memory, which counts shared pages once per process.

        The coordinator is no child of the command, so processes are known by their FARM_HOME.
        """
        peak, seen, ours = 0, set(psutil.pids()), [psutil.Process(process.pid)]
        while process.poll() is None:
            for pid in set(psutil.pids()) - seen:
                seen.add(pid)
                with contextlib.suppress(psutil.Error):
                    if psutil.Process(pid).environ().get("FARM_HOME") == str(self.folder):
                        ours.append(psutil.Process(pid))
            ours = [each for each in ours if each.is_running()]
            peak = max(peak, sum(map(_resident_bytes, ours)))
            time.sleep(WATCH_SECONDS)
        return peak


def home_of(subject: Subject, threads: int) -> Home:
    return Home(subject.folder / f"threads-{threads}")


def ledgers(trials: Iterable[Trial]) -> dict[str, Ledger]:
    found: dict[str, Ledger] = defaultdict(Ledger)
    for trial in trials:
        found[trial.task_id].add(trial)
    return found


def leaders(trials: Iterable[Trial]) -> dict[str, Config]:
    """Each task's best config, going by these trials alone."""
    return {task: ledger.fastest for task, ledger in ledgers(trials).items() if ledger.fastest}


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _expect_success(process: "subprocess.Popen[bytes]") -> None:
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
