"""The farm, as a command that needs devices sees it."""

import contextlib
import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from farm.coordinator import link
from farm.devices.adb_server import is_server_unguarded
from farm.devices.status import DeviceStatus
from farm.errors import FarmError
from farm.host import waiting
from farm.host.closing import Closing
from farm.settings import Address, Settings

_STATUSES = TypeAdapter(list[DeviceStatus])
_ATTEMPTS = 3
# Replies take milliseconds.
_SILENT_SECONDS = 1.0

_log = logging.getLogger(__name__)


def connect(settings: Settings, keys: Collection[str] | None = None) -> "Farm":
    """Uses the running coordinator, or starts one that lasts as long as it has clients.

    Devices may still be starting when this returns. With `keys`, only their devices are brought
    up, so that building another's agent doesn't disturb timings on this machine.
    """
    return Farm(settings, keys)


def list_devices(connection: link.Link) -> list[DeviceStatus]:
    return _STATUSES.validate_python(connection.ask("devices"))


def exposure_warnings(
    tracker: Address, dashboard: Address | None, uses_adb: bool = False
) -> list[str]:
    warnings = []
    if not tracker.is_loopback:
        warnings.append(
            f"The tracker ({tracker}) and the devices' ports are open to the network. Anyone who "
            "reaches them can run any code on every device, and on this machine if it is one."
        )
    if dashboard and not dashboard.is_loopback:
        warnings.append(
            f"The dashboard ({dashboard}) is open to the network. Anyone who reaches it can read "
            "the names of devices and models, results and error messages."
        )
    if uses_adb and is_server_unguarded():
        warnings.append(
            "adb's server was not started by farm, and lets every user of this machine reach the "
            "phones and the farm. To close it, run `farm down`, `adb kill-server` and `farm up`."
        )
    return warnings


class Farm(Closing):
    """A command's connection to the coordinator.

    It is safe to use from many threads. If its coordinator dies, it finds or starts another.
    `settings` has the running coordinator's devices, which need not be those that were asked for.
    """

    def __init__(self, settings: Settings, keys: Collection[str] | None = None) -> None:
        self.settings = settings
        self._keys = keys
        self._lock = threading.Lock()
        self._is_closed = False
        self._link = self._reach()
        running = self._link.settings
        if "devices" in settings.model_fields_set and running.devices != settings.devices:
            _log.warning(
                "The running coordinator has other devices than these settings, and they are "
                "the ones used. To change that, run `farm down`, then `farm up`."
            )
        shared = {"devices": running.devices, "tracker": running.tracker}
        self.settings = settings.model_copy(update={**shared, "ndk": settings.ndk or running.ndk})

    @property
    def tracker(self) -> tuple[str, int]:
        self._ask("ping")
        return self._link.tracker.dialable

    @property
    def is_silent(self) -> bool:
        """Whether the coordinator leaves some thread's request unanswered. Never blocks."""
        return self._link.silence >= _SILENT_SECONDS

    def raise_if_given_up(self) -> None:
        """Raises once the coordinator has been silent for `waiting.limit`. Never blocks."""
        if self._link.silence >= waiting.limit():
            raise link.Silent(waiting.limit())

    def devices(self) -> list[DeviceStatus]:
        return _STATUSES.validate_python(self._ask("devices"))

    def report_fault(self, device_name: str, text: str) -> None:
        """The device is tested before it gets more work; repeated faults quarantine it."""
        self._ask("fault", device=device_name, text=text[:500])

    def report_success(self, device_name: str) -> None:
        self._ask("success", device=device_name)

    def publish(self, jobs: Sequence[Mapping[str, object]]) -> None:
        """Shows these on the dashboard, until the next call or the end of this connection."""
        self._ask("publish", jobs=jobs)

    def close(self) -> None:
        self._is_closed = True
        # A thread that is starting a new coordinator must not hold up Ctrl-C.
        if self._lock.acquire(timeout=1):
            try:
                self._link.leave()
            finally:
                self._lock.release()

    def _reach(self) -> link.Link:
        # First without the lock, or a silent coordinator would make other commands wait for that.
        reached = found = link.find()
        if reached is None:
            with link.sole_starter():
                found = link.find()
                reached = found or link.start(self.settings, is_up=False)
        uses_adb = reached.settings.uses_adb
        for warning in [] if found else exposure_warnings(reached.tracker, None, uses_adb):
            _log.warning("%s", warning)
        with contextlib.suppress(ConnectionError):  # The next request notices.
            reached.ask(
                "start", keys=list(reached.settings.keys if self._keys is None else self._keys)
            )
        return reached

    def _ask(self, action: str, **arguments: object) -> Any:
        with self._lock:
            for _ in range(_ATTEMPTS):
                if self._is_closed:
                    self._link.close()
                    raise FarmError("The connection to the farm was closed.")
                try:
                    return self._link.ask(action, **arguments)
                except ConnectionError:
                    lost, self._link = self._link, self._reach()
                    lost.close()
        raise FarmError("The coordinator keeps ending. See logs/coordinator.log in FARM_HOME.")
