"""Keeps a local, ssh or adb device in service: probe, install, start, test, watch, start again."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from farm.coordinator.device import Device
from farm.coordinator.gate import Gate
from farm.coordinator.quarantine import retry_seconds
from farm.coordinator.supervision import SupervisorContext, pause, run_check
from farm.devices.accelerators import probe_accelerators
from farm.devices.health import health_library
from farm.devices.local import shared_cpus
from farm.devices.probe import Probe
from farm.devices.readings import need_for_rest
from farm.devices.refusals import explain_refusal
from farm.devices.server import ServerProcess
from farm.devices.transports import place_for, transport_for
from farm.errors import FarmError
from farm.toolchains.choice import toolchain_of

_SECONDS_BETWEEN_READINGS = 5
_STOP_SECONDS = 10
# What a server says of a refusal comes by another channel than the refusal itself.
_REASON_SECONDS = 1
# A device that stays up this long has its back-off forgotten.
_STEADY_SECONDS = 60

_log = logging.getLogger(__name__)


class ManagedSupervisor:
    """The supervisor of a device whose server farm starts."""

    def __init__(self, context: SupervisorContext, device: Device) -> None:
        self._context, self._device = context, device
        self._place = place_for(device.settings, context.sockets)
        self._transport = transport_for(device.settings, context.settings, self._place)
        self.has_server = False

    def run(self) -> None:
        failures = 0
        while not self._context.stopping.is_set():
            began = time.monotonic()
            try:
                self._serve()
            except Exception as error:
                if not isinstance(error, FarmError | OSError):
                    _log.exception("%s: unexpected error", self._device.settings.name)
                self._note_outage(error)
                failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
                self._context.stopping.wait(retry_seconds(failures))

    def close(self) -> None:
        with contextlib.suppress(FarmError):
            self._transport.close()

    def _note_outage(self, error: Exception) -> None:
        self._device.update(outage=str(error) or repr(error), step=None)

    def _serve(self) -> None:
        """Returns when the coordinator stops, and raises when the device is lost."""
        device = self._device
        probe = self._transport.probe()
        is_local = device.settings.via == "local"
        shares = is_local and not shared_cpus(self._context.settings).isdisjoint(probe.cpus)
        device.update(probe=probe, shares_host_cores=shares)
        self._context.on_class(probe.device_class, device.settings.key)
        toolchain = toolchain_of(device.settings, probe.device_class.target, self._context.settings)
        command = self._transport.prepare(toolchain, lambda step: device.update(step=step))
        device.doubt(step=None)
        if self._context.stopping.is_set():
            return
        with self._server(command) as server:
            # A first build takes seconds, which must not keep the server from being stopped.
            builder = ThreadPoolExecutor(2)
            library = builder.submit(health_library, toolchain)
            accelerators = builder.submit(
                probe_accelerators,
                self._transport,
                device.settings,
                probe.device_class,
                self._context.settings,
            )
            for work in (library, accelerators):
                work.add_done_callback(lambda _: device.wake.set())
            builder.shutdown(wait=False)
            while not (server.has_answered and library.done() and accelerators.done()):
                if not self._wait(server):
                    return
            device.update(accelerators=accelerators.result())
            with self._gate(probe, shares) as gate:
                try:
                    self._watch(server, gate, probe, library.result())
                except FarmError:
                    if not (gate.has_served or server.failure):
                        self._raise_refusal(server)
                    raise

    def _raise_refusal(self, server: ServerProcess) -> None:
        self._context.stopping.wait(_REASON_SECONDS)
        if reason := explain_refusal(server.said.copy(), self._device.settings.via):
            raise FarmError(reason)

    def _watch(self, server: ServerProcess, gate: Gate, probe: Probe, library: bytes) -> None:
        device = self._device
        next_reading = 0.0
        device.wake.set()
        while self._wait(server):
            if gate.failure:
                raise FarmError(gate.failure)
            if time.monotonic() >= next_reading:
                self._take_readings(probe)
                next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
            now = device.condition
            if now.needs_check and not now.history.is_quarantined(time.monotonic()):
                if run_check(self._context, device, library, probe.device_class.threads):
                    device.update(cleared=now.doubts, outage=None)
                else:
                    device.wake.set()

    def _wait(self, server: ServerProcess) -> bool:
        pause(self._device, 1)
        if server.failure:
            raise FarmError(server.failure)
        return not self._context.stopping.is_set()

    def _take_readings(self, probe: Probe) -> None:
        device, target = self._device, probe.device_class.target
        try:
            readings = self._transport.readings()
        except FarmError as error:
            # Whether the device is lost is for the heartbeat to say.
            _log.info("%s gave no readings: %s", device.settings.name, error)
            return
        is_arm_board = target.architecture.startswith(("arm", "aarch")) and not target.is_android
        is_arm_board &= not probe.device_class.emulated
        rest = need_for_rest(readings, device.condition.rest is not None, is_arm_board)
        throttled_at = time.time() if rest and rest.is_hot else device.condition.throttled_at
        device.update(rest=rest, temperature=readings.temperature, throttled_at=throttled_at)

    @contextlib.contextmanager
    def _server(self, command: Sequence[str]) -> Iterator[ServerProcess]:
        self._place.socket.unlink(missing_ok=True)
        self.has_server = True
        server = ServerProcess(self._device.settings.name, command, self._device.wake.set)
        try:
            yield server
        finally:
            if not server.stop(1 if server.failure else _STOP_SECONDS):
                with contextlib.suppress(FarmError):
                    self._transport.clean_up()
            self.has_server = False

    @contextlib.contextmanager
    def _gate(self, probe: Probe, shares_host_cores: bool) -> Iterator[Gate]:
        def layout(wanted: int | None) -> tuple[int, Sequence[int]]:
            threads = wanted or probe.device_class.threads
            # Among cores that others use too, the kernel finds an idle one better than we can.
            may_roam = shares_host_cores or probe.device_class.emulated
            return threads, probe.cpus_for(max(threads, len(probe.cpus)) if may_roam else threads)

        device, context = self._device, self._context
        ends = context.open_port(), context.tracker, self._place.socket
        gate = Gate(device.settings.key, *ends, layout, device.wake.set)
        device.update(server=gate.address)
        gate.open()
        try:
            yield gate
        except Exception as error:
            # First, so that a client whose session is cut finds its device offline.
            self._note_outage(error)
            raise
        finally:
            gate.close()
