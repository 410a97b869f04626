"""A report as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Sequence

from farm.records import Outcome
from farm.report import words
from farm.report.results import AutoTvmResult, PastRegression, Result

_PLACE = ("model", "shapes", "key", "device_class", "threads")
_RESULT = (
    "status",
    "tasks",
    "tuned_tasks",
    "searched_tasks",
    "trials",
    "latency_ms",
    "default_latency_ms",
    "previous_latency_ms",
    "max_error",
    "checked",
    "emulated",
    "random_weights",
    "digest",
    "updated",
    "error",
)
_TASK = ("task", "label", "count", "latency_ms", "share", "gflops", "config", "trials")
# New columns go last, so that scripts which count columns still find theirs.
_LIBRARY = (
    "allowed_precision",
    "precision",
    "backend",
    "noise",
    "library_bytes",
    "load_ms",
    "peak_memory_bytes",
)
_TRUST = ("disturbed", "later_disturbed_ms", "float32_latency_ms", "tolerance")
_REGRESSION = (
    "date",
    "model",
    "allowed_precision",
    "key",
    "device_class",
    "threads",
    "latency_ms",
    "baseline_ms",
    "state",
    "closed",
)
_FAILURES = tuple(outcome.value for outcome in Outcome if outcome != Outcome.OK)


def results_csv(results: Sequence[Result]) -> str:
    return _csv(
        (*_PLACE, *_RESULT, "regression", *_LIBRARY, "open_regression", *_TRUST, "ties"),
        (
            [
                *_fields(row, _PLACE + _RESULT),
                row.regression and words.regression(row.regression),
                *_fields(row, _LIBRARY),
                row.open_regression and _on_one_line(words.past_regression(*row.open_regressions)),
                *_fields(row, _TRUST),
                " ".join(row.ties),
            ]
            for row in results
        ),
    )


def tasks_csv(results: Sequence[Result]) -> str:
    return _csv(
        (
            *_PLACE,
            *_TASK,
            *_FAILURES,
            "allowed_precision",
            "precision",
            "peak_share",
            "nodes",
            "disturbed",
        ),
        (
            _fields(result, _PLACE)
            + _fields(task, _TASK)
            + [task.failures.get(kind, 0) for kind in _FAILURES]
            + [result.allowed_precision, task.precision, task.peak_share]
            + ["; ".join(words.calls(call.nodes for call in task.calls)), task.disturbed]
            for result in results
            for task in result.task_results or ()
        ),
    )


def regressions_csv(regressions: Sequence[PastRegression]) -> str:
    return _csv(
        (*_REGRESSION, "changes"),
        ([*_fields(row, _REGRESSION), "; ".join(row.changes)] for row in regressions),
    )


def autotvm_csv(results: Sequence[AutoTvmResult]) -> str:
    return _csv(
        ("target", "workload", "latency_ms", "config"),
        ([r.target, json.dumps(r.workload), r.latency_ms, json.dumps(r.config)] for r in results),
    )


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _fields(record: object, names: Sequence[str]) -> list[object]:
    return [getattr(record, name) for name in names]


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = words.printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
