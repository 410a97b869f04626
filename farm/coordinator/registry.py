"""All devices and their supervisors. It tells the tracker which server is which device."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection

from farm.coordinator import saving
from farm.coordinator.device import Device
from farm.coordinator.external import ExternalSupervisor
from farm.coordinator.managed import ManagedSupervisor
from farm.coordinator.supervision import SupervisorContext
from farm.devices.adb_server import NO_PHONE, attached_phones, stop_own_server
from farm.devices.status import DeviceStatus, State
from farm.errors import FarmError
from farm.records import Incident
from farm.rpc.tracker_queue import Listing
from farm.rpc.tracker_server import Presence, Server
from farm.settings import DeviceSettings

_PHONE_POLL_SECONDS = 3
_STOP_SECONDS = 20


class DeviceRegistry:
    """The coordinator's devices, by name and by RPC server."""

    def __init__(self, context: SupervisorContext, on_change: Callable[[], None]) -> None:
        self._context, self._on_change = context, on_change
        self._lock = threading.RLock()
        self._devices: dict[str, Device] = {}
        self._supervisors: list[ManagedSupervisor | ExternalSupervisor] = []
        self._started: set[str] = set()
        self._by_server: dict[Server, Device] = {}
        # Stands for an entry that takes every phone, until there is one.
        self._vacancy: DeviceStatus | None = None

    def start(self, keys: Collection[str]) -> None:
        """Brings up the devices of these keys, and listens for all external ones."""
        with self._lock:
            for entry in self._context.settings.devices:
                is_wanted = entry.key in keys or entry.via == "external"
                if not is_wanted or entry.name in self._started:
                    continue
                self._started.add(entry.name)
                if entry.via == "adb" and not entry.serial:
                    self._vacancy = DeviceStatus(entry.name, entry.key, State.STARTING)
                    threading.Thread(target=self._take_phones, args=(entry,), daemon=True).start()
                else:
                    self._add(entry)

    def stop(self) -> None:
        """Waits for servers to end, but not for builds or for devices that don't answer."""
        self._context.stopping.set()
        for device in self._all():
            device.wake.set()
        deadline = time.monotonic() + _STOP_SECONDS
        while any(each.has_server for each in self._supervisors) and time.monotonic() < deadline:
            time.sleep(0.02)
        for supervisor in self._supervisors:
            supervisor.close()
        with contextlib.suppress(FarmError):
            stop_own_server()

    def statuses(self) -> list[DeviceStatus]:
        with self._lock:
            vacancy = [self._vacancy] if self._vacancy else []
            return [device.status() for device in self._devices.values()] + vacancy

    def find(self, name: str) -> Device | None:
        return self._devices.get(name)

    def listing(self, key: str, server: Server) -> Listing | None:
        device = self._device_at(key, server)
        return device.listing() if device else None

    def seen(self, key: str, server: Server, presence: Presence, holder: int | None = None) -> None:
        device = self._device_at(key, server)
        if device is None and presence is Presence.FREE:
            device = self._adopt(key, server)
        if device is None:
            return
        if presence is Presence.GONE:
            # An external server keeps its name if it returns; a gate's port may go to another.
            is_external = device.settings.via == "external"
            device.doubt(presence=presence, server=server if is_external else None)
            return
        device.update(presence=presence, holder=holder, heard=time.monotonic())
        if device.condition.needs_check:
            device.wake.set()

    def _keep(self, incident: Incident) -> None:
        if not self._context.stopping.is_set():
            saving.save_incident(incident)

    def _all(self) -> list[Device]:
        with self._lock:
            return list(self._devices.values())

    def _device_at(self, key: str, server: Server) -> Device | None:
        def is_there(device: Device) -> bool:
            return device.condition.server == server and device.settings.key == key

        remembered = self._by_server.get(server)
        for device in [remembered] if remembered and is_there(remembered) else self._all():
            if is_there(device):
                self._by_server[server] = device
                return device
        self._by_server.pop(server, None)
        return None

    def _adopt(self, key: str, server: Server) -> Device | None:
        """Servers fill their key's external entries in order; further ones copy the first."""
        entries = [
            device
            for device in self._all()
            if device.settings.via == "external" and device.settings.key == key
        ]
        if not entries:
            return None
        vacant = [device for device in entries if device.condition.presence is Presence.GONE]
        device = vacant[0] if vacant else self._add(entries[0].settings)
        device.doubt(server=server, outage=None)
        return device

    def _take_phones(self, entry: DeviceSettings) -> None:
        taken = {device.serial for device in self._context.settings.devices}
        while not self._context.stopping.is_set():
            reason = NO_PHONE
            try:
                for serial in sorted(attached_phones().keys() - taken):
                    taken.add(serial)
                    with self._lock:
                        self._add(entry.for_phone(serial))
                        self._vacancy = None
            except FarmError as error:
                reason = str(error)
            if self._vacancy:
                self._vacancy = DeviceStatus(entry.name, entry.key, State.OFFLINE, reason)
            self._context.stopping.wait(_PHONE_POLL_SECONDS)

    def _add(self, entry: DeviceSettings) -> Device:
        """A name that is taken gets a number."""
        with self._lock:
            numbered = (f"{entry.name}-{number}" for number in itertools.count(2))
            names = itertools.chain([entry.name], numbered)
            name = next(name for name in names if name not in self._devices)
            device = Device(entry.model_copy(update={"name": name}), self._on_change, self._keep)
            self._devices[name] = device
        kind = ExternalSupervisor if entry.via == "external" else ManagedSupervisor
        supervisor = kind(self._context, device)
        self._supervisors.append(supervisor)
        threading.Thread(target=supervisor.run, name=name, daemon=True).start()
        return device
