"""A bounded sample of the stored timings, from which a new search learns."""

from collections.abc import Iterator
from itertools import islice

from farm.ir.target import DeviceClass
from farm.ir.task import Task
from farm.records import Scope, Trial
from farm.store import reading
from farm.store.connection import Connection

_FEWEST_PER_TASK = 8


def sample(db: Connection, scope: Scope, limit: int) -> list[tuple[Task, DeviceClass, Trial]]:
    with db.reading():
        return list(islice(_nearest_first(db, scope, limit), limit))


def _nearest_first(
    db: Connection, scope: Scope, limit: int
) -> Iterator[tuple[Task, DeviceClass, Trial]]:
    scopes = db.rows(
        """SELECT n, class, classes.body FROM scopes JOIN classes ON classes.id = class
        WHERE backend = ?
        ORDER BY class != ?, threads != ?, tvm_version != ?, timing_method != ?, n DESC""",
        scope.backend,
        scope.device_class,
        scope.threads,
        scope.tvm_version,
        scope.timing_method,
    )
    classes = reading.sound(db, lambda row: (row[0], reading.device_class(*row[1:])), scopes)
    for scope_number, device_class in classes:
        if device_class.emulated and device_class.id != scope.device_class:
            continue
        tasks = db.rows(
            """SELECT n, id, body FROM tasks WHERE body IS NOT NULL
            AND EXISTS (SELECT 1 FROM trials WHERE scope = ? AND task = n) ORDER BY n DESC""",
            scope_number,
        )
        for task_number, task in reading.sound(db, lambda r: (r[0], reading.task(*r[1:])), tasks):
            share = max(_FEWEST_PER_TASK, limit // len(tasks))
            for trial in _fast_and_early(db, scope_number, task_number, share):
                yield task, device_class, trial


def _fast_and_early(db: Connection, scope: int, task: int, share: int) -> list[Trial]:
    """The fastest are the first guesses; the earliest are varied, and show what is slow."""
    timed = f"""SELECT t.rowid FROM trials t
        WHERE scope = ?1 AND task = ?2 AND seconds IS NOT NULL AND {reading.NEVER_WRONG}"""
    rows = db.rows(
        f"""WITH fastest AS ({timed} ORDER BY seconds LIMIT ?3),
            earliest AS ({timed} AND t.rowid NOT IN fastest ORDER BY created LIMIT ?3)
        {reading.TRIALS} WHERE t.rowid IN (SELECT * FROM fastest UNION SELECT * FROM earliest)
        ORDER BY t.seconds""",
        scope,
        task,
        share // 2,
    )
    return reading.sound(db, reading.trial, rows)
