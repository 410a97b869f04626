"""The work that waits for the devices of one class."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from farm.measure.blame import Failures
from farm.measure.runner import DeviceRunner

# A device that shares the host's cores waits this long at most for a batch to fill.
BATCH_WAIT = 5.0


@dataclass(eq=False)
class DeviceJob:
    """Work for any device. It may be started several times, and takes `limit` seconds at most."""

    work: Callable[[DeviceRunner], Any]
    limit: float
    result: Future[Any] = field(default_factory=Future)
    failures: Failures = field(default_factory=Failures)
    due: float = field(default_factory=time.monotonic)


class JobQueue:
    """The jobs that wait, oldest first. One that is taken belongs to that thread alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: collections.deque[DeviceJob] = collections.deque()
        self._coming = 0
        self.closed_by: BaseException | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def longest_limit(self) -> float:
        with self._changed:
            return max((job.limit for job in self._jobs), default=0.0)

    def put(self, job: DeviceJob) -> None:
        with self._changed:
            if self.closed_by:
                job.result.set_exception(self.closed_by)
            else:
                self._jobs.append(job)
                self._changed.notify_all()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Says that a job is being built, so that a batch waits for it."""
        with self._changed:
            self._coming += 1
        try:
            yield
        finally:
            with self._changed:
                self._coming -= 1
                self._changed.notify_all()

    def take(self, timeout: float) -> DeviceJob | None:
        with self._changed:
            job = self._changed.wait_for(self._first_due, timeout) if not self.closed_by else None
            if job:
                self._jobs.remove(job)
            return job

    def wait_for_work(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(self._first_due, timeout) is not None

    def wait_for_batch(self, timeout: float) -> bool:
        """Whether there is work, having waited for what is still being built."""
        with self._changed:
            if not self._changed.wait_for(self._first_due, timeout):
                return False
            self._changed.wait_for(lambda: not self._coming or self.closed_by, BATCH_WAIT)
            return True

    def close(self, reason: BaseException) -> None:
        """Fails every job, waiting or still to come."""
        with self._changed:
            self.closed_by = self.closed_by or reason
            while self._jobs:
                self._jobs.pop().result.set_exception(self.closed_by)
            self._changed.notify_all()

    def _first_due(self) -> DeviceJob | None:
        now = time.monotonic()
        return next((job for job in self._jobs if job.due <= now), None)
