"""The coordinator's record of one device, shared by the tracker and the device's supervisor."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from farm.coordinator.quarantine import FaultHistory, after_fault, after_success
from farm.devices.probe import Probe
from farm.devices.readings import Rest
from farm.devices.status import DeviceStatus, State
from farm.ir.target import DeviceClass
from farm.records import Incident, IncidentKind
from farm.rpc.tracker_queue import Listing
from farm.rpc.tracker_server import Presence, Server
from farm.settings import DeviceSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Condition:
    """All that is known of a device. `heard` is when the tracker last had news of it.

    Each change of `doubts` calls for a health check, and `cleared` is the count that the last
    passed check covered, so a fault that arrives during a check isn't cleared by it.
    """

    outage: str | None = None
    step: str | None = None
    probe: Probe | None = None
    accelerators: Mapping[str, DeviceClass | str] = field(default_factory=dict)
    shares_host_cores: bool = False
    server: Server | None = None
    presence: Presence = Presence.GONE
    holder: int | None = None
    heard: float = 0.0
    doubts: int = 1
    cleared: int = 0
    history: FaultHistory = field(default_factory=FaultHistory)
    rest: Rest | None = None
    temperature: float | None = None
    throttled_at: float | None = None

    @property
    def needs_check(self) -> bool:
        return self.cleared != self.doubts

    def state(self, now: float) -> tuple[State, str | None]:
        if self.step:
            return State.STARTING, self.step
        if self.outage:
            return State.OFFLINE, self.outage
        if self.history.is_quarantined(now):
            faults, last = self.history.faults, self.history.last_fault
            return State.QUARANTINED, f"{faults} faults in a row; tested again later. Last: {last}"
        if self.needs_check:
            return State.STARTING, "running the test kernel" if self.server else None
        if self.rest:
            return State.COOLING, self.rest.reason
        return (State.READY if self.presence is Presence.FREE else State.BUSY), None


class Device:
    """One device's settings and condition.

    `on_change` is called, from any thread, when the device stops or starts taking work, and
    `on_incident` when one that has worked is lost, or is back. Its first start counts as a return,
    since an earlier coordinator may have lost it.
    """

    def __init__(
        self,
        settings: DeviceSettings,
        on_change: Callable[[], None],
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.settings = settings
        self.condition = Condition()
        self.wake = threading.Event()
        self._on_change, self._on_incident = on_change, on_incident
        self._is_lost: bool | None = None  # None until it has worked
        self._lock = threading.RLock()
        self._announced: tuple[State, str | None] | None = None

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.condition = replace(self.condition, **changes)
            state, reason = self.condition.state(time.monotonic())
            summary = (State.READY if state is State.BUSY else state), reason
            if summary != self._announced:
                self._announced = summary
                _log.info(
                    "%s is %s%s", self.settings.name, summary[0], f": {reason}" * bool(reason)
                )
                self._on_change()
                self._note_loss_or_return(*summary)

    def _note_loss_or_return(self, state: State, reason: str | None) -> None:
        name, key = self.settings.name, self.settings.key
        if state in (State.READY, State.COOLING):
            if self._is_lost is not False:
                self._on_incident(Incident(IncidentKind.BACK, name, key))
            self._is_lost = False
        elif state in (State.OFFLINE, State.QUARANTINED) and self._is_lost is False:
            self._is_lost = True
            self._on_incident(Incident(IncidentKind.LOST, name, key, reason or ""))

    def doubt(self, **changes: Any) -> None:
        """Withholds the device until it has passed a health check."""
        with self._lock:
            self.update(doubts=self.condition.doubts + 1, **changes)
        self.wake.set()

    def report_fault(self, text: str) -> None:
        _log.warning("%s had a fault: %s", self.settings.name, text)
        with self._lock:
            self.doubt(history=after_fault(self.condition.history, text, time.monotonic()))

    def report_success(self) -> None:
        with self._lock:
            self.update(history=after_success(self.condition.history, time.monotonic()))

    def listing(self) -> Listing:
        now = self.condition
        is_working = now.state(time.monotonic())[0] in (State.READY, State.BUSY)
        cpu_class = now.probe.device_class.id if now.probe else None
        others = tuple(c.id for c in now.accelerators.values() if isinstance(c, DeviceClass))
        return Listing(self.settings.name, cpu_class, not is_working, others)

    def status(self) -> DeviceStatus:
        now = self.condition
        status = DeviceStatus(self.settings.name, self.settings.key, *now.state(time.monotonic()))
        if now.probe is None:
            return status
        return replace(
            status,
            device_class=now.probe.device_class,
            cpus=tuple(sorted(now.probe.cpus)),
            threads=now.probe.device_class.threads,
            shares_host_cores=now.shares_host_cores,
            temperature=now.temperature,
            software=now.probe.software,
            throttled_at=now.throttled_at,
            accelerators=now.accelerators,
            holder=now.holder,
            cores=len(now.probe.cpus + now.probe.spare),
        )
