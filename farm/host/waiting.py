"""Waiting for other processes: saying what for, and knowing when to give up.

Notices are warnings of the logger `farm.host.waiting`, which reach standard error by default.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from farm.errors import FarmError

# Seconds before a wait is mentioned. Starting a process or a device may take a few.
NOTICE_AFTER, NOTICE_OF_START_AFTER = 3.0, 10.0
# Seconds for a process that is silent or suspended. A busy host alone can cause the shortest.
USUAL_LIMIT, SHORTEST_LIMIT = 30.0, 3.0
_LOOK_INTERVAL = 0.5

_log = logging.getLogger(__name__)
_limits: list[float] = []
# A run meets the same holder at each turn, and one notice is enough.
_mentioned: set[tuple[str, "Process | None"]] = set()


def limit() -> float:
    """How long to wait for a process that is silent or suspended."""
    return max(max(_limits, default=USUAL_LIMIT), SHORTEST_LIMIT)


@contextlib.contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    """Sets `limit` for all threads. Where several are set, the longest holds."""
    _limits.append(seconds)
    try:
        yield
    finally:
        _limits.remove(seconds)


def mention(subject: str, seconds: float) -> None:
    printable = "".join(each if each.isprintable() else " " for each in subject)
    _log.warning("Waiting up to %.0f s for %s.", seconds, printable)


@contextlib.contextmanager
def mentioning(
    subject: Callable[[], str], seconds: float, after: float = NOTICE_AFTER
) -> Iterator[None]:
    """Mentions the wait if the block, which gives up after `seconds`, lasts longer than `after`."""

    def speak() -> None:
        with contextlib.suppress(FarmError, OSError):  # The block will meet the same trouble.
            mention(subject(), seconds)

    timer = threading.Timer(after, speak)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass(frozen=True)
class Process:
    pid: int
    is_suspended: bool

    def __str__(self) -> str:
        return f"process {self.pid}" + (", which is suspended" if self.is_suspended else "")

    @property
    def remedy(self) -> str:
        resume = f"Resume it (`kill -CONT {self.pid}`)"
        return resume if self.is_suspended else "If it is suspended or stuck, resume it"


def find_process(pid: int) -> Process | None:
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return None
    return Process(pid, status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))


def lock_holders(paths: Sequence[Path]) -> list[Process]:
    """The visible processes that hold a `flock` on these files, suspended ones first."""
    pids = []
    with contextlib.suppress(OSError):
        table = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        # A line is like "1: FLOCK ADVISORY WRITE 4321 fd:01:131 0 EOF". Layered file systems
        # give another device here than to `stat`, so only the inode is compared.
        for inode in (path.stat().st_ino for path in paths if path.exists()):
            held = (row for row in table if row[1] == "FLOCK" and row[5].endswith(f":{inode}"))
            pids += [int(row[4]) for row in held]
    holders = filter(None, (find_process(pid) for pid in pids if pid > 0))
    return sorted(holders, key=lambda holder: not holder.is_suspended)


class LockBusy(FarmError):
    def __init__(self, subject: str, holder: Process | None) -> None:
        remedy = holder.remedy if holder else "If it is suspended, resume it"
        super().__init__(f"gave up waiting for {_held(subject, holder)}. {remedy} or end it.")
        self.is_suspended = bool(holder and holder.is_suspended)


class LockWait:
    """One wait for a lock on `paths`. A holder that isn't suspended has `seconds` to release it."""

    def __init__(self, subject: str, paths: Sequence[Path], seconds: float) -> None:
        self._subject, self._paths, self._seconds = subject, paths, seconds
        self._last_look = time.monotonic()
        self._waited = self._suspended = 0.0

    def go_on(self) -> None:
        """Called after each failed attempt. Raises LockBusy when it is time to give up."""
        if time.monotonic() - self._last_look < _LOOK_INTERVAL:
            return
        # Polls are counted, not seconds, to leave out any time in which this process was suspended.
        self._last_look = time.monotonic()
        self._waited += _LOOK_INTERVAL
        holders = lock_holders(self._paths)
        holder = self._other(holders)
        is_suspended = bool(holder and holder.is_suspended)
        self._suspended = self._suspended + _LOOK_INTERVAL if is_suspended else 0.0
        is_own = bool(holders) and holder is None
        if (
            self._waited >= NOTICE_AFTER
            and not is_own
            and (self._subject, holder) not in _mentioned
        ):
            _mentioned.add((self._subject, holder))
            mention(_held(self._subject, holder), limit() if is_suspended else self._seconds)
        if self._waited >= self._seconds or self._suspended >= limit():
            raise LockBusy(self._subject, holder)

    def busy(self) -> LockBusy:
        return LockBusy(self._subject, self._other(lock_holders(self._paths)))

    @staticmethod
    def _other(holders: Sequence[Process]) -> Process | None:
        return next((each for each in holders if each.pid != psutil.Process().pid), None)


@contextlib.contextmanager
def file_lock(path: Path, subject: str, seconds: float) -> Iterator[None]:
    """A lock among processes, whose wait is mentioned and limited as LockWait's is."""
    lock, wait = FileLock(path), LockWait(subject, [path], seconds)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOOK_INTERVAL)
        except Timeout:
            wait.go_on()
    try:
        yield
    finally:
        lock.release()


def _held(subject: str, holder: Process | None) -> str:
    return f"{subject}, held by {f'farm {holder}' if holder else 'another farm process'}"
