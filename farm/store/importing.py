"""Reads farm's exports and AutoTVM's logs, line by line, keeping every line that is sound."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from farm.errors import InputError
from farm.store import autotvm
from farm.store.connection import Connection
from farm.store.exporting import EXPORT_FORMAT
from farm.store.lines import LINES

MAX_LINE_LENGTH = 32 << 20
MAX_PROBLEMS_LISTED = 100
# A file that starts with this many unknown lines is something else, and isn't read to its end.
_PATIENCE = 1000
# Lines are validated between transactions, which leaves the database to any run that is going on.
_BATCH = 2000
_READS = "`farm db import` reads the files of `farm db export` and AutoTVM logs."
_RETUNE = "farm can't use them: run `farm tune` on the model instead."
_METASCHEDULE = f"holds records of MetaSchedule's own database. {_RETUNE}"
_PICKLED = re.compile(r"[^\t{]+(\t[A-Za-z0-9+/=]{8,}){3}(\t|$)")

Put = Callable[[Connection], bool]


@dataclass
class FileResult:
    """What reading one file found.

    `records` counts the sound lines by kind, and `added` those that were new to the store.
    `problems` describes the first of the `damaged` lines. `refusal` says why reading stopped.
    """

    file: str
    records: Counter[str] = field(default_factory=Counter)
    added: int = 0
    damaged: int = 0
    problems: list[str] = field(default_factory=list)
    refusal: str | None = None


class _Unknown(ValueError):
    """The line is no kind of record that farm reads."""


class _Foreign(_Unknown):
    """The line belongs to a format that has a name."""


def read_file(path: Path, db: Connection | None) -> FileResult:
    """Merges a file into `db`; with none, only validates it."""
    result = FileResult(str(path))
    puts = _sound_lines(path, result)
    while batch := list(islice(puts, _BATCH)):
        if db is not None:
            with db.writing():
                result.added += sum(put(db) for put in batch)
    return result


def _sound_lines(path: Path, result: FileResult) -> Iterator[Put]:
    recognised = False
    try:
        for number, text in _lines(path):
            try:
                parsed = _parse(text)
            except ValueError as error:
                if isinstance(error, _Foreign) and not recognised:
                    raise InputError(f"{error} {_READS}") from None
                recognised |= not isinstance(error, _Unknown)
                result.damaged += 1
                if len(result.problems) < MAX_PROBLEMS_LISTED:
                    result.problems.append(f"line {number}: {_explain(error)}")
                if not recognised and result.damaged >= _PATIENCE:
                    break
                continue
            recognised = True
            if parsed:
                result.records[parsed[0]] += 1
                yield parsed[1]
        if not recognised:
            first = f" ({result.problems[0]})" if result.problems else ""
            result.damaged, result.problems = 0, []
            raise InputError(f"holds no records{first}. {_READS}")
    except InputError as error:
        result.refusal = str(error)
    except OSError as error:
        result.refusal = f"can't be read: {error.strerror}. Check the path."


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if path.is_dir():
        if (path / "database_workload.json").exists():
            raise InputError(_METASCHEDULE)
        raise InputError("is a folder. Name the files in it.")
    # A byte that isn't UTF-8 must cost its own line only.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH), ""), 1):
            if len(line) == MAX_LINE_LENGTH:
                raise InputError(f"line {number} is over the limit of 32 MB, so reading stopped.")
            text = line.strip()
            if text and not text.startswith("#"):
                yield number, text


def _parse(text: str) -> tuple[str, Put] | None:
    """The kind of record and how to store it, or None for an export's first line."""
    data = _json(text)
    match data:
        case {"type": "farm", "format": int(found)}:
            if found > EXPORT_FORMAT:
                raise InputError(
                    f"was exported by a newer farm (format {found}; this one reads up to "
                    f"{EXPORT_FORMAT}). Upgrade farm."
                )
            return None
        case {"type": str(kind), **fields} if kind in LINES:
            return kind, LINES[kind].model_validate(fields).put
        case {"i": [list(), list()], "r": _}:
            raise _Foreign(f"holds records of TVM's auto_scheduler (Ansor). {_RETUNE}")
        case [int(), [list(), *_]] | [str(), str()]:
            raise _Foreign(_METASCHEDULE)
        case {"input": _, "result": _} | {"i": _, "r": _}:
            json.dumps(data, allow_nan=False)  # raises for NaN, which no JSON report could hold
            return "autotvm", partial(autotvm.put, record=autotvm.parse(data))
    raise _Unknown("not a record of farm or AutoTVM")


def _json(text: str) -> Any:
    try:
        return from_json(text.encode())
    except ValueError as error:
        if text.startswith("SQLite format 3"):
            raise _Foreign("is a database. Run `farm db export` on the farm it is from.") from None
        if text == "[":
            raise _Foreign("is one JSON array. Write one record a line: jq -c '.[]'.") from None
        if _PICKLED.match(text):
            raise _Foreign(
                "is an AutoTVM log in the pickle protocol, which can carry code. "
                "Write it again as JSON with the TVM that made it."
            ) from None
        if isinstance(error, UnicodeError):
            raise _Unknown("not UTF-8 text") from None
        raise _Unknown(f"not JSON: {str(error).replace('at line 1 ', 'at ')}") from None


def _explain(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"]))[:100]
    message = first["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
