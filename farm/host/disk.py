"""Tells a full disk from other failures, and names the folder.

Compilers, linkers and ONNX Runtime meet a full disk with a crash or a truncated file, for which a
config, a device or the model would otherwise get the blame.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from farm.errors import DiskFull
from farm.host import paths

# With less than this free, a disk counts as full once something has failed on it.
MARGIN_BYTES = 1 << 20
# How the C library, Zig and Python report a full disk.
_FULL = re.compile("No space left|quota exceeded|NoSpaceLeft|DiskQuota|No usable temporary")


@contextlib.contextmanager
def scratch(parent: Path | None = None, prefix: str = "farm-") -> Iterator[Path]:
    """A folder that is removed afterwards, in `parent` or else in the temporary folder."""
    parent = parent or temporary_folder()
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        made = tempfile.TemporaryDirectory(dir=parent, prefix=prefix)
    # In this order, since the disk looks full only until the files are removed.
    with made as folder, writing_to(parent):
        yield Path(folder)


@contextlib.contextmanager
def writing_to(folder: Path, size: int = 0) -> Iterator[None]:
    """Turns a failure into DiskFull if it says so, or if `folder` has no room for `size` bytes."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if not has_room(folder, size):
            raise full(folder) from error
        if says_full(str(error)):
            # Space was freed since, or the program also wrote to one of these folders.
            suspects = folder, temporary_folder(), paths.cache()
            raise full(min(suspects, key=_free_bytes)) from error
        raise


def explain(error: OSError) -> str:
    """The message for an error that doesn't say where it arose, naming the folder if it is full."""
    if says_full(str(error)):
        for folder in (paths.home(), temporary_folder(), paths.cache()):
            if not has_room(folder):
                return str(full(folder))
    return str(error)


def reported(message: str | None) -> DiskFull | None:
    """The error that another of farm's processes on this machine has passed on as text."""
    match = re.search(r"No space left in .*: its disk is full\..*", message or "")
    return DiskFull(match[0]) if match else None


def temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # It could write to none of the usual places.
        return Path(os.environ.get("TMPDIR") or "/tmp")


def says_full(message: str) -> bool:
    return _FULL.search(message) is not None


def has_room(folder: Path, size: int = 0) -> bool:
    """Allocates a file to find out, since the free bytes ignore quotas and inodes."""
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(folder)) as file:
            os.posix_fallocate(file.fileno(), 0, size + MARGIN_BYTES)
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return True


def full(folder: Path) -> DiskFull:
    """The error, which names the setting that moves `folder` if there is one."""
    advice = "Free some space"
    for variable, root in (("FARM_CACHE", paths.cache()), ("FARM_HOME", paths.home())):
        if folder.is_relative_to(root):
            folder, advice = root, f"{advice}, or set {variable} to a folder on another disk"
            break
    else:
        if (folder.parent if folder.name.startswith("farm-") else folder) == temporary_folder():
            folder = temporary_folder()
            advice += ", or set TMPDIR to a folder on another disk"
    return DiskFull(f"No space left in {folder}: its disk is full. {advice}.")


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free if has_room(folder) else 0


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
