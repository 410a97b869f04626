"""Times each kernel inside the running model, where the caches are as they will be."""

import functools
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farm.backends.signature import ENTRY
from farm.builds.builder import Built
from farm.devices.status import DeviceStatus
from farm.ir.config import Config
from farm.ir.program import Call, Program
from farm.ir.strides import Array
from farm.measure import disturbance, sampling
from farm.measure.comparison import TRANSFER_LIMIT
from farm.measure.disturbance import Patience
from farm.measure.runner import DeviceRunner
from farm.rpc.session import RpcSession
from farm.rpc.vm import RemoteModel

DURATION = 2.0  # seconds for all rounds together
ROUNDS = (3, 15)


@dataclass(frozen=True)
class Subject:
    """A library, the program that it was built of, and the seconds that a pass may take."""

    library: Path
    program: Program
    inputs: Sequence[Array]
    pass_timeout: float

    @property
    def limit(self) -> float:
        """Seconds for a job with it."""
        return TRANSFER_LIMIT + 100 * self.pass_timeout


class Watch:
    """Has a loaded library time its steps, as `embedded/watching.c` describes, until `stop`."""

    def __init__(self, session: RpcSession, remote: RemoteModel, steps: int, rows: int = 2) -> None:
        self._session, self._remote = session, remote
        self._table = session.empty((rows, max(steps, 1), 2), "float64")
        remote.library.function("farm_watch")(self._table)

    def round(self, pass_timeout: float) -> Array:
        """By row and step: the seconds, and how often the step was taken."""
        rows = self._table.shape[0]
        self._remote.time(repeat=rows - 1, timeout=2 * rows * pass_timeout)
        return self._session.read(self._table)

    def stop(self) -> None:
        self._remote.library.function("farm_watch")()


def time_steps(
    subjects: Sequence[Subject], patience: Patience | None, runner: DeviceRunner
) -> list[Array]:
    """For each library, the seconds of its steps in each round. They take turns."""
    timers, guess = {}, 0.0
    for number, subject in enumerate(subjects):
        remote, seconds = _start(subject, runner)
        watch, guess = Watch(runner.session, remote, len(subject.program.steps)), guess + seconds
        timers[number] = functools.partial(_round, watch, subject, runner)
    rounds = disturbance.take_rounds(
        # The first pass of each turn brings that library's weights back.
        lambda: [timer()[1, :, 0] for timer in timers.values()],
        lambda tables: [table.sum() for table in tables],
        sampling.rounds_to_fill(DURATION, 2 * guess, *ROUNDS),
        runner.session,
        patience,
    )
    return [np.array(own) for own in zip(*rounds.kept, strict=True)]


def time_rivals(
    subject: Subject,
    rivals: Mapping[str, Mapping[Config, Built]],
    patience: Patience | None,
    runner: DeviceRunner,
) -> tuple[dict[tuple[str, Config], float], DeviceStatus, bool]:
    """The seconds of one call of each task's configs, the device, and whether it was disturbed.

    A task that the model never took has no seconds.
    """
    remote, guess = _start(subject, runner)
    rows, steps = max([2, *map(len, rivals.values())]), subject.program.steps
    watch, enter = (
        Watch(runner.session, remote, len(steps), rows),
        remote.library.function("farm_rival"),
    )
    builds = {(task, config): built for task in rivals for config, built in rivals[task].items()}
    for built in builds.values():
        runner.weights(built.arguments)  # So that none of them moves afterwards.
    places = {}
    for (task_id, config), built in builds.items():
        function, weights = (
            runner.load(built).module.function(ENTRY),
            runner.weights(built.arguments),
        )
        own_rows = range([*rivals[task_id]].index(config), rows, len(rivals[task_id]))
        calls = [
            n for n, step in enumerate(steps) if isinstance(step, Call) and step.task.id == task_id
        ]
        places[task_id, config] = np.ix_(own_rows, calls)
        for row, step in itertools.product(own_rows, calls):
            enter(row, step, function.handle, *weights)

    def one_round() -> dict[str, list[float]]:
        table = _round(watch, subject, runner)
        found = {t: [_call_seconds(table[places[t, c]]) for c in rivals[t]] for t in rivals}
        return {t: own for t, own in found.items() if own and np.isfinite(own).all()}

    rounds = disturbance.take_rounds(
        one_round,
        lambda tasks: [sum(map(sum, tasks.values()))],
        sampling.rounds_to_fill(DURATION, 2 * rows * guess, *ROUNDS),
        runner.session,
        patience,
        lambda kept: disturbance.is_final_settled(list(_by_task(kept).values())),
    )
    found = {
        (task_id, config): seconds
        for task_id, own in _by_task(rounds.kept).items()
        for config, seconds in zip(rivals[task_id], sampling.typical_of_each(own), strict=True)
    }
    return found, runner.device, rounds.disturbed


def _by_task(rounds: Sequence[Mapping[str, list[float]]]) -> dict[str, list[list[float]]]:
    """Of the tasks that the model took in every round."""
    always = (task_id for task_id in rounds[0] if all(task_id in each for each in rounds))
    return {task_id: [each[task_id] for each in rounds] for task_id in always}


def _call_seconds(entries: Array) -> float:
    """From one finalist's rows and steps of a table. NaN if a pass never took it."""
    seconds, counts = entries.sum(1).T
    return statistics.median((seconds / counts).tolist()) if counts.all() else math.nan


def _start(subject: Subject, runner: DeviceRunner) -> tuple[RemoteModel, float]:
    """With the seconds of a pass."""
    load = runner.upload_model(subject.library)
    with runner.running(subject.library):
        remote = load()
        remote.set_inputs(subject.inputs)
        return remote, remote.time(timeout=2 * subject.pass_timeout)[0]


def _round(watch: Watch, subject: Subject, runner: DeviceRunner) -> Array:
    with runner.running(subject.library):
        return watch.round(subject.pass_timeout)
