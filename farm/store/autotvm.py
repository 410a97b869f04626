"""AutoTVM logs, from TVM 0.19 and earlier. They are kept and passed on, and never built from.

A line has one of two forms:

    0.1 (up to TVM 0.6)  {"i": [target, task, arguments, keywords, workload, config], "r": result}
    0.2                  {"input": [target, task, arguments, keywords], "config": {}, "result": ...}

A result is [seconds of each repeat, error number, seconds spent, time of day].
"""

import hashlib
import json
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from farm.store import reading
from farm.store.connection import Connection

NOTICE = (
    "AutoTVM records can't drive builds on today's TVM. They serve TVM 0.19 and earlier, through "
    "`farm db export --format autotvm --best`."
)
_LARGEST_NUMBER = 1e15


@dataclass(frozen=True)
class Record:
    """A line of an AutoTVM log.

    `workload` is the name, then the arguments. `seconds` is None for a failure.
    """

    target: str
    workload: list[Any]
    knobs: dict[str, Any]
    seconds: float | None
    created: float
    data: dict[str, Any]

    @property
    def line(self) -> str:
        return json.dumps(self.data, sort_keys=True)

    @property
    def old_form(self) -> bool:
        return "input" not in self.data


def parse(data: dict[str, Any]) -> Record:
    """Raises ValueError for anything but a whole record in either form."""
    match data:
        case {
            "input": [str(target), str(task), list(arguments), dict()],
            "config": {"index": int(), "code_hash": str() | None, "entity": list(entities)},
            "result": result,
        }:
            workload = [task, *arguments]
        case {
            "i": [str(target), str(task), list(arguments), dict(), given, {"e": list(entities)}],
            "r": result,
            "v": 0.1,
        } if given is None or (isinstance(given, list) and given):
            workload = given or [task, *arguments]
        case _:
            raise ValueError("an AutoTVM record's input, config or version is malformed")
    seconds, created = _result(result)
    knobs = dict(map(_knob, entities))
    # TVM skips a record with no knobs when it loads a log, so it must not hide one that has them.
    return Record(target, workload, knobs, seconds if knobs else None, created, data)


def put(db: Connection, record: Record) -> bool:
    line = record.line
    id_ = hashlib.sha256(line.encode()).hexdigest()[:32]
    return db.change(
        "INSERT OR IGNORE INTO autotvm_records VALUES (?, ?, ?, ?, ?, ?)",
        (id_, record.target, json.dumps(record.workload), record.seconds, record.created, line),
    )


def of_line(line: str) -> Record:
    return parse(json.loads(line))


def best(db: Connection) -> list[Record]:
    """For each target and workload, the lowest mean time, as `apply_history_best` chooses."""
    rows = db.rows(
        """SELECT (SELECT line FROM autotvm_records
            WHERE (target, workload) = (pair.target, pair.workload) AND seconds IS NOT NULL
            ORDER BY seconds, id LIMIT 1)
        FROM (SELECT DISTINCT target, workload FROM autotvm_records ORDER BY 1, 2) pair"""
    )
    return reading.sound(db, of_line, (line for (line,) in rows if line))


def _result(result: Any) -> tuple[float | None, float]:
    match result:
        case [[*costs], int(error), int() | float(), int() | float() as created] if (
            0 <= created < _LARGEST_NUMBER
        ):
            if error != 0:
                return None, created
            if costs and all(type(c) in (int, float) and 0 < c < _LARGEST_NUMBER for c in costs):
                return fmean(costs), created
    raise ValueError("an AutoTVM record's result is malformed")


def _knob(entity: Any) -> tuple[str, Any]:
    match entity:
        case [str(name), "sp" | "re" | "an" | "ot", value]:
            return name, value
    raise ValueError(f"the AutoTVM knob {entity!r:.60} is malformed")
