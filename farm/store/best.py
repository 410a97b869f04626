"""What "best" means, for a task and for a model. Scopes and models are given by their `n`."""

from collections.abc import Iterable, Iterator
from typing import Any

from farm.records.ranking import Ranking
from farm.store import reading
from farm.store.connection import Connection

OF_TASK = "t.scope = ?1 AND t.task = (SELECT n FROM tasks WHERE id = ?2)"
# Only checked and failed trials bear on the best. Their indexes spare reading the many others.
_EVIDENCE = f"""{reading.TRIALS} WHERE t.rowid IN (
        SELECT rowid FROM trials t INDEXED BY checked_trials
        WHERE {OF_TASK} AND checked AND outcome = 'ok'
        UNION ALL
        SELECT rowid FROM trials t INDEXED BY failed_trials WHERE {OF_TASK} AND outcome != 'ok')
    ORDER BY t.created, t.id"""


def trial_rows(db: Connection, scope: int | None, task_ids: Iterable[str]) -> Iterator[Any]:
    """Each task's best trial: one checked here, else one that another farm checked.

    Damaged rows are given too, for the reader to count.
    """
    for task_id in task_ids:
        ours, theirs, rows = Ranking(), Ranking(), {}
        failed_here = []
        for row in db.rows(_EVIDENCE, scope, task_id):
            try:
                trial = reading.trial(row)
            except reading.DAMAGE:
                yield row
                continue
            rows[trial.id] = row
            ours.add(trial)
            if reading.is_imported_trial(row):
                theirs.add(reading.trial(row, as_claimed=True))
            elif trial.seconds is None:
                failed_here.append(trial)
        # A failure here outweighs another farm's check, whichever came first.
        for trial in failed_here:
            theirs.add(trial)
        if best := ours.best or theirs.best:
            yield rows[best.id]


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


def comparison_rows(db: Connection, condition: str, *values: object) -> list[Any]:
    """For each model and class, the latest that meets the condition. This farm's come first."""
    return db.rows(
        f"""{reading.COMPARISONS} WHERE c.id IN (
            SELECT first_value(id) OVER (
                PARTITION BY model, class ORDER BY imported, created DESC, id)
            FROM comparisons WHERE {condition})
        ORDER BY c.name, shapes, c.key, c.class, c.created DESC, c.id""",
        *values,
    )
