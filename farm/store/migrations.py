"""The database's format. `formats/N.sql` turns format N - 1 into format N."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from farm.errors import InputError

FORMAT = 2
FORMATS = Path(__file__).with_name("formats")
APPLICATION_ID = int.from_bytes(b"farm")


def is_outdated(sqlite: sqlite3.Connection, path: Path) -> bool:
    return _format_of(sqlite, path) < FORMAT


def migrate(sqlite: sqlite3.Connection, path: Path) -> None:
    """Brings the file up to date within the caller's transaction, so wholly or not at all."""
    for number in range(_format_of(sqlite, path) + 1, FORMAT + 1):
        for statement in _statements((FORMATS / f"{number}.sql").read_text(encoding="utf-8")):
            sqlite.execute(statement)
    sqlite.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sqlite.execute(f"PRAGMA user_version = {FORMAT}")


def _format_of(sqlite: sqlite3.Connection, path: Path) -> int:
    application, found, tables = sqlite.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise InputError(
            f"{path} is another program's database. Move it away, or set FARM_HOME to another "
            "folder."
        )
    if found > FORMAT:
        raise InputError(
            f"{path} was written by a newer farm (format {found}; this one reads up to {FORMAT}) "
            "and was left untouched. Upgrade farm, or set FARM_HOME to another folder."
        )
    return int(found)


def _statements(script: str) -> Iterator[str]:
    # executescript would commit the transaction that makes a migration atomic.
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
