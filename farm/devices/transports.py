"""The ways in to a managed device, by the `via` of the settings."""

import hashlib
import platform
from collections.abc import Callable
from pathlib import Path

from farm.devices.adb import AdbTransport
from farm.devices.local import LocalTransport
from farm.devices.ssh import SshTransport
from farm.devices.transport import Place, Transport
from farm.host import paths
from farm.settings import DeviceSettings, Settings

_TRANSPORTS: dict[str, Callable[[DeviceSettings, Settings, Place], Transport]] = {
    "local": LocalTransport,
    "ssh": SshTransport,
    "adb": AdbTransport,
}


def place_for(device: DeviceSettings, sockets: Path) -> Place:
    identity = f"{platform.node()}\0{paths.home()}\0{device.name}"
    name = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return Place(name, sockets / name)


def transport_for(device: DeviceSettings, settings: Settings, place: Place) -> Transport:
    return _TRANSPORTS[device.via](device, settings, place)
