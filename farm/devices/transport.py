"""What the coordinator needs from a way in to a device."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from farm.agent.runtime import Progress
from farm.backends.driver import Driver
from farm.devices.probe import Probe
from farm.devices.readings import Readings
from farm.errors import FarmError
from farm.toolchains import Toolchain

COMMAND_SECONDS = 30
READING_SECONDS = 10
UPLOAD_SECONDS = 300


@dataclass(frozen=True)
class Place:
    """Where a device's server lives.

    `name` is unique to one device of one farm, stays the same and is safe in a shell.

    The device's server is reached on this host through the Unix socket `socket`.
    """

    name: str
    socket: Path


class Transport(Protocol):
    """A way in to a device. Methods raise FarmError with a reason for the user."""

    def probe(self) -> Probe: ...

    def prepare(self, toolchain: Toolchain, progress: Progress) -> list[str]:
        """Installs the server. Returns the host's command that runs it until its input ends."""

    def run_probe(self, toolchain: Toolchain, driver: Driver) -> str:
        """What the driver's probe prints there."""

    def readings(self) -> Readings: ...

    def clean_up(self) -> None:
        """Removes what a server that didn't end by itself has left."""

    def close(self) -> None:
        """Undoes what reaching the device took."""


def run_command(
    command: Sequence[str], seconds: float = COMMAND_SECONDS, stdin: bytes = b""
) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=seconds)
    except FileNotFoundError:
        raise FarmError(f"{command[0]} was not found. Install it and put it on PATH.") from None
    except subprocess.TimeoutExpired:
        raise FarmError(f"No answer over {Path(command[0]).name} in {seconds:.0f} s.") from None
    output, errors = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
    return subprocess.CompletedProcess(command, done.returncode, output, errors)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:300]
