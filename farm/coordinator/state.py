"""The files in FARM_HOME by which a running coordinator is found."""

import json
import re
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from farm.host import paths

# A Unix socket's path has at most 107 bytes, and ssh gives : and % a meaning.
_FIT_FOR_SOCKETS = re.compile(r"[A-Za-z0-9_./-]{1,64}")
_TEMPORARY = "farm-sockets-"


@dataclass(frozen=True)
class Published:
    """A running coordinator's process and addresses.

    `born` tells the process from a later one with the same number.
    """

    pid: int
    born: float
    tracker: str
    sockets: str

    @property
    def control_socket(self) -> str:
        return f"{self.sockets}/control"

    def process(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid)
            is_ours = abs(seconds_after_boot(process) - self.born) < 0.5
            return process if is_ours and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None


def seconds_after_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def log_file() -> Path:
    return paths.home() / "logs" / "coordinator.log"


def read() -> Published | None:
    try:
        return Published(**json.loads(_file().read_text()))
    except (OSError, ValueError, TypeError):
        return None


def publish(published: Published) -> None:
    partial = _file().with_suffix(".partial")
    partial.write_text(json.dumps(asdict(published)))
    partial.replace(_file())


def make_socket_folder() -> Path:
    """A folder that only this user can enter."""
    folder = paths.home() / "sockets"
    if _FIT_FOR_SOCKETS.fullmatch(str(folder)):
        folder.mkdir(mode=0o700)
        return folder
    return Path(tempfile.mkdtemp(prefix=_TEMPORARY, dir="/tmp"))


def clear() -> None:
    """Removes what the last coordinator has left. Only for the holder of the coordinator's lock."""
    published = read()
    if published and Path(published.sockets).name.startswith(_TEMPORARY):
        shutil.rmtree(published.sockets, ignore_errors=True)
    shutil.rmtree(paths.home() / "sockets", ignore_errors=True)
    _file().unlink(missing_ok=True)


def lock_file() -> Path:
    return paths.home() / "coordinator.lock"


def _file() -> Path:
    return paths.home() / "coordinator.json"
