"""The farm's devices as last seen, so that asking costs nothing and never fails."""

import contextlib
import threading
from dataclasses import replace

from farm.coordinator.client import Farm
from farm.devices.status import DeviceStatus, State
from farm.errors import FarmError
from farm.host import background

INTERVAL = 1.0


class DeviceMonitor:
    """A copy of the coordinator's list of devices, which a thread keeps fresh."""

    def __init__(self, farm: Farm, stop: threading.Event) -> None:
        self._farm = farm
        self._last_seen = farm.devices()
        background.start(self._follow, stop, name="monitor")

    @property
    def devices(self) -> list[DeviceStatus]:
        if not self._farm.is_silent:
            return self._last_seen
        # Sessions go through the coordinator, so none can be reached, whatever it was doing.
        reason = "the coordinator doesn't answer"
        return [replace(each, state=State.OFFLINE, reason=reason) for each in self._last_seen]

    def refresh(self) -> None:
        # A coordinator that died is replaced meanwhile. If that fails, no device is granted,
        # and the run says so.
        with contextlib.suppress(FarmError, OSError):
            self._last_seen = self._farm.devices()

    def find(self, name: str) -> DeviceStatus | None:
        """None also while the device has not been probed."""
        return next((d for d in self.devices if d.name == name and d.device_class), None)

    def of_key(self, key: str) -> list[DeviceStatus]:
        return [device for device in self.devices if device.key == key]

    def of_class(self, key: str, class_id: str) -> list[DeviceStatus]:
        return [device for device in self.of_key(key) if device.is_of(class_id)]

    def _follow(self, stop: threading.Event) -> None:
        while not stop.wait(INTERVAL):
            self.refresh()
