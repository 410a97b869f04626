"""Where a model's time goes."""

import math
from collections.abc import Mapping, Sequence

from farm.ir.config import Config
from farm.report.results import TaskResult
from farm.report.series import Series
from farm.store import history
from farm.store.database import Store


def task_results(
    store: Store,
    series: Series,
    counts: Sequence[tuple[str, int]],
    configs: Mapping[str, Config],
    nodes: Mapping[str, Sequence[Sequence[str]]],
) -> tuple[TaskResult, ...]:
    """The costliest first, each with the config that a build would use."""

    db, scope = store.db, series.scope_number
    seconds = {
        task_id: _seconds(store, scope, task_id, configs.get(task_id)) for task_id, _ in counts
    }
    total = sum((seconds[task_id] or 0) * count for task_id, count in counts)
    results = []
    for task_id, count in counts:
        task, time = history.task(db, task_id), seconds[task_id]
        flops = task.flops() if task else 0
        results.append(
            TaskResult(
                task=task_id,
                label=task.label() if task else task_id,
                count=count,
                latency_ms=time * 1e3 if time else None,
                share=time * count / total if time else None,
                gflops=flops / time / 1e9 if time and flops else None,
                config=str(configs[task_id]) if task_id in configs else None,
                trials=history.trial_count(db, scope, task_id),
                failures=history.failures(db, scope, task_id),
                nodes=tuple(dict.fromkeys(n for call in nodes.get(task_id, ()) for n in call)),
            )
        )
    return tuple(sorted(results, key=lambda result: -(result.share or 0)))


def _seconds(store: Store, scope: int, task_id: str, config: Config | None) -> float | None:
    if config:
        return history.config_seconds(store.db, scope, task_id, config.text)
    # With no best config a build takes the default, which is the first to be timed.
    first = history.improvement(store.db, scope, task_id, -math.inf, math.inf)
    return first[1] if first else None
