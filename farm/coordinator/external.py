"""Watches an RPC server that someone else starts and that registers itself."""

import time

from farm.coordinator.device import Device
from farm.coordinator.quarantine import retry_seconds
from farm.coordinator.supervision import SupervisorContext, pause, run_check
from farm.devices.accelerators import NOT_PROBED
from farm.devices.health import health_library
from farm.devices.probe import Probe, declared_class
from farm.errors import FarmError
from farm.rpc.tracker_server import Presence
from farm.toolchains.choice import toolchain_of

# Stock servers try to reach the tracker every 5 s, and ping it every 2 s while they are free.
_ARRIVAL_SECONDS = 7
_SILENCE_SECONDS = 20


class ExternalSupervisor:
    """The supervisor of a device whose server farm doesn't start."""

    has_server = False

    def __init__(self, context: SupervisorContext, device: Device) -> None:
        self._context, self._device = context, device

    def run(self) -> None:
        device = self._device
        if device.settings.threads:
            self._learn_class(device.settings.threads)
        began, failures = time.monotonic(), 0
        while not self._context.stopping.is_set():
            now = device.condition
            is_silent = time.monotonic() - now.heard > _SILENCE_SECONDS
            if now.presence is Presence.GONE:
                if now.heard or time.monotonic() - began > _ARRIVAL_SECONDS:
                    device.update(outage=self._how_to_start(bool(now.heard)))
            elif not now.needs_check:
                if is_silent and now.presence is Presence.FREE:
                    device.doubt()
            elif now.presence is Presence.TAKEN:
                if is_silent and not now.outage:
                    device.update(outage="Its server hasn't come back from a session. Restart it.")
            elif not now.history.is_quarantined(time.monotonic()):
                try:
                    self._check(now.doubts)
                    failures = 0
                except (FarmError, OSError) as error:
                    device.update(outage=str(error))
                    failures += 1
                    self._context.stopping.wait(retry_seconds(failures))
            pause(device, 2)

    def close(self) -> None:
        pass

    def _check(self, doubts: int) -> None:
        device = self._device
        target = declared_class(device.settings, 1).target
        toolchain = toolchain_of(device.settings, target, self._context.settings)
        threads = run_check(
            self._context, device, health_library(toolchain), device.settings.threads
        )
        if threads:
            self._learn_class(threads)
            device.update(cleared=doubts, outage=None)

    def _learn_class(self, threads: int) -> None:
        device_class = declared_class(self._device.settings, threads)
        self._context.on_class(device_class, self._device.settings.key)
        self._device.update(probe=Probe(device_class), accelerators=NOT_PROBED)

    def _how_to_start(self, was_here: bool) -> str:
        what = "Its server has left the tracker" if was_here else "No server has registered"
        tracker, key = self._context.tracker, self._device.settings.key
        host = " --host 127.0.0.1" if tracker.is_loopback else ""
        return f"{what}. Run: python -m tvm.exec.rpc_server{host} --tracker {tracker} --key {key}"
