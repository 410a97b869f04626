"""Writing a file so that readers see the old one or the whole new one."""

import os
from collections.abc import Iterable
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.host import paths


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    if path.resolve() in {
        Path(f"{paths.database().resolve()}{end}") for end in ("", "-wal", "-shm")
    }:
        raise InputError(f"{path} is the database itself. Choose another file to write.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which can't be replaced
            with path.open("w", encoding="utf-8") as stream:
                stream.writelines(pieces)
        else:
            _replace(path.resolve(), pieces)
    except OSError as error:
        raise FarmError(f"Can't write {path}: {error.strerror}. Choose another place.") from error


def _replace(path: Path, pieces: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
