"""Rows to records. Each query here is completed by the caller's WHERE clause."""

import json
from functools import lru_cache
from typing import Any

from farm.kernels.config import Config
from farm.kernels.task import Task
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
from farm.store.connection import Connection
from farm.target import DeviceClass, Target

SCOPE = "scopes.class, scopes.threads, scopes.tvm_version, scopes.timing_method"

TRIALS = f"""SELECT tasks.id, configs.body, {SCOPE}, t.outcome, t.seconds, t.device, t.cpus,
        t.checked, t.imported, t.final, t.error, t.temperature, t.run, t.id, t.created
    FROM trials t CROSS JOIN tasks ON tasks.n = t.task CROSS JOIN configs ON configs.n = t.config
    CROSS JOIN scopes ON scopes.n = t.scope"""

SELECTIONS = f"""SELECT s.name, digest, shapes, s.random_weights, {SCOPE}, s.latency_ms,
        s.default_latency_ms, s.max_error, s.device, s.checked, s.imported, s.run, s.id, s.created
    FROM selections s JOIN models ON models.n = s.model JOIN scopes ON scopes.n = s.scope"""

RUNS = f"""SELECT r.name, digest, shapes, r.random_weights, {SCOPE}, r.key, r.farm_version,
        r.settings, r.status, r.error, r.finished, r.id, r.started
    FROM runs r JOIN models ON models.n = r.model JOIN scopes ON scopes.n = r.scope"""

MODEL_TIMINGS = """SELECT run, selection, device, samples_ms, latency_ms, default_latency_ms,
        reference_ms, software, temperature, id, created
    FROM model_timings"""

NIGHTS = """SELECT nights.run, job, latency_ms, baseline_ms, second_run, regressed, changes,
        created, later_runs
    FROM nights"""

# Whether the config of the trial `t` has never given a wrong answer for its task in its scope.
# The test against 'ok' lets SQLite use the small index of failures.
NEVER_WRONG = """NOT EXISTS (SELECT 1 FROM trials w INDEXED BY failed_trials
    WHERE (w.scope, w.task, w.outcome, w.config) = (t.scope, t.task, 'wrong', t.config)
    AND w.outcome != 'ok')"""


def scope_number(db: Connection, scope: Scope) -> int | None:
    values = (scope.device_class, scope.threads, scope.tvm_version, scope.timing_method)
    number: int | None = db.value(f"SELECT n FROM scopes WHERE ({SCOPE}) = (?, ?, ?, ?)", *values)
    return number


def model_number(db: Connection, model: ModelIdentity) -> int | None:
    number: int | None = db.value(
        "SELECT n FROM models WHERE digest = ? AND shapes = ?", model.digest, model.shapes
    )
    return number


def trial(row: Any, as_claimed: bool = False) -> Trial:
    """With `as_claimed`, an imported trial keeps the `checked` that its own farm gave it."""
    outcome, seconds, device, cpus, checked, imported, final, *rest = row[6:]
    return Trial(
        row[0],
        config(row[1]),
        _scope(*row[2:6]),
        Outcome(outcome),
        seconds,
        device,
        tuple(map(int, cpus.split(","))) if cpus else (),
        bool(checked) and (as_claimed or not imported),
        bool(final),
        *rest,
    )


def selection(db: Connection, row: Any, as_claimed: bool = False) -> Selection:
    latency, default_latency, error, device, checked, imported, run_id, id_, created = row[8:]
    configs = db.rows(
        """SELECT tasks.id, configs.body FROM selected_configs
        JOIN tasks ON tasks.n = task JOIN configs ON configs.n = config
        WHERE selection = ? ORDER BY tasks.id""",
        id_,
    )
    return Selection(
        _model(*row[:4]),
        _scope(*row[4:8]),
        {task_id: config(body) for task_id, body in configs},
        latency,
        default_latency,
        error,
        device,
        bool(checked) and (as_claimed or not imported),
        run_id,
        id_,
        created,
    )


def run(row: Any) -> Run:
    key, version, settings, status, *rest = row[8:]
    model, scope = _model(*row[:4]), _scope(*row[4:8])
    return Run(model, key, scope, version, json.loads(settings), RunStatus(status), *rest)


def model_timing(row: Any) -> ModelTiming:
    run_id, selection_id, device, samples, *rest = row
    return ModelTiming(run_id, selection_id, device, tuple(json.loads(samples)), *rest)


def night(row: Any) -> Night:
    run_id, job, latency, baseline, second, regressed, changes, created, later = row
    changes, later = tuple(json.loads(changes)), tuple(json.loads(later))
    return Night(run_id, job, latency, baseline, second, bool(regressed), changes, created, later)


def device_class(body: str) -> DeviceClass:
    data = json.loads(body)
    target = Target(**{**data["target"], "mattr": tuple(data["target"]["mattr"])})
    return DeviceClass(**{**data, "target": target})


@lru_cache(maxsize=4096)
def task(body: str) -> Task:
    return Task.from_json(json.loads(body))


@lru_cache(maxsize=4096)
def config(body: str) -> Config:
    return Config.from_json(json.loads(body))


def _model(name: str, digest: str, shapes: str, random_weights: int) -> ModelIdentity:
    return ModelIdentity(name, digest, shapes, bool(random_weights))


_scope = lru_cache(maxsize=256)(Scope)
