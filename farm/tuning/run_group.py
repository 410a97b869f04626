"""Starts a run for each device class of the keys as its devices come up, and follows them all."""

import concurrent.futures
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from threadpoolctl import threadpool_limits

from farm.builds.builder import BuilderFactory
from farm.coordinator.client import Farm
from farm.devices.status import DeviceStatus
from farm.errors import FarmError
from farm.host import background, waiting
from farm.measure import leases
from farm.measure.monitor import DeviceMonitor
from farm.records import Incident, IncidentKind, RunStatus
from farm.store.database import Store
from farm.tuning.progress import Phase, Progress, TuneResult
from farm.tuning.run import ClassRun, RunSpec

TICK = 0.5
# A device's first start compiles its agent, which takes minutes.
STARTING_TIMEOUT = 1200.0
# While the planner computes, a device's thread waits this long for the GIL at each of the dozens
# of system calls in a trial. Python's own 5 ms would leave devices idle.
SWITCH_INTERVAL = 0.0003


class RunGroup:
    """The runs of one `farm tune`, one for each key and device class."""

    def __init__(
        self,
        spec: RunSpec,
        keys: Sequence[str],
        farm: Farm,
        store: Store,
        builders: BuilderFactory,
    ) -> None:
        self._spec, self._keys, self._farm, self._store = spec, keys, farm, store
        self._builders, self._wait = builders, builders.timeouts.device
        self._stop = threading.Event()
        self._runs: dict[tuple[str, str], tuple[ClassRun, Future[TuneResult]]] = {}
        self._failed: dict[tuple[str, str | None], TuneResult] = {}
        self._started = time.monotonic()

    def execute(self, on_progress: Callable[[Sequence[Progress]], None]) -> list[TuneResult]:
        """`on_progress` gets that of every run, and of every key that is still awaited."""
        # After NumPy has worked out a kernel's expected output, idle BLAS threads would spin on
        # a local device's cores through its next timings.
        with waiting.limited_to(self._wait), threadpool_limits(1, "blas"):
            return self._follow_runs(on_progress)

    def _follow_runs(self, on_progress: Callable[[Sequence[Progress]], None]) -> list[TuneResult]:
        usual_interval = sys.getswitchinterval()
        try:
            sys.setswitchinterval(SWITCH_INTERVAL)
            monitor = DeviceMonitor(self._farm, self._stop)
            while True:
                self._start_new_classes(monitor)
                awaited = [key for key in self._keys if self._awaits(key, monitor.of_key(key))]
                running = [result for _, result in self._runs.values() if not result.done()]
                on_progress(
                    [self._waiting(key, monitor.of_key(key)) for key in awaited]
                    + [run.progress() for run, _ in self._runs.values()]
                )
                if running:
                    concurrent.futures.wait(running, TICK)
                elif awaited:
                    time.sleep(TICK / 2)
                    monitor.refresh()
                else:
                    results = [
                        self._noted(result.result(), monitor) for _, result in self._runs.values()
                    ]
                    results += self._failed.values()
                    return sorted(results, key=lambda result: self._keys.index(result.key))
        finally:
            self._stop.set()
            sys.setswitchinterval(usual_interval)
            for run, _ in self._runs.values():
                run.interrupt()

    def _noted(self, result: TuneResult, monitor: DeviceMonitor) -> TuneResult:
        idle = leases.backend_problems(monitor.of_key(result.key), self._spec.backend)
        return replace(result, notices=(*result.notices, *idle), backend=self._spec.backend)

    def _start_new_classes(self, monitor: DeviceMonitor) -> None:
        if self._runs and time.monotonic() > (self._spec.budget.deadline or math.inf):
            return
        for key in self._keys:
            for device in monitor.of_key(key):
                known = device.class_for(self._spec.backend)
                if not known or device.state not in ("ready", "busy", "cooling"):
                    continue
                place = key, known.id
                is_wanted = self._spec.device_class in (None, known.id)
                if not is_wanted or place in self._runs or place in self._failed:
                    continue
                threads = self._spec.threads or known.threads
                try:
                    builder = self._builders.builder(key, known.target, threads, self._stop)
                    run = ClassRun(self._spec, key, known, builder, self._store)
                except FarmError as error:
                    self._fail(*place, error)
                    continue
                self._runs[place] = run, background.spawn(run.execute, self._farm, monitor)

    def _awaits(self, key: str, devices: Sequence[DeviceStatus]) -> bool:
        """Whether a class of this key may yet come up. Fails the key once it is too late."""
        waited = time.monotonic() - self._started
        newcomer = any(d.state == "starting" and not self._has_run(key, d) for d in devices)
        if any(known == key for known, _ in [*self._runs, *self._failed]):
            overdue = time.monotonic() > (self._spec.budget.deadline or math.inf)
            return newcomer and not overdue and waited < STARTING_TIMEOUT
        overdue = bool(self._runs) and time.monotonic() > (self._spec.budget.deadline or math.inf)
        if hopeless := leases.full_disk(devices) or leases.no_backend(devices, self._spec.backend):
            self._fail(key, None, hopeless)
            return False
        if not overdue and (waited < self._wait or (newcomer and waited < STARTING_TIMEOUT)):
            return True
        try:
            self._farm.raise_if_given_up()
        except FarmError as silence:
            self._fail(key, None, silence)
            return False
        if self._farm.is_silent and not overdue:
            return True
        self._fail(key, None, leases.no_device(key, devices, waited))
        return False

    def _has_run(self, key: str, device: DeviceStatus) -> bool:
        known = device.class_for(self._spec.backend)
        return known is not None and (key, known.id) in self._runs

    def _fail(self, key: str, device_class: str | None, error: FarmError) -> None:
        model, tasks = self._spec.model, self._spec.task_count
        self._failed[key, device_class] = TuneResult(
            model.identity.name,
            key,
            device_class,
            RunStatus.FAILED,
            tasks,
            error=str(error),
            backend=self._spec.backend,
        )
        with contextlib.suppress(FarmError):  # The disk may be what failed.
            incident = Incident(IncidentKind.FAILED_START, model.identity.name, key, str(error))
            self._store.add_incident(incident)

    def _waiting(self, key: str, devices: Sequence[DeviceStatus]) -> Progress:
        model = self._spec.model
        note = "; ".join(leases.state_text(d) for d in devices if not self._has_run(key, d))
        if all(device.state != "starting" for device in devices):
            note = f"giving up after {self._wait:.0f} s without one ({note or 'none is attached'})"
        return Progress(model.identity.name, Phase.WAITING, key, note=note, notices=model.notices)
