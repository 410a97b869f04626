"""Entries of FARM_CACHE. Each has a checksum beside it, and is made again unless that matches."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from farm.host import disk, waiting

# The prefix of the scratch folder in which a file is made.
BUILDING = "building-"
# Longer than a large download, or an agent's build on a slow machine.
_LOCK_SECONDS = 2 * 3600


def cached_file(path: Path, make: Callable[[Path], object]) -> Path:
    """`make` writes the file to the path that it is given.

    No process waits for another. At worst, two make the same file.
    """
    if not is_intact(path):
        with disk.scratch(path.parent, BUILDING) as scratch:
            made = scratch / path.name
            make(made)
            _put_in_place(made, path)
    return path


def cached_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """`fill` writes files into the empty folder that it is given, in one process at a time."""
    if is_intact(folder):
        return folder
    with locked(folder):
        if not is_intact(folder):
            prefix = f"{folder.name}.partial"
            remove_abandoned(folder.parent, prefix)
            with disk.scratch(folder.parent, prefix) as scratch:
                made = scratch / folder.name
                made.mkdir()
                fill(made)
                _put_in_place(made, folder)
    return folder


@contextlib.contextmanager
def tool_folder(folder: Path) -> Iterator[None]:
    """Locks a tool's own cache folder, and empties it if it changed since the last good run."""
    with locked(folder), disk.writing_to(folder):
        if not is_intact(folder):
            remove(folder)
            folder.mkdir()
        yield
        remove(checksum_file(folder))
        checksum_file(folder).write_bytes(_checksum(folder))


def is_intact(path: Path) -> bool:
    try:
        return checksum_file(path).read_bytes() == _checksum(path)
    except OSError:
        return False


def checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = path.with_name(f"{path.name}.lock")
    with contextlib.ExitStack() as held:
        with disk.writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(waiting.file_lock(lock, f"the cache's {path.name}", _LOCK_SECONDS))
        yield


def remove_abandoned(folder: Path, prefix: str) -> None:
    """Removes what killed processes left. The caller must hold the lock that they held."""
    for path in list(folder.rglob(f"{prefix}*")):
        remove(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _put_in_place(made: Path, path: Path) -> None:
    checksum_file(made).write_bytes(_checksum(made))
    for new, place in ((checksum_file(made), checksum_file(path)), (made, path)):
        # A file replaces a file in one step, so that a reader never finds none.
        if new.is_dir() or place.is_dir():
            remove(place)
        new.replace(place)


def _checksum(path: Path) -> bytes:
    """A digest of each file's name, content and whether it is executable."""
    digest = hashlib.sha256()
    files = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
    for file in files:
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()
        name = file.relative_to(path.parent)
        digest.update(os.fsencode(f"{name} {content} {os.access(file, os.X_OK)}\n"))
    return digest.hexdigest().encode()
