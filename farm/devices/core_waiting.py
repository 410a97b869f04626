"""How long the Python server's timings waited for their cores, as session.cc has for the agent."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

_WAKE_SECONDS = 0.0003  # Even an idle core takes a while to start a thread.


class CoreWaiting:
    """Adds up over a session's timings. `cores` is how many of its threads can run at once."""

    def __init__(self, cores: int) -> None:
        self._cores, self._timed, self._lost = cores, 0.0, 0.0

    def call(self, function: Callable[..., object], *arguments: object) -> object:
        queued, ran, started = _queued_seconds(), time.process_time(), time.perf_counter()
        result = function(*arguments)
        seconds, ran = time.perf_counter() - started, time.process_time() - ran
        # Threads that only wait for each other leave no time on the cores to anyone else.
        lost = min(_queued_seconds() - queued, self._cores * seconds - ran)
        self._lost += max(0.0, lost - _WAKE_SECONDS)
        self._timed += seconds
        return result

    def take_share(self) -> float:
        """The seconds lost to other processes for each second timed, since the last call."""
        share = self._lost / self._timed if self._timed else 0.0
        self._timed = self._lost = 0.0
        return share


def _queued_seconds() -> float:
    """How long all threads have been ready to run with no core, or 0 if the kernel doesn't say."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return 1e-9 * nanoseconds
