"""What "best" means, for a task and for a model. Scopes and models are given by their `n`."""

from collections.abc import Iterable
from typing import Any

from farm.store import reading
from farm.store.connection import Connection

_CHECKED = f"""FROM trials t INDEXED BY checked_trials
    WHERE t.scope = ? AND t.task = (SELECT n FROM tasks WHERE id = ?)
    AND t.checked AND t.outcome = 'ok' AND {reading.NEVER_WRONG}"""
# Keeps the search of a task with years of history to a short stretch of the index.
_LONGEST_MEETING_SECONDS = 24 * 3600


def trial_rows(
    db: Connection, scope: int | None, task_ids: Iterable[str], or_imported: bool
) -> list[Any]:
    """For each task, the winner of the latest meeting of finalists, else the fastest checked trial.

    The fastest of many timings, taken on different days and devices, is mostly the luckiest.
    """
    rows = []
    for task_id in task_ids:
        latest = db.rows(
            f"""SELECT imported, final, run, device, created {_CHECKED} AND imported <= ?
            ORDER BY imported, final DESC, created DESC, id LIMIT 1""",
            scope,
            task_id,
            or_imported,
        )
        for imported, final, run, device, created in latest:
            meeting = "AND run IS ? AND device = ? AND created > ?" if final else ""
            rows += db.rows(
                f"""{reading.TRIALS} WHERE t.rowid = (SELECT t.rowid {_CHECKED}
                AND imported = ? AND final = ? {meeting} ORDER BY seconds, id LIMIT 1)""",
                scope,
                task_id,
                imported,
                final,
                *((run, device, created - _LONGEST_MEETING_SECONDS) if final else ()),
            )
    return rows


def selection_row(db: Connection, model: int | None, scope: int | None, imported: bool) -> Any:
    """The latest selection, unless one of its configs is known to be wrong; or None.

    A run stores a selection only when it beat the one before, timed in turn with it. So the latest
    is the best, whatever the latencies of different days say. A failed check counts against a
    selection that is older; and one made here, against any imported selection.
    """
    rows = db.rows(
        f"""{reading.SELECTIONS}
        WHERE s.model = ? AND s.scope = ? AND s.imported = ? AND s.checked AND NOT EXISTS (
            SELECT 1 FROM selected_configs c CROSS JOIN trials w INDEXED BY failed_trials
            WHERE c.selection = s.id AND w.outcome != 'ok'
                AND (w.scope, w.task, w.outcome, w.config) = (s.scope, c.task, 'wrong', c.config)
                AND (w.imported < s.imported OR w.imported = s.imported AND w.created > s.created))
        ORDER BY s.created DESC, s.id LIMIT 1""",
        model,
        scope,
        imported,
    )
    return rows[0] if rows else None


def selection_row_to_build(db: Connection, model: int | None, scope: int | None) -> Any:
    """This farm's best selection, else the latest imported one, else None."""
    return selection_row(db, model, scope, False) or selection_row(db, model, scope, True)


def check_row(db: Connection, model: int | None, scope: int | None, fingerprint: str) -> Any:
    """This farm's latest check of a library, else the latest imported one, else None."""
    rows = db.rows(
        f"""{reading.CHECKS} WHERE (c.model, c.scope, c.fingerprint) = (?, ?, ?)
        ORDER BY c.imported, c.created DESC, c.id LIMIT 1""",
        model,
        scope,
        fingerprint,
    )
    return rows[0] if rows else None


def check_rows_once_failed(db: Connection, scope: int) -> list[Any]:
    """The `check_row` of each library that has ever been wrong."""
    libraries = db.rows(
        """SELECT model, fingerprint FROM checks WHERE scope = ? AND problem IS NOT NULL
        GROUP BY model, fingerprint ORDER BY fingerprint, min(created)""",
        scope,
    )
    return [check_row(db, model, scope, fingerprint) for model, fingerprint in libraries]
