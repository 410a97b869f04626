"""Reads as much of a table as its pages allow."""

import contextlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from farm.store.connection import Connection, DamagedPage

_MOST_ROWS_A_PAGE = 256


def rows(db: Connection, table: str, query: str, order: str) -> Iterator[Any]:
    """The query's row for each row of `table` ("trials t"), or None where that can't be read.

    `order` must start with a plus. SQLite then sorts without an index, and so meets any damaged
    page before it gives the first row.
    """
    try:
        found = db.stream(f"{query} ORDER BY {order}")
    except DamagedPage:
        found = _one_by_one(db, table, query)
    count = 0
    for row in found:
        count += 1
        yield row
    yield from repeat(None, _first_readable(db, table, "count(*)", "max(rowid)") - count)


def _one_by_one(db: Connection, table: str, query: str) -> Iterator[Any]:
    for rowid in range(1, _first_readable(db, table, "max(rowid)", "count(*)") + 1):
        with contextlib.suppress(DamagedPage):
            yield from db.rows(f"{query} WHERE {table.split()[-1]}.rowid = ?", rowid)


def _first_readable(db: Connection, table: str, *sizes: str) -> int:
    """A count reads an index and the highest rowid reads the table, so one of them may survive."""
    most = db.value("PRAGMA page_count") * _MOST_ROWS_A_PAGE
    for size in sizes:
        with contextlib.suppress(DamagedPage):
            if (found := int(db.value(f"SELECT {size} FROM {table}") or 0)) <= most:
                return found
    raise DamagedPage(f"The table {table} of {db.path} is unreadable. Restore it from a backup.")
