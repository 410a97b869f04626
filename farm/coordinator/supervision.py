"""What the supervisors of managed and of external devices share."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from farm.coordinator.device import Device
from farm.devices.health import check_health
from farm.errors import FarmError
from farm.ir.target import DeviceClass
from farm.rpc import session
from farm.rpc.access import Listener
from farm.rpc.tracker import request_device
from farm.rpc.tracker_server import Presence
from farm.settings import Address, Settings

_CHECK_SECONDS = 30


@dataclass(frozen=True)
class SupervisorContext:
    """The coordinator, as a supervisor sees it. `open_port` gives a gate its port."""

    settings: Settings
    tracker: Address
    sockets: Path
    stopping: threading.Event
    on_class: Callable[[DeviceClass, str], None]
    open_port: Callable[[], Listener]


def run_check(
    context: SupervisorContext, device: Device, library: bytes, threads: int | None
) -> int | None:
    """Tests the device by the same path that clients take, and gives its server's thread count.

    Gives None if the device is in someone's session. Raises FarmError if it fails.
    """
    name, key = device.settings.name, device.settings.key
    try:
        grant = request_device(
            context.tracker.dialable, key, device=name, timeout=2, for_check=True
        )
        if grant is None:
            return None
        address = grant.host, grant.port, grant.matchkey
        with session.connect(*address, threads=threads, timeout=_CHECK_SECONDS) as opened:
            check_health(opened, library)
            running = int(opened.function("runtime.NumThreads")())
    except (FarmError, OSError) as error:
        raise FarmError(f"it failed its test: {error}") from None
    # Until its server is back from this session, the device would be shown as busy.
    deadline = time.monotonic() + _CHECK_SECONDS
    while device.condition.presence is Presence.TAKEN and time.monotonic() < deadline:
        if context.stopping.wait(0.01):
            break
    return running


def pause(device: Device, seconds: float) -> None:
    """Sleeps until something happens to the device."""
    device.wake.wait(seconds)
    device.wake.clear()
