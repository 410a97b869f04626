"""Checks the install, the toolchains and the devices. It installs and starts no server."""

import contextlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from farm.api.fleet import FleetStatus, status
from farm.devices.accelerators import NOT_PROBED, probe_accelerators
from farm.devices.adb_server import NO_PHONE, attached_phones, stop_own_server
from farm.devices.health import health_library
from farm.devices.probe import declared_class
from farm.devices.status import State
from farm.devices.transports import place_for, transport_for
from farm.errors import FarmError
from farm.host.install import check_install
from farm.ir.target import PROCESSORS, DeviceClass, Target
from farm.settings import DeviceSettings, Settings, load_settings
from farm.toolchains.choice import toolchain_of

_USUAL_PHONE = Target("aarch64-unknown-linux-android")


@dataclass(frozen=True)
class Finding:
    """The result of one of the doctor's checks.

    When not `ok`, `detail` gives the cause and how to mend it.
    """

    subject: str
    ok: bool
    detail: str


def doctor(config: Path | None = None) -> list[Finding]:
    settings = load_settings(config)
    findings = [_finding("TVM", check_install)]
    try:
        fleet = status(config)
    except FarmError as error:
        findings.append(Finding("coordinator", False, str(error)))
        fleet = FleetStatus(None, None, [])
    try:
        with ThreadPoolExecutor(16) as pool:
            for found in pool.map(lambda entry: _check_entry(entry, settings), settings.devices):
                findings += found
    finally:
        with contextlib.suppress(FarmError):
            stop_own_server()
    if fleet.tracker:
        for device in fleet.devices:
            ok = device.state not in (State.OFFLINE, State.QUARANTINED)
            detail = f"{device.state}: {device.reason}" if device.reason else device.state.value
            findings.append(Finding(f"{device.name}: state", ok, detail))
    return findings


def _check_entry(entry: DeviceSettings, settings: Settings) -> list[Finding]:
    if entry.via != "adb" or entry.serial:
        return _check_device(entry, settings)
    try:
        serials = attached_phones().keys() - {device.serial for device in settings.devices}
        if not serials:
            raise FarmError(NO_PHONE)
    except FarmError as error:
        return _unreachable(entry, settings, error)
    phones = [entry.for_phone(serial) for serial in sorted(serials)]
    return [finding for phone in phones for finding in _check_device(phone, settings)]


def _check_device(device: DeviceSettings, settings: Settings) -> list[Finding]:
    try:
        known, accelerators = _reach(device, settings)
    except FarmError as error:
        return _unreachable(device, settings, error)
    summary = f"{known.description}; {known.target.mtriple}, {known.target.mcpu}; class {known.id}"

    def build_test_kernel() -> str:
        toolchain = toolchain_of(device, known.target, settings)
        health_library(toolchain)
        return f"{toolchain.name} links for it"

    findings = [Finding(device.name, True, summary)]
    findings.append(_finding(f"{device.name}: toolchain", build_test_kernel))
    for backend, it in accelerators.items():  # A device needs none, so absence is no problem.
        detail = f"none. {it}" if isinstance(it, str) else f"{it.description}; class {it.id}"
        findings.append(Finding(f"{device.name}: {PROCESSORS[backend]}", True, detail))
    return findings


def _reach(
    device: DeviceSettings, settings: Settings
) -> tuple[DeviceClass, dict[str, DeviceClass | str]]:
    """Its class, and what `probe_accelerators` finds."""
    if device.via == "external":
        return declared_class(device, device.threads or 1), NOT_PROBED
    with tempfile.TemporaryDirectory(prefix="farm-", dir="/tmp") as sockets:
        transport = transport_for(device, settings, place_for(device, Path(sockets)))
        with contextlib.closing(transport):
            cpu = transport.probe().device_class
            return cpu, probe_accelerators(transport, device, cpu, settings)


def _unreachable(device: DeviceSettings, settings: Settings, error: FarmError) -> list[Finding]:
    findings = [Finding(device.name, False, str(error))]
    if device.via == "adb":
        subject = f"{device.name}: toolchain"
        findings.append(
            _finding(subject, lambda: toolchain_of(device, _USUAL_PHONE, settings).name)
        )
    return findings


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except FarmError as error:
        return Finding(subject, False, str(error))
