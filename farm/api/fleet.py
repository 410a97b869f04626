"""Bringing the farm up and down, and asking how it is."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.coordinator import link
from farm.coordinator.client import exposure_warnings, list_devices
from farm.devices.status import DeviceStatus, State
from farm.errors import FarmError, InputError
from farm.host import waiting
from farm.settings import Address, Settings, load_settings

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class FleetStatus:
    """The state of the coordinator and its devices. `tracker` is None when no coordinator runs."""

    tracker: Address | None
    dashboard: Address | None
    devices: list[DeviceStatus]
    uses_adb: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether every device is ready or has a stated reason why not."""
        return all(device.state is not State.STARTING for device in self.devices)

    @property
    def warnings(self) -> list[str]:
        return (
            exposure_warnings(self.tracker, self.dashboard, self.uses_adb) if self.tracker else []
        )

    def to_json(self) -> dict[str, object]:
        return {
            "tracker": str(self.tracker) if self.tracker else None,
            "dashboard": str(self.dashboard) if self.dashboard else None,
            "devices": [device.to_json() for device in self.devices],
        }


class Fleet:
    """A farm that is up. Unless it `was_up` before or is detached, it ends with its `with`."""

    def __init__(self, connection: link.Link, was_up: bool) -> None:
        self._link = connection
        self.was_up = was_up

    def watch(self) -> Iterator[FleetStatus]:
        """The status again and again, until `farm down`. Raises if the coordinator is killed."""
        while True:
            try:
                current = _status(self._link)
            except ConnectionError:
                if self._link.was_stopped():
                    return
                raise FarmError("The coordinator was killed. Run `farm up` again.") from None
            yield current
            time.sleep(_POLL_SECONDS * (8 if current.is_settled else 1))

    def detach(self) -> None:
        if not self.was_up:
            self._link.ask("stay")


@contextlib.contextmanager
def up(config: Path | None = None) -> Iterator[Fleet]:
    settings = load_settings(config)
    with link.sole_starter():
        running = link.find()
        if running and not running.is_up:
            # It is a tuning run's own. That run carries on with the new one.
            running.close()
            link.stop()
            running = None
        connection = running or link.start(settings, is_up=True)
    try:
        if _fleet_part(connection.settings) != _fleet_part(settings):
            raise InputError(
                "The farm is already up, with other settings. Run `farm down`, then `farm up`."
            )
        yield Fleet(connection, was_up=running is not None)
    finally:
        connection.leave(seconds=30)


def running_jobs() -> list[dict[str, Any]]:
    """None are known if the coordinator doesn't answer at once."""
    with waiting.limited_to(0), contextlib.suppress(FarmError, OSError):
        if connection := link.find():
            with contextlib.closing(connection):
                return list(connection.ask("jobs") or ())
    return []


def down() -> bool:
    """Returns whether the farm was up."""
    return link.stop()


def status(config: Path | None = None) -> FleetStatus:
    if connection := link.find():
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            return _status(connection)
    reason = "The farm is not up. Run `farm up`."
    devices = load_settings(config).devices
    return FleetStatus(
        None, None, [DeviceStatus(d.name, d.key, State.OFFLINE, reason) for d in devices]
    )


def _status(connection: link.Link) -> FleetStatus:
    devices, uses_adb = list_devices(connection), connection.settings.uses_adb
    return FleetStatus(connection.tracker, connection.dashboard, devices, uses_adb)


def _fleet_part(settings: Settings) -> object:
    access = settings.tracker, settings.dashboard, settings.device_ports, settings.users
    return access, settings.devices, settings.ndk
