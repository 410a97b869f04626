"""From the store to a report."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from farm.records import Outcome, RunStatus
from farm.report.results import AutoTvmResult, DeviceResult, Regression, Report, Result
from farm.report.series import Filter, Series, find_series
from farm.report.tasks import task_results
from farm.store import autotvm, history
from farm.store.database import Store
from farm.store.history import TallyRow
from farm.target import DeviceClass


@dataclass(frozen=True)
class Gathered:
    """A report with what it was made from: `series` is parallel to `report.results`."""

    report: Report
    series: list[Series]
    regressions: dict[str, Regression]


def gather(store: Store, chosen: Filter, with_tasks: bool = False) -> Gathered:
    with store.db.reading():
        series = find_series(store, chosen, history.tallies(store.db))
        classes = {device_class.id: device_class for device_class in store.classes()}
        regressions = {
            run: Regression(latency, baseline, changes)
            for run, (latency, baseline, changes) in history.regressions(store.db).items()
        }
        results = tuple(
            _result(store, one, classes.get(one.scope.device_class), regressions, with_tasks)
            for one in series
        )
        old = _autotvm_results(store) if chosen == Filter() else ()
    report = Report(results, _device_results(series), old, store.notices)
    return Gathered(report, series, regressions)


def _result(
    store: Store,
    series: Series,
    device_class: DeviceClass | None,
    regressions: dict[str, Regression],
    with_tasks: bool,
) -> Result:
    counts = history.task_counts(store.db, series.model_number)
    selection = store.selection_to_build(series.model, series.scope)
    nodes, mix = (selection.nodes, selection.mix) if selection else ({}, None)
    if mix and nodes:  # Each device class has a mix, and so tasks, of its own.
        counts = [(task_id, len(calls)) for task_id, calls in nodes.items()]
    task_ids = [task_id for task_id, _ in counts]
    best = store.best_configs(series.model, series.scope, task_ids)
    devices: Counter[str] = Counter()
    for tally in series.tallies:
        devices[tally.device] += tally.trials - tally.finals

    runs = [run for run in series.runs if not run.imported] or series.runs
    run = runs[-1] if runs else None
    timing = series.nights[-1] if series.nights else None
    earlier = series.nights[:-1]
    return Result(
        model=series.model.name,
        key=series.key,
        device_class=series.scope.device_class,
        status=run.status if run else RunStatus.DONE.value,
        tasks=len(counts),
        trials=devices.total(),
        latency_ms=timing.latency_ms if timing else None,
        default_latency_ms=timing.default_latency_ms if timing else None,
        max_error=timing.max_error if timing else None,
        devices={name: count for name, count in sorted(devices.items()) if name and count},
        threads=series.scope.threads,
        shapes=series.model.shapes,
        digest=series.model.digest,
        random_weights=series.model.random_weights,
        class_description=device_class.description if device_class else "",
        emulated=bool(device_class and device_class.emulated),
        tvm_version=series.scope.tvm_version,
        checked=bool(timing and not timing.imported),
        tuned_tasks=len(best.configs),
        searched_tasks=len(history.searched(store.db, series.scope_number, task_ids)),
        previous_latency_ms=earlier[-1].latency_ms if earlier else None,
        runs=len(series.runs),
        updated=_moment(max(timing.created if timing else 0, run.started if run else 0)),
        error=run.error if run else None,
        regression=regressions.get(timing.run or "") if timing else None,
        task_results=task_results(store, series, counts, best.configs, nodes)
        if with_tasks
        else None,
        fingerprint=timing.fingerprint if timing else None,
        allowed_precision=series.model.allowed_precision,
        precision=selection.precision if selection else series.model.allowed_precision,
        backend=series.scope.backend,
        noise=mix.noise if mix else 0.0 if selection else None,
        library_bytes=selection.library_bytes if selection else None,
    )


def tallies_by_device(series: list[Series]) -> dict[tuple[str, str], list[TallyRow]]:
    """By device name and class, oldest first. Timing a whole model is a tally of no trials."""
    found = defaultdict(list)
    for one in series:
        for tally in one.tallies:
            if tally.device:  # a config that doesn't compile reaches no device
                found[tally.device, one.scope.device_class].append(tally)
        latest = {timing.device: timing for timing in one.timings}.values()
        for t in {*latest, *(timing for timing in one.timings if timing.temperature is not None)}:
            found[t.device, one.scope.device_class].append(
                TallyRow(t.run or "", t.scope, t.device, Outcome.OK, 0, 0, t.created, t.temperature)
            )
    return {place: sorted(found[place], key=lambda row: row.latest) for place in sorted(found)}


def _device_results(series: list[Series]) -> tuple[DeviceResult, ...]:
    results = []
    for (name, class_id), tallies in tallies_by_device(series).items():
        outcomes: Counter[str] = Counter()
        for tally in tallies:
            outcomes[tally.outcome] += tally.trials
        heat = [(tally.run, tally.hottest) for tally in tallies if tally.hottest is not None]
        results.append(
            DeviceResult(
                name,
                class_id,
                sum(tally.trials - tally.finals for tally in tallies),
                {kind: count for kind, count in sorted(outcomes.items()) if kind != Outcome.OK},
                max((degrees for run, degrees in heat if run == heat[-1][0]), default=None),
                max((degrees for _, degrees in heat), default=None),
                _moment(tallies[-1].latest),
            )
        )
    return tuple(results)


def _autotvm_results(store: Store) -> tuple[AutoTvmResult, ...]:
    return tuple(
        AutoTvmResult(best.target, best.workload, 1e3 * best.seconds, best.knobs)
        for best in autotvm.best(store.db)
        if best.seconds
    )


def _moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
