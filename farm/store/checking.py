"""Whether a database is sound: as a SQLite file, and as farm's records."""

import collections
import json

from farm.records import Outcome
from farm.store import reading
from farm.store.connection import Connection
from farm.store.exporting import Export
from farm.store.lines import ConfigFields

_TALLIED = "SELECT run, scope, device, outcome, trials, finals FROM tallies"
_COUNTED = """SELECT coalesce(run, ''), scope, device, outcome, count(*), sum(final) FROM trials
    GROUP BY 1, 2, 3, 4"""
_OUTCOMES = ", ".join(f"'{outcome}'" for outcome in Outcome)
_SHOULD_BE_EMPTY = {
    "rows that refer to a missing row": "SELECT 1 FROM pragma_foreign_key_check",
    "trials whose time doesn't fit their outcome": f"""SELECT 1 FROM trials
        WHERE outcome NOT IN ({_OUTCOMES}) OR (outcome = 'ok') != coalesce(seconds > 0, 0)""",
    "counts that differ from the trials": f"""SELECT * FROM ({_TALLIED} EXCEPT {_COUNTED})
        UNION ALL SELECT * FROM ({_COUNTED} EXCEPT {_TALLIED})""",
}


def find_problems(db: Connection) -> list[str]:
    with db.reading():
        problems = [text for (text,) in db.rows("PRAGMA integrity_check(20)") if text != "ok"]
        if problems:
            return problems
        for description, query in _SHOULD_BE_EMPTY.items():
            if count := db.value(f"SELECT count(*) FROM ({query})"):
                problems.append(f"{description}: {count}")
        tasks = db.stream("SELECT id, body FROM tasks WHERE body IS NOT NULL")
        wrong = (row[0] for row in tasks if not reading.is_sound(reading.task, *row))
        problems += [f"task {task_id!r} doesn't match its id" for task_id in wrong]
        configs = db.stream("SELECT body FROM configs")
        if count := sum(not reading.is_sound(_allowed_config, *row) for row in configs):
            problems.append(f"configs that are malformed or unknown to this farm: {count}")
        export = Export(db)
        collections.deque(export.all_lines(), maxlen=0)
        problems += [f"damaged {kind} records: {count}" for kind, count in export.damaged.items()]
        if db.met_damage and not problems:
            problems.append("some text is not UTF-8")
    return problems


def _allowed_config(body: str) -> None:
    ConfigFields.model_validate(json.loads(body)).checked()
