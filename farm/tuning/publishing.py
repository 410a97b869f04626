"""Tells the coordinator what a `farm tune` is doing, from its start to its end."""

import contextlib
import os
import threading
from collections.abc import Iterable
from dataclasses import asdict

from farm.coordinator.client import Farm
from farm.errors import FarmError
from farm.host import background
from farm.host.closing import Closing
from farm.tuning.progress import Phase, Progress

INTERVAL = 1.0


class Publisher(Closing):
    """A thread that repeats the latest progress, so that its silence means a stuck command."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._jobs: list[dict[str, object]] = []
        self._stop = threading.Event()
        background.start(self._repeat, name="publisher")

    def close(self) -> None:
        self._stop.set()

    def show(self, jobs: Iterable[Progress]) -> None:
        """In place of those before."""
        going_on = (job for job in jobs if job.phase is not Phase.FINISHED)
        self._jobs = [{**asdict(job), "pid": os.getpid()} for job in going_on]

    def _repeat(self) -> None:
        while not self._stop.wait(INTERVAL):
            with contextlib.suppress(FarmError, OSError):
                self._farm.publish(self._jobs)
