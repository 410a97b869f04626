"""Keeps every device of one class busy."""

import threading
from collections.abc import Callable
from typing import TypeVar

from farm.builds.builder import Built
from farm.builds.timeouts import Timeouts
from farm.coordinator.client import Farm
from farm.devices.status import DeviceStatus
from farm.errors import FarmError
from farm.host import background
from farm.measure import leases, pool_state
from farm.measure.jobs import DeviceJob, JobQueue
from farm.measure.lease_worker import LeaseWorker
from farm.measure.leases import LeaseRequest
from farm.measure.monitor import DeviceMonitor
from farm.measure.runner import DeviceRunner
from farm.rpc import tracker

T = TypeVar("T")

# Waiting raises a request's priority. A run with no device needs that; a run that has some
# must not queue ahead of other users for the ones it is about to give back.
LONG_REQUEST, SHORT_REQUEST = 120.0, 2.0
TICK = 0.25
# A device that is busy or cooling will come back, so it is awaited this many times longer.
WAIT_FACTOR_WHILE_ALIVE = 10


class DevicePool:
    """The devices of one class, as a place to run jobs. Any number of threads may call at once.

    Leases are asked for while jobs wait, so new devices join in. A job whose device fails goes to
    the next one.
    """

    def __init__(
        self,
        farm: Farm,
        monitor: DeviceMonitor,
        request: LeaseRequest,
        peak_kernel: Built,
        timeouts: Timeouts,
    ) -> None:
        self._farm, self._monitor, self._request, self._timeouts = farm, monitor, request, timeouts
        self._jobs = JobQueue()
        self.preparing = self._jobs.preparing
        self._ledger = pool_state.PoolLedger()
        self._stop = threading.Event()
        self._worker = LeaseWorker(
            farm, monitor, request, peak_kernel, timeouts, self._jobs, self._ledger, self._stop
        )
        self._start("requester", self._request_leases)
        self._start("watchdog", self._watch)

    def run(self, work: Callable[[DeviceRunner], T], limit: float) -> T:
        """Waits for a device to do `work`. Raises Fault for code that is to blame."""
        job = DeviceJob(work, limit)
        self._jobs.put(job)
        result: T = job.result.result()
        return result

    def close(self, reason: BaseException | None = None) -> None:
        self._stop.set()
        self._jobs.close(reason or background.Stopped())
        for session in self._ledger.sessions:
            session.abort()

    @property
    def devices(self) -> list[DeviceStatus]:
        return self._monitor.of_class(self._request.key, self._request.device_class)

    @property
    def size(self) -> int:
        """How many devices could be working."""
        usable = sum(device.is_working for device in self.devices)
        return max(usable, len(self._ledger.sessions))

    @property
    def takes_turns(self) -> bool:
        """Whether building and timing alternate, on the same cores."""
        return any(device.shares_host_cores for device in self.devices)

    @property
    def unserved(self) -> float:
        """Seconds that jobs have waited for a device."""
        return self._ledger.unserved

    @property
    def wait_allowed(self) -> float:
        alive = any(device.state in ("busy", "cooling") for device in self.devices)
        return self._timeouts.device * (WAIT_FACTOR_WHILE_ALIVE if alive else 1)

    def _start(self, name: str, duty: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                duty(*arguments)
            except Exception as error:
                self.close(error)

        background.start(guarded, name=name)

    def _watch(self) -> None:
        while not self._stop.wait(TICK):
            if len(self._jobs):
                self._ledger.jobs_waited(TICK)
            if self.unserved > self.wait_allowed:
                self._monitor.refresh()  # The coordinator may be the cause, and then this waits.
            key, unserved = self._request.key, self.unserved
            if len(self._jobs) or self._ledger.sessions:
                self._farm.raise_if_given_up()
            if unserved > self.wait_allowed and not self._farm.is_silent:
                devices = self._monitor.of_key(key)
                raise leases.no_device(key, devices, unserved, self._ledger.first_trouble)

    def _request_leases(self) -> None:
        request = self._request
        while not self._stop.is_set():
            if not self._jobs.wait_for_work(TICK):
                continue
            try:
                grant = tracker.request_device(
                    self._farm.tracker,
                    request.key,
                    device_class=request.device_class,
                    priority=request.priority,
                    timeout=SHORT_REQUEST if self._ledger.leases else LONG_REQUEST,
                )
            except (OSError, FarmError):
                self._stop.wait(leases.RETRY_PAUSE)
                continue
            if grant:
                self._ledger.lease_granted(grant.device)
                self._start(f"lease of {grant.device}", self._serve, grant)

    def _serve(self, grant: tracker.Grant) -> None:
        try:
            self._worker.serve(grant)
        finally:
            self._ledger.lease_ended(grant.device)
