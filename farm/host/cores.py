"""Keeps compiling and searching off the cores of a local device while it is timing.

If the device has cores of its own, other work avoids them. If not, it takes turns with all other
work of all runs on the host, under a readers-writer lock that is freed when a process dies.
"""

import contextlib
import fcntl
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from farm.errors import FarmError
from farm.host import waiting
from farm.host.background import Stopped

# Longer than the largest model takes to compile.
LOCK_TIMEOUT = 1800.0
POLL = 0.02

_this_thread = threading.local()
# Wakes this process's own waiters at once. Other processes find out by polling.
_released = threading.Condition()

CoresBusy = waiting.LockBusy


@contextlib.contextmanager
def working(stop: threading.Event | None = None) -> Iterator[None]:
    """Held while compiling or searching, by any number of threads and processes."""
    if getattr(_this_thread, "has_turn", False):
        yield
        return
    with _turn(fcntl.LOCK_SH, stop, math.inf):
        yield


def timing(
    stop: threading.Event | None = None, until: float = math.inf
) -> contextlib.AbstractContextManager[None]:
    """Held alone, while timing. Raises CoresBusy if the cores aren't free by `until`."""
    return _turn(fcntl.LOCK_EX, stop, until)


@contextlib.contextmanager
def _turn(mode: int, stop: threading.Event | None, until: float) -> Iterator[None]:
    # The locks are folders, since every user can lock one without permission to write to it.
    turn, gate = (Path(tempfile.gettempdir(), f"farm-cores-{name}") for name in ("turn", "gate"))
    wait = waiting.LockWait("this machine's cores", [turn, gate], LOCK_TIMEOUT)

    def pause() -> None:
        if time.monotonic() > until:
            raise wait.busy()
        if stop and stop.is_set():
            raise Stopped
        wait.go_on()
        with _released:
            _released.wait(POLL)

    with contextlib.ExitStack() as held:
        # Whoever waits holds the gate, so that a stream of builds can't starve a device.
        with _locked(gate, mode, pause):
            held.enter_context(_locked(turn, mode, pause))
        _this_thread.has_turn = True
        held.callback(setattr, _this_thread, "has_turn", False)
        yield


@contextlib.contextmanager
def _locked(folder: Path, mode: int, pause: Callable[[], None]) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        raise FarmError(f"cannot lock {folder}. Have its owner make it readable.") from None
    try:
        while not _try_lock(descriptor, mode):
            pause()
        yield
    finally:
        os.close(descriptor)
        with _released:
            _released.notify_all()


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def available() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def avoiding(cpus: Collection[int]) -> Iterator[None]:
    """Moves this process, and what it starts meanwhile, off `cpus` if any others remain."""
    before = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    remaining = before - set(cpus)
    if not remaining or remaining == before:
        yield
        return
    _move_threads(remaining)
    try:
        yield
    finally:
        _move_threads(before)


def _move_threads(cpus: set[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)
