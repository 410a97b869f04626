"""A model's layers in their order, as plain lists for the page."""

from collections import Counter
from typing import Any

from farm.report import words
from farm.report.results import Result, TaskResult


def layer_table(result: Result, names: dict[str, int]) -> dict[str, Any]:
    """Each of `layers` is an index into `tasks`, an index into `names` and a count of calls.

    New names are added to `names`. All results share it, since names are most of the page's data.
    """
    tasks = result.task_results or ()
    calls = [(call, number) for number, task in enumerate(tasks) for call in task.calls]
    calls.sort(key=lambda pair: pair[0].position or 0)
    layers = Counter((number, " + ".join(call.nodes)) for call, number in calls)
    layers.update({(n, ""): task.count for n, task in enumerate(tasks) if not task.calls})
    return {
        "tasks": list(map(_task, tasks)),
        "layers": [
            [number, names.setdefault(name or words.NO_NODE, len(names)), count]
            for (number, name), count in layers.items()
        ],
        "ordered": bool(calls) and all(call.position is not None for call, _ in calls),
    }


def _task(task: TaskResult) -> dict[str, Any]:
    """`ms` is the time of one listed call, with all its repeats if it is in a loop."""
    repeats = task.count / (len(task.calls) or task.count)
    return {
        "label": task.label,
        "config": f"{task.config or 'default'}; {words.plural(task.trials, 'trial')}",
        "troubles": words.task_troubles(task),
        "ms": float(f"{(task.latency_ms or 0) * repeats:.4g}"),
        "precision": task.precision or "-",
        "gflops": words.figure(task.gflops),
        "peak": f"{task.peak_share:.0%}" if task.peak_share else "-",
    }
