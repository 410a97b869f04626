"""Records to rows. Each function runs inside a transaction and tells whether it changed a row.

Most records never change, so the first copy stays. Classes, lowerings, runs and nights do change:
this farm's own copy beats an imported one, and among imported copies the later wins, which makes a
merge independent of its order.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict

from farm.ir.config import Config
from farm.ir.target import DeviceClass
from farm.ir.task import Task
from farm.records import (
    Check,
    Incident,
    ModelIdentity,
    ModelTiming,
    Night,
    Run,
    Scope,
    Selection,
    Trial,
)
from farm.records.ways import WayComparison
from farm.store.connection import Connection

MAX_ERROR_LENGTH = 2000


def put_class(db: Connection, device_class: DeviceClass, updated: float, imported: bool) -> bool:
    body = {**asdict(device_class), "target": device_class.target.to_json()}
    return db.change(
        """INSERT INTO classes VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
        SET body = excluded.body, updated = excluded.updated, imported = excluded.imported
        WHERE CASE WHEN excluded.imported
            THEN imported AND (excluded.updated, excluded.body) > (updated, body)
            ELSE imported OR excluded.body != body END""",
        (device_class.id, to_text(body), updated, imported),
    )


def put_key(db: Connection, key: str, class_id: str) -> bool:
    return db.change("INSERT OR IGNORE INTO class_keys VALUES (?, ?)", (key, class_id))


def put_task(db: Connection, task: Task) -> bool:
    return db.change(
        """INSERT INTO tasks (id, body) VALUES (?, ?)
        ON CONFLICT (id) DO UPDATE SET body = excluded.body WHERE body IS NOT excluded.body""",
        (task.id, to_text(task.to_json())),
    )


def put_lowering(
    db: Connection,
    model: ModelIdentity,
    tasks: Sequence[tuple[str, int]],
    updated: float,
    imported: bool,
) -> bool:
    return db.change(
        """INSERT INTO lowerings VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (model) DO UPDATE
        SET name = excluded.name, random_weights = excluded.random_weights, tasks = excluded.tasks,
            updated = excluded.updated, imported = excluded.imported
        WHERE CASE WHEN excluded.imported
            THEN imported
                AND (excluded.updated, excluded.name, excluded.tasks) > (updated, name, tasks)
            ELSE imported OR (excluded.name, excluded.tasks) != (name, tasks) END""",
        (*_model_columns(db, model), to_text(tasks), updated, imported),
    )


def put_run(db: Connection, run: Run, imported: bool) -> bool:
    return db.change(
        """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE
        SET status = excluded.status, error = excluded.error, finished = excluded.finished
        WHERE imported AND coalesce(excluded.finished, 0) > coalesce(finished, 0)""",
        (
            run.id,
            *_model_columns(db, run.model),
            run.key,
            _scope_number(db, run.scope),
            run.farm_version,
            to_text(dict(run.settings)),
            run.status.value,
            shortened(run.error),
            run.started,
            run.finished,
            None if imported else os.getpid(),
            imported,
        ),
    )


def put_trial(db: Connection, trial: Trial, imported: bool) -> bool:
    return db.change(
        """INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO NOTHING""",
        (
            trial.id,
            _scope_number(db, trial.scope),
            _task_number(db, trial.task_id),
            _config_number(db, trial.config),
            trial.outcome.value,
            trial.seconds,
            trial.device,
            ",".join(map(str, trial.cpus)),
            trial.checked,
            trial.final,
            shortened(trial.error),
            trial.temperature,
            trial.run_id,
            trial.created,
            imported,
            trial.fingerprint,
            trial.disturbed,
        ),
    )


def put_selection(db: Connection, selection: Selection, imported: bool) -> bool:
    added = db.change(
        """INSERT INTO selections
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO NOTHING""",
        (
            selection.id,
            *_model_columns(db, selection.model),
            _scope_number(db, selection.scope),
            selection.latency_ms,
            selection.default_latency_ms,
            selection.max_error,
            selection.device,
            selection.checked,
            selection.run_id,
            selection.created,
            imported,
            selection.fingerprint,
            to_text(dict(selection.choices)),
            selection.precision,
            selection.library_bytes,
            to_text(dict(selection.nodes)),
            selection.mix and to_text(asdict(selection.mix)),
            to_text(selection.call_order),
            selection.disturbed,
        ),
    )
    if added:
        for task_id, config in selection.configs.items():
            db.change(
                "INSERT INTO selected_configs VALUES (?, ?, ?)",
                (selection.id, _task_number(db, task_id), _config_number(db, config)),
            )
    return added


def put_check(db: Connection, check: Check, imported: bool) -> bool:
    return db.change(
        "INSERT INTO checks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING",
        (
            check.id,
            *_model_columns(db, check.model),
            _scope_number(db, check.scope),
            check.fingerprint,
            check.device,
            shortened(check.problem),
            check.created,
            imported,
        ),
    )


def put_compiled(
    db: Connection,
    scope: Scope,
    task_id: str,
    config: Config,
    compiler: str,
    fingerprint: str | None,
) -> bool:
    place = _scope_number(db, scope), _task_number(db, task_id), _config_number(db, config)
    return db.change(
        "INSERT OR REPLACE INTO compiled VALUES (?, ?, ?, ?, ?)", (*place, compiler, fingerprint)
    )


def put_model_timing(db: Connection, timing: ModelTiming, imported: bool) -> bool:
    return db.change(
        """INSERT INTO model_timings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO NOTHING""",
        (
            timing.id,
            timing.run_id,
            timing.selection_id,
            timing.device,
            to_text([float(sample) for sample in timing.samples_ms]),
            timing.latency_ms,
            timing.default_latency_ms,
            timing.reference_ms,
            timing.software,
            timing.temperature,
            timing.created,
            imported,
            timing.load_ms,
            timing.peak_memory_bytes,
            timing.disturbed,
            timing.float32_latency_ms,
            to_text(timing.ties),
        ),
    )


def put_night(db: Connection, night: Night, imported: bool) -> bool:
    return db.change(
        """INSERT INTO nights VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (run) DO UPDATE SET accepted = excluded.accepted
        WHERE imported AND coalesce(excluded.accepted, 0) > coalesce(accepted, 0)""",
        (
            night.run_id,
            night.job,
            night.latency_ms,
            night.baseline_ms,
            night.second_run_id,
            night.regressed,
            to_text(night.changes),
            night.created,
            imported,
            to_text(night.later_run_ids),
            night.accepted,
            night.disturbed,
        ),
    )


def put_incident(db: Connection, incident: Incident) -> bool:
    return db.change(
        """INSERT INTO incidents SELECT ?1, ?2, ?3, ?4, ?5, ?6 WHERE NOT EXISTS (SELECT 1
        FROM incidents WHERE (kind, subject, key, reason, created) = (?1, ?2, ?3, ?4, ?5))""",
        list((vars(incident) | {"reason": shortened(incident.reason)}).values()),
    )


def put_comparison(db: Connection, comparison: WayComparison, imported: bool) -> bool:
    ways = [asdict(each) | {"problem": shortened(each.problem)} for each in comparison.ways]
    return db.change(
        """INSERT INTO comparisons VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO NOTHING""",
        (
            comparison.id,
            *_model_columns(db, comparison.model),
            comparison.key,
            comparison.device_class,
            comparison.device,
            to_text(ways),
            to_text(list(map(shortened, comparison.notices))),
            comparison.disturbed,
            comparison.created,
            imported,
        ),
    )


def to_text(data: object) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"), default=str)


def shortened(error: str | None) -> str | None:
    """Keeps both ends of a long error: compilers put the cause first, tracebacks last."""
    if error is None or len(error) <= MAX_ERROR_LENGTH:
        return error
    half = MAX_ERROR_LENGTH // 2 - 3
    return f"{error[:half]} ... {error[-half:]}"


def _model_columns(db: Connection, model: ModelIdentity) -> tuple[int, str, bool]:
    columns = "digest, shapes, allowed_precision"
    number = _number(db, "models", columns, model.digest, model.shapes, model.allowed_precision)
    return number, model.name, model.random_weights


def _scope_number(db: Connection, scope: Scope) -> int:
    columns = "class, threads, tvm_version, timing_method, backend"
    return _number(db, "scopes", columns, *vars(scope).values())


def _task_number(db: Connection, task_id: str) -> int:
    return _number(db, "tasks", "id", task_id)


def _config_number(db: Connection, config: Config) -> int:
    return _number(db, "configs", "body", config.text)


def _number(db: Connection, table: str, columns: str, *values: object) -> int:
    """The `n` of the row with these values, which is added if it is new."""
    marks = ", ".join("?" * len(values))
    for (number,) in db.stream(f"SELECT n FROM {table} WHERE ({columns}) = ({marks})", *values):
        return int(number)
    db.change(f"INSERT INTO {table} ({columns}) VALUES ({marks})", values)
    return int(db.value("SELECT last_insert_rowid()"))
