"""A model's tasks, and what is known of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.api.classes import current_settings, known_class
from farm.api.plan import Plan, Shapes, make_plan, off_device_cores, prepare
from farm.compiler.program import Kernel
from farm.kernels import describe
from farm.models.model import Array
from farm.models.sources import ModelSource
from farm.store.database import Store, open_store


@dataclass(frozen=True)
class TaskInfo:
    """`weight` is how often the model calls the task. `flops` and `best_ms` are for one call.

    `config` is the one that `build` would use, and None where that is the untimed default.
    """

    id: str
    label: str
    weight: int
    flops: int
    nodes: tuple[str, ...]
    trials: int
    best_ms: float | None
    config: dict[str, Any] | None


@dataclass(frozen=True)
class TaskList:
    model: str
    key: str
    device_class: str
    threads: int
    tasks: tuple[TaskInfo, ...]
    notices: tuple[str, ...]


def tasks(
    model: ModelSource,
    *,
    key: str | None = None,
    device_class: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    inputs: Mapping[str, Array] | None = None,
    random_weights: bool = False,
    config: Path | None = None,
) -> TaskList:
    """The model's distinct kernels, in the order of their first calls."""
    settings = current_settings(config)
    with open_store() as store:
        key, chosen = known_class(settings, store, key, device_class)
        with off_device_cores(settings):
            loaded, program = prepare(model, shapes, inputs, random_weights, check=False)
        plan = make_plan(store, loaded, program, key, chosen, threads)
        found = tuple(_describe(kernel, plan, store) for kernel in program.kernels.values())
    return TaskList(loaded.identity.name, key, chosen.id, plan.scope.threads, found, plan.notices)


def _describe(kernel: Kernel, plan: Plan, store: Store) -> TaskInfo:
    task = kernel.task
    config = plan.configs.get(task.id)
    trials = store.trials(plan.scope, [task.id])
    timed = [trial for trial in trials if trial.config == config and trial.seconds]
    # A finalist's timing is the longer and surer one.
    latest = max(timed, key=lambda trial: (trial.final, trial.created), default=None)
    return TaskInfo(
        id=task.id,
        label=describe.label(task),
        weight=kernel.count,
        flops=describe.flops(task),
        nodes=kernel.nodes,
        trials=len(trials),
        best_ms=1e3 * latest.seconds if latest and latest.seconds else None,
        config=config.to_json() if config else None,
    )
