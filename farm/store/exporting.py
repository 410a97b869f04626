"""The store as JSON lines. Equal stores give equal text, whatever order they were filled in."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from farm.records import Selection, Trial
from farm.store import autotvm, best, reading
from farm.store.connection import Connection

EXPORT_FORMAT = 2
Line = dict[str, Any]


def all_lines(db: Connection) -> Iterator[str]:
    """Call it inside `db.reading()`."""
    yield from _texts(_descriptions(db))
    yield from _texts(_measurements(db))
    yield from autotvm.lines(db)


def best_lines(db: Connection) -> Iterator[str]:
    """Just what `Store.best_configs` would choose. Call it inside `db.reading()`."""
    yield from _texts(_descriptions(db))
    scopes = db.rows(f"SELECT n FROM scopes ORDER BY {reading.SCOPE}")
    models = db.rows("SELECT n FROM models ORDER BY digest, shapes")
    task_ids = [task_id for (task_id,) in db.rows("SELECT id FROM tasks ORDER BY id")]
    for (scope,) in scopes:
        rows = filter(None, (best.selection_row_to_build(db, model, scope) for (model,) in models))
        yield from _texts(_selection(reading.selection(db, row, as_claimed=True)) for row in rows)
        trials = best.trial_rows(db, scope, task_ids, or_imported=True)
        yield from _texts(_trial(reading.trial(row, as_claimed=True)) for row in trials)


def _descriptions(db: Connection) -> Iterator[Line]:
    yield {"type": "farm", "format": EXPORT_FORMAT}
    for class_id, body, updated in db.rows("SELECT id, body, updated FROM classes ORDER BY id"):
        keys = db.rows("SELECT key FROM class_keys WHERE class = ? ORDER BY key", class_id)
        yield {
            "type": "class",
            **json.loads(body),
            "keys": [key for (key,) in keys],
            "updated": updated,
        }
    for name, digest, shapes, random_weights, tasks, updated in db.rows(
        """SELECT name, digest, shapes, random_weights, tasks, updated
        FROM lowerings JOIN models ON n = model ORDER BY digest, shapes"""
    ):
        model = {"name": name, "digest": digest, "shapes": shapes}
        yield {
            "type": "model",
            "model": {**model, "random_weights": bool(random_weights)},
            "tasks": json.loads(tasks),
            "updated": updated,
        }
    for task_id, body in db.stream("SELECT id, body FROM tasks WHERE body IS NOT NULL ORDER BY id"):
        yield {"type": "task", "id": task_id, "task": json.loads(body)}


def _measurements(db: Connection) -> Iterator[Line]:
    for row in db.stream(f"{reading.RUNS} ORDER BY r.started, r.id"):
        yield {"type": "run", **asdict(reading.run(row))}
    for row in db.stream(f"{reading.SELECTIONS} ORDER BY s.created, s.id"):
        yield _selection(reading.selection(db, row, as_claimed=True))
    for row in db.stream(f"{reading.MODEL_TIMINGS} ORDER BY created, id"):
        yield {"type": "model_timing", **vars(reading.model_timing(row))}
    for row in db.stream(f"{reading.NIGHTS} ORDER BY created, run"):
        yield {"type": "night", **vars(reading.night(row))}
    for row in db.stream(f"{reading.TRIALS} ORDER BY t.created, t.id"):
        yield _trial(reading.trial(row, as_claimed=True))


def _selection(selection: Selection) -> Line:
    return {
        "type": "selection",
        **vars(selection),
        "model": vars(selection.model),
        "scope": vars(selection.scope),
        "configs": {task_id: config.to_json() for task_id, config in selection.configs.items()},
    }


def _trial(trial: Trial) -> Line:
    config = trial.config.to_json()
    return {"type": "trial", **vars(trial), "config": config, "scope": vars(trial.scope)}


def _texts(lines: Iterable[Line]) -> Iterator[str]:
    return map(json.JSONEncoder(separators=(",", ":")).encode, lines)
