"""One SQLite connection that threads can share, with SQLite's errors put in the user's terms."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.store import migrations

BUSY_SECONDS = 60
_CACHE_KIB = 32_000


class DamagedPage(FarmError):
    """A part of the file that SQLite can't read."""


class Connection:
    """An open database file, with its transactions and errors.

    `met_damage` says that some text wasn't UTF-8, or that a reader passed over a record. With
    `copy`, that file is opened in the place of `path`, which messages still name.
    """

    def __init__(self, path: Path, copy: Path | None = None) -> None:
        self.path, self.met_damage = path, False
        self._lock = threading.RLock()
        with self._explained():
            file = copy or path
            file.parent.mkdir(parents=True, exist_ok=True)
            self._sqlite = sqlite3.connect(
                file, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._sqlite.text_factory = self._text
            try:
                with self._explained():  # While the file is open, to look at its schema.
                    self._prepare()
            except BaseException:
                self._sqlite.close()
                raise

    def close(self) -> None:
        with self._lock:
            self._sqlite.close()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock, self._explained():
            rows = self._sqlite.execute(sql, parameters).fetchall()
        if bytes in map(type, chain.from_iterable(rows)):  # farm stores none, so it was text.
            self.met_damage = True
            return [tuple(self._text(v) if type(v) is bytes else v for v in row) for row in rows]
        return rows

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def stream(self, sql: str, *parameters: object) -> Iterator[Any]:
        """Rows one at a time, for results too large to hold. Call it inside `reading`."""
        with self._explained():
            return self._sqlite.execute(sql, parameters)

    def change(self, sql: str, parameters: Sequence[object]) -> bool:
        """Whether the statement changed a row. Call it inside `writing`."""
        return self._sqlite.execute(sql, parameters).rowcount > 0

    def writing(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN IMMEDIATE", self._sqlite.commit)

    def reading(self) -> AbstractContextManager[None]:
        """Every query inside sees the same moment."""
        # A commit would fail if a query had met a damaged page.
        return self._transaction("BEGIN", self._sqlite.rollback)

    @contextmanager
    def _transaction(self, begin: str, end: Callable[[], None]) -> Iterator[None]:
        with self._lock, self._explained():
            if self._sqlite.in_transaction:
                yield
                return
            try:
                self._sqlite.execute(begin)
                yield
                end()
            except BaseException:
                self._sqlite.rollback()
                raise

    def _text(self, stored: bytes) -> str:
        """sqlite3's own decoding would fail the whole query for one damaged byte."""
        try:
            return stored.decode()
        except UnicodeDecodeError:
            self.met_damage = True
            return stored.decode(errors="replace")

    def _prepare(self) -> None:
        # First, so that a file that isn't ours to change is refused before anything is written.
        outdated = migrations.is_outdated(self._sqlite, self.path)
        self._use_write_ahead_log()
        # A commit then survives any death of the process without waiting for the disk.
        self._sqlite.execute("PRAGMA synchronous = NORMAL")
        self._sqlite.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        if outdated:
            with self.writing():
                migrations.migrate(self._sqlite, self.path)
        # Only now, as a migration may replace a table that others refer to.
        self._sqlite.execute("PRAGMA foreign_keys = ON")

    def _use_write_ahead_log(self) -> None:
        # SQLite's busy timeout doesn't cover this switch, which processes race for on a new file.
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._sqlite.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # sqlite3 fails to decode its own message when that quotes a damaged schema.
            may_be_schema = isinstance(error, UnicodeDecodeError) or _code(error) in (
                sqlite3.SQLITE_ERROR,
                sqlite3.SQLITE_CORRUPT,
            )
            if may_be_schema and not migrations.has_sound_schema(self._sqlite):
                text = f"Can't use the database {self.path}: its schema is damaged. {_DAMAGED}"
                raise FarmError(text) from error
            advice = _ADVICE.get(_code(error))
            if advice is None:
                raise
            kind = DamagedPage if _code(error) == sqlite3.SQLITE_CORRUPT else FarmError
            raise kind(f"Can't use the database {self.path}: {error}. {advice}") from error


_NO_ROOM = (
    "The disk may be full: free some space, or set FARM_HOME to another disk, and run again. "
    "What was stored before is safe."
)
_NO_ACCESS = "Check its permissions and its folder's, or set FARM_HOME to another folder."
_DAMAGED = "Restore it from a backup, or move it away and import an export of it."
RESCUE = (
    "Restore it from a backup, or rescue what is readable with `farm db export`, and import that "
    "into a new FARM_HOME."
)
_ADVICE = {
    sqlite3.SQLITE_FULL: _NO_ROOM,
    sqlite3.SQLITE_IOERR: _NO_ROOM,
    sqlite3.SQLITE_CANTOPEN: _NO_ACCESS,
    sqlite3.SQLITE_READONLY: _NO_ACCESS,
    sqlite3.SQLITE_PERM: _NO_ACCESS,
    sqlite3.SQLITE_CORRUPT: RESCUE,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_BUSY: f"Another program has held it for {BUSY_SECONDS} s: close that program.",
}


def _code(error: Exception) -> int:
    """The primary result code, which is the low byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
