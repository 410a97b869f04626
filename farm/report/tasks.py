"""Where a model's time goes."""

from collections import defaultdict
from collections.abc import Mapping

from farm.ir.config import Config
from farm.records import Selection
from farm.report import words
from farm.report.results import CallResult, TaskResult
from farm.report.series import Series
from farm.store import history
from farm.store.database import Store


def task_results(
    store: Store,
    series: Series,
    counts: Mapping[str, int],
    configs: Mapping[str, Config],
    selection: Selection | None,
) -> tuple[TaskResult, ...]:
    """The costliest first, each with the config that a build would use."""
    db, scope, peak = store.db, series.scope_number, store.peak(series.scope)
    seconds = {
        task_id: _seconds(store, series, task_id, configs.get(task_id)) for task_id in counts
    }
    total = sum((seconds[task_id] or 0) * count for task_id, count in counts.items())
    tasks = {task_id: history.task(db, task_id) for task_id in counts}
    labels = words.told_apart([task.label() if task else id_ for id_, task in tasks.items()])
    calls = _calls(selection) if selection else {}
    results = []
    for (task_id, task), label in zip(tasks.items(), labels, strict=True):
        time, its_calls = seconds[task_id], calls.get(task_id, ())
        speed = task.flops() / time if task and time else None
        results.append(
            TaskResult(
                task=task_id,
                label=label,
                count=counts[task_id],
                latency_ms=time * 1e3 if time else None,
                share=time * counts[task_id] / total if time else None,
                gflops=speed / 1e9 if speed else None,
                config=str(configs[task_id]) if task_id in configs else None,
                trials=history.trial_count(db, scope, task_id, series.period),
                failures=history.failures(db, scope, task_id, series.period),
                nodes=tuple(dict.fromkeys(node for call in its_calls for node in call.nodes)),
                calls=its_calls,
                precision=task.precision if task else None,
                peak_share=speed / peak if speed and peak else None,
            )
        )
    return tuple(sorted(results, key=lambda result: -(result.share or 0)))


def _calls(selection: Selection) -> dict[str, tuple[CallResult, ...]]:
    positions = defaultdict(list)
    for position, task_id in enumerate(selection.call_order):
        positions[task_id].append(position)
    return {
        task_id: tuple(CallResult(next(places, None), tuple(nodes)) for nodes in calls)
        for task_id, calls in selection.nodes.items()
        for places in [iter(positions[task_id])]
    }


def _seconds(store: Store, series: Series, task_id: str, config: Config | None) -> float | None:
    place, before = (store.db, series.scope_number, task_id), series.period[1]
    if config:
        return history.config_seconds(*place, config.text, before)
    return history.first_seconds(*place, before)
