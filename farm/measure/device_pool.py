"""Keeps every device of one class busy, and settles whose fault a failure is."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from farm.builds.builder import Built
from farm.coordinator.client import Farm
from farm.devices.status import DeviceStatus
from farm.errors import FarmError, InputError
from farm.host import cores
from farm.host.background import Stopped, spawn
from farm.host.timeouts import Timeouts
from farm.measure import leases
from farm.measure.jobs import DeviceJob, JobQueue
from farm.measure.monitor import DeviceMonitor
from farm.measure.runner import DeviceRunner, Fault
from farm.rpc import session as rpc
from farm.rpc import tracker

T = TypeVar("T")

# Waiting raises a request's priority. A run with no device needs that; a run that has some
# must not queue ahead of other users for the ones it is about to give back.
LONG_REQUEST, SHORT_REQUEST = 120.0, 2.0
TICK = 0.25
MAX_LOSSES = 20
PATIENCE_WHILE_ALIVE = 10


@dataclass(frozen=True)
class LeaseRequest:
    """What to ask the tracker and the device for."""

    key: str
    device_class: str
    threads: int
    priority: int


class DevicePool:
    """A thread for each lease. Leases are asked for while jobs wait, so new devices join in.

    A config is blamed when its code fails twice, the second time right after `control` ran in the
    same session. Any other failure is the device's, and the job goes to the next one.
    """

    def __init__(
        self,
        farm: Farm,
        monitor: DeviceMonitor,
        request: LeaseRequest,
        peak_kernel: Built,
        timeouts: Timeouts,
    ) -> None:
        self._farm, self._monitor, self._request = farm, monitor, request
        self._peak_kernel, self._timeouts = peak_kernel, timeouts
        self._jobs = JobQueue()
        self.preparing = self._jobs.preparing
        self._stop = threading.Event()
        self._grants: set[tracker.Grant] = set()
        self._sessions: set[rpc.RpcSession] = set()
        self._first_trouble: str | None = None
        self._mismatched: set[str] = set()
        self._locked_out = 0.0
        # Seconds that jobs have waited with no session open, since the last one was done.
        self.unserved = 0.0
        for duty in (self._recruit, self._watch):
            spawn(self._guarded, duty)

    def run(self, work: Callable[[DeviceRunner], T], limit: float) -> T:
        """Waits for a device to do `work`. Raises Fault for code that is to blame."""
        job = DeviceJob(work, limit)
        self._jobs.put(job)
        result: T = job.result.result()
        return result

    def close(self, reason: BaseException | None = None) -> None:
        self._stop.set()
        self._jobs.close(reason or Stopped())
        for session in list(self._sessions):
            session.abort()

    @property
    def devices(self) -> list[DeviceStatus]:
        return self._monitor.of_class(self._request.key, self._request.device_class)

    @property
    def size(self) -> int:
        """How many devices could be working."""
        usable = sum(device.is_working for device in self.devices)
        return max(usable, len(self._sessions))

    @property
    def takes_turns(self) -> bool:
        """Whether building and timing alternate, on the same cores."""
        return any(device.shares_host_cores for device in self.devices)

    @property
    def wait_allowed(self) -> float:
        alive = any(device.state in ("busy", "cooling") for device in self.devices)
        return self._timeouts.device * (PATIENCE_WHILE_ALIVE if alive else 1)

    def _guarded(self, duty: Callable[..., None], *arguments: object) -> None:
        try:
            duty(*arguments)
        except Exception as error:
            self.close(error)

    def _watch(self) -> None:
        while not self._stop.wait(TICK):
            if len(self._jobs) and not self._sessions:
                self.unserved += TICK
            if self.unserved > self.wait_allowed:
                self._monitor.refresh()  # The coordinator may be the cause, and then this waits.
            if len(self._jobs) or self._sessions:
                self._farm.raise_if_given_up()
            if self.unserved > self.wait_allowed and not self._farm.is_silent:
                devices = self._monitor.of_key(self._request.key)
                raise leases.no_device(
                    self._request.key, devices, self.unserved, self._first_trouble
                )

    def _recruit(self) -> None:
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
                    timeout=SHORT_REQUEST if self._grants else LONG_REQUEST,
                )
            except (OSError, FarmError):
                self._stop.wait(leases.RETRY_PAUSE)
                continue
            if grant:
                self._grants.add(grant)
                shift = spawn(self._guarded, self._serve, grant)
                shift.add_done_callback(functools.partial(self._forget, grant))

    def _forget(self, grant: tracker.Grant, _: object) -> None:
        self._grants.discard(grant)

    def _serve(self, grant: tracker.Grant) -> None:
        timeouts = self._timeouts
        # The server's own limit is what frees a stock server from an endless kernel.
        lifetime = 2 * timeouts.lease + self._jobs.longest_limit
        ends = time.monotonic() + lifetime
        try:
            session = rpc.connect(
                grant.host,
                grant.port,
                grant.matchkey,
                threads=self._request.threads,
                lifetime=lifetime,
                timeout=timeouts.answer,
            )
        except rpc.ThreadMismatch as mismatch:
            self._note_mismatch(grant.device, mismatch)
        except rpc.RpcError as error:
            self._blame_device(grant.device, error)
        else:
            self._sessions.add(session)
            try:
                with session:
                    if self._monitor.find(grant.device) is None:
                        self._monitor.refresh()
                    if device := self._monitor.find(grant.device):
                        self._work_shift(DeviceRunner(session, device), ends)
            finally:
                self._sessions.discard(session)

    def _work_shift(self, runner: DeviceRunner, session_ends: float) -> None:
        idle, until = self._timeouts.idle, time.monotonic() + self._timeouts.lease
        if not runner.device.shares_host_cores:
            self._drain(runner, idle, until, session_ends)
            return
        while (
            time.monotonic() < until
            and not runner.needs_new_session
            and self._jobs.wait_for_batch(idle)
        ):
            try:
                with cores.timing(self._stop, until):
                    self._locked_out = 0.0
                    self._drain(runner, 0, until, session_ends)
            except cores.CoresBusy as busy:
                self._locked_out += self._timeouts.lease
                allowed = self._timeouts.device if busy.is_suspended else cores.LOCK_TIMEOUT
                if self._locked_out >= allowed:
                    raise

    def _drain(self, runner: DeviceRunner, idle: float, until: float, session_ends: float) -> None:
        while (
            time.monotonic() < until
            and not runner.needs_new_session
            and (job := self._jobs.take(idle))
        ):
            if time.monotonic() + job.limit > session_ends:
                runner.needs_new_session = True
                self._jobs.put(job)
            else:
                self._attempt(job, runner)

    def _attempt(self, job: DeviceJob, runner: DeviceRunner) -> None:
        name, started = runner.device.name, time.time()
        try:
            if job.suspects:
                runner.load(self._peak_kernel).time(1, 1, self._timeouts.answer)
            result = job.work(runner)
        except Fault as fault:
            runner.needs_new_session, self.unserved = True, 0.0
            if self._farm.is_silent:  # The session goes through it, so the code is not suspect.
                self._jobs.put(job)
            elif fault.subject in job.suspects and not self._stop.is_set():
                job.result.set_exception(fault)
            else:
                job.suspects.add(fault.subject)
                job.due = time.monotonic() + self._timeouts.retry
                self._jobs.put(job)
        except (rpc.RpcError, rpc.Disturbed) as error:
            runner.needs_new_session = True
            job.losses += 1
            if job.losses < MAX_LOSSES:
                self._jobs.put(job)
            elif isinstance(error, rpc.Disturbed):
                job.result.set_exception(FarmError(f"{name}: {error}"))
            else:
                job.result.set_exception(
                    FarmError(
                        f"devices failed {MAX_LOSSES} times at the same work, lastly {name}: "
                        f"{error}. Check their free memory and storage, and run `farm doctor`."
                    )
                )
            self._blame_device(name, error)
        except Exception as error:
            job.result.set_exception(error)
        else:
            self.unserved = 0.0
            if self._was_hot(name, started):
                runner.needs_new_session = True
                self._jobs.put(job)
                return
            job.result.set_result(result)
            if not runner.has_succeeded:
                runner.has_succeeded = True
                self._tell(self._farm.report_success, name)

    def _was_hot(self, name: str, since: float) -> bool:
        device = self._monitor.find(name)
        return bool(device and (device.state == "cooling" or (device.throttled_at or 0) > since))

    def _blame_device(self, name: str, error: Exception) -> None:
        if not (self._stop.is_set() or self._farm.is_silent):
            self._first_trouble = self._first_trouble or f"{name}: {error}"
            self._tell(self._farm.report_fault, name, str(error))

    def _note_mismatch(self, name: str, mismatch: rpc.ThreadMismatch) -> None:
        self._mismatched.add(name)
        if self._mismatched >= {device.name for device in self.devices}:
            raise InputError(f"{name}: {mismatch}")

    def _tell(self, report: Callable[..., None], *arguments: str) -> None:
        with contextlib.suppress(FarmError, OSError):  # The coordinator may be what failed.
            report(*arguments)
