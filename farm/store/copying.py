"""A private copy of a database that can't be written to.

SQLite can't read a file in WAL mode without writing beside it, and an old format needs upgrading.
"""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from farm.errors import FarmError


def is_writable(database: Path) -> bool:
    folder = next(parent for parent in database.absolute().parents if parent.exists())
    return all(os.access(path, os.W_OK) for path in (folder, database) if path.exists())


def copy_database(database: Path, folder: Path) -> Path:
    copy = folder / database.name
    try:
        if not (Path(f"{database}-shm").exists() and _back_up(database, copy)):
            for ending in ("", "-wal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(f"{database}{ending}", f"{copy}{ending}")
    except OSError as error:
        raise FarmError(
            f"{database} is read-only, and can't be copied to {folder.parent} to be read: "
            f"{error.strerror}. Check its permissions, or set TMPDIR to a folder with room."
        ) from None
    return copy


def _back_up(database: Path, copy: Path) -> bool:
    """Unlike a copy of the files, this is consistent while another user's command writes."""
    address = f"{database.absolute().as_uri()}?mode=ro"
    try:
        with (
            contextlib.closing(sqlite3.connect(address, uri=True)) as source,
            contextlib.closing(sqlite3.connect(copy)) as destination,
        ):
            source.backup(destination)
    except sqlite3.Error:
        return False
    return True
