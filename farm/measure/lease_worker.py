"""Runs a device pool's jobs on one leased device."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from farm.builds.builder import Built
from farm.builds.timeouts import Timeouts
from farm.coordinator.client import Farm
from farm.errors import FarmError, InputError
from farm.host import cores
from farm.measure import blame, pool_state
from farm.measure.blame import Verdict
from farm.measure.jobs import DeviceJob, JobQueue
from farm.measure.leases import LeaseRequest
from farm.measure.monitor import DeviceMonitor
from farm.measure.runner import DeviceRunner, Fault
from farm.rpc import session as rpc
from farm.rpc import tracker


@dataclass(frozen=True)
class LeaseWorker:
    """The work of a lease's thread. It keeps no state, so one serves all of a pool's leases."""

    farm: Farm
    monitor: DeviceMonitor
    request: LeaseRequest
    peak_kernel: Built
    timeouts: Timeouts
    jobs: JobQueue
    ledger: pool_state.PoolLedger
    stop: threading.Event

    def serve(self, grant: tracker.Grant) -> None:
        """Takes jobs until the lease is over. What it raises ends the pool."""
        # The server's own limit is what frees a stock server from an endless kernel.
        lifetime = 2 * self.timeouts.lease + self.jobs.longest_limit
        session_ends = time.monotonic() + lifetime
        session = self._connect(grant, lifetime)
        if session is None:
            return
        with self.ledger.holding(session), session:
            if self.monitor.find(grant.device) is None:
                self.monitor.refresh()
            if device := self.monitor.find(grant.device):
                self._work(DeviceRunner(session, device), session_ends)

    def _connect(self, grant: tracker.Grant, lifetime: float) -> rpc.RpcSession | None:
        request = self.request
        try:
            return rpc.connect(
                grant.host,
                grant.port,
                grant.matchkey,
                threads=request.threads,
                lifetime=lifetime,
                timeout=self.timeouts.answer,
            )
        except rpc.ThreadMismatch as mismatch:
            self.ledger.threads_refused(grant.device)
            devices = self.monitor.of_class(request.key, request.device_class)
            if self.ledger.mismatched >= {device.name for device in devices}:
                raise InputError(f"{grant.device}: {mismatch}") from None
        except rpc.RpcError as error:
            if not self._is_cut_off:
                self._report_fault(grant.device, error)
        return None

    def _work(self, runner: DeviceRunner, session_ends: float) -> None:
        idle, until = self.timeouts.idle, time.monotonic() + self.timeouts.lease
        if not runner.device.shares_host_cores:
            self._drain(runner, idle, until, session_ends)
            return
        while (
            time.monotonic() < until
            and not runner.needs_new_session
            and self.jobs.wait_for_batch(idle)
        ):
            try:
                with cores.timing(self.stop, until):
                    self.ledger.cores_taken()
                    self._drain(runner, 0, until, session_ends)
            except cores.CoresBusy as busy:
                self.ledger.cores_awaited(self.timeouts.lease)
                allowed = self.timeouts.device if busy.is_suspended else cores.LOCK_TIMEOUT
                if self.ledger.locked_out >= allowed:
                    raise

    def _drain(self, runner: DeviceRunner, idle: float, until: float, session_ends: float) -> None:
        while (
            time.monotonic() < until
            and not runner.needs_new_session
            and (job := self.jobs.take(idle))
        ):
            if time.monotonic() + job.limit > session_ends:
                runner.needs_new_session = True
                self.jobs.put(job)
            else:
                self._attempt(job, runner)

    def _attempt(self, job: DeviceJob, runner: DeviceRunner) -> None:
        name, started = runner.device.name, time.time()
        try:
            if job.failures.suspects:  # If this fails, it is the device.
                runner.load(self.peak_kernel).time(1, 1, self.timeouts.answer)
            result = job.work(runner)
        except (Fault, rpc.RpcError, rpc.Disturbed) as error:
            runner.needs_new_session = True
            self._settle(job, name, error)
        except Exception as error:
            job.result.set_exception(error)
        else:
            self.ledger.job_ran()
            if self._was_hot(name, started):
                runner.needs_new_session = True
                self.jobs.put(job)
                return
            job.result.set_result(result)
            if not runner.has_succeeded:
                runner.has_succeeded = True
                self._tell(self.farm.report_success, name)

    def _settle(self, job: DeviceJob, name: str, error: Exception) -> None:
        running = None
        if isinstance(error, Fault):
            running = error.subject
            self.ledger.job_ran()
        verdict, job.failures = blame.judge(job.failures, running, was_cut_off=self._is_cut_off)
        match verdict:
            case Verdict.NOBODY:
                self.jobs.put(job)
            case Verdict.CODE_OR_DEVICE:
                job.due = time.monotonic() + self.timeouts.retry
                self.jobs.put(job)
            case Verdict.CODE:
                job.result.set_exception(error)
            case Verdict.DEVICE:
                self.jobs.put(job)
                self._report_fault(name, error)
            case Verdict.EVERY_DEVICE:
                job.result.set_exception(_given_up(name, error))
                self._report_fault(name, error)

    @property
    def _is_cut_off(self) -> bool:
        return self.stop.is_set() or self.farm.is_silent

    def _was_hot(self, name: str, since: float) -> bool:
        device = self.monitor.find(name)
        return bool(device and (device.state == "cooling" or (device.throttled_at or 0) > since))

    def _report_fault(self, name: str, error: Exception) -> None:
        self.ledger.device_failed(name, error)
        self._tell(self.farm.report_fault, name, str(error))

    def _tell(self, report: Callable[..., None], *arguments: str) -> None:
        with contextlib.suppress(FarmError, OSError):  # The coordinator may be what failed.
            report(*arguments)


def _given_up(name: str, error: Exception) -> FarmError:
    if isinstance(error, rpc.Disturbed):
        return FarmError(f"{name}: {error}")
    return FarmError(
        f"devices failed {blame.MAX_LOSSES} times at the same work, lastly {name}: "
        f"{error}. Check their free memory and storage, and run `farm doctor`."
    )
