"""This machine as a device: TVM's Python server, or the agent under an emulator."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from farm.agent.runtime import Progress, build_agent
from farm.backends.driver import Driver
from farm.devices import scripts
from farm.devices.accelerators import probe_accelerators
from farm.devices.facts import SYSFS_FILES, Facts
from farm.devices.probe import Probe, probe
from farm.devices.readings import LINUX_FILES, Readings, parse_linux
from farm.devices.status import lack_text
from farm.devices.transport import Place, run_command
from farm.errors import FarmError
from farm.host import paths
from farm.ir.target import DEFAULT_BACKEND, DeviceClass
from farm.runtime.embedded import probe_library
from farm.settings import DeviceSettings, Settings
from farm.toolchains import Toolchain


def local_class(
    settings: Settings | None = None, key: str | None = None, backend: str = DEFAULT_BACKEND
) -> DeviceClass:
    """This machine's class, with the overrides of its entry in the settings, if it has one.

    With `key`, the entry is that key's first local device, which may be an emulated one.
    """
    settings = settings or Settings()
    entries = [
        device
        for device in settings.devices
        if device.via == "local" and (device.key == key if key else not device.emulator)
    ]
    device = (*entries, *Settings().devices)[0]
    cpu = probe(_host_facts(), device, shared_cpus(settings)).device_class
    if backend == DEFAULT_BACKEND:
        return cpu
    transport = LocalTransport(device, settings, Place("", Path()))
    found = probe_accelerators(transport, device, cpu, settings)[backend]
    if isinstance(found, str):
        raise FarmError(lack_text(device.name, backend, found))
    return found


def shared_cpus(settings: Settings) -> set[int]:
    """The host's cores that no local device has for its own, or all if none would be left."""
    _require_linux()
    allowed = os.sched_getaffinity(0)
    return (allowed - settings.reserved_cpus) or allowed


def scratch_folder() -> Path:
    return paths.home() / "scratch"


class LocalTransport:
    """The way in to this machine, or to an emulator on it."""

    def __init__(self, device: DeviceSettings, settings: Settings, place: Place) -> None:
        self._device, self._settings, self._place = device, settings, place

    def probe(self) -> Probe:
        emulator = self._device.emulator
        if emulator and not shutil.which(emulator[0]):
            raise FarmError(f"{emulator[0]} was not found. Install it (Debian: qemu-user).")
        return probe(_host_facts(), self._device, shared_cpus(self._settings))

    def prepare(self, toolchain: Toolchain, progress: Progress) -> list[str]:
        emulator = self._device.emulator
        if emulator:
            program = [str(build_agent(toolchain, progress))]
        else:
            program = [sys.executable, "-P", "-m", "farm.devices.python_server"]
        self.clean_up()
        scratch_folder().mkdir(parents=True, exist_ok=True)
        launch = scripts.launch_name(self._place.name)
        script = scripts.serve(shlex.join(program), emulator, str(self._place.socket), launch)
        return ["sh", "-c", f"root={shlex.quote(str(scratch_folder()))}; {script}"]

    def run_probe(self, toolchain: Toolchain, driver: Driver) -> str:
        call = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main()"
        return run_command(
            [sys.executable, "-IS", "-c", call, str(probe_library(toolchain, driver))]
        ).stdout

    def readings(self) -> Readings:
        return Readings() if self._device.emulator else parse_linux(_read_files(LINUX_FILES))

    def clean_up(self) -> None:
        for folder in scratch_folder().glob(f"work-{self._place.name}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        pass


def _require_linux() -> None:
    if sys.platform != "linux":
        raise FarmError("farm runs on Linux hosts only. Use a Linux machine, or WSL 2.")


def _host_facts() -> Facts:
    return Facts(
        cpuinfo=Path("/proc/cpuinfo").read_text(),
        sysfs=_read_files(SYSFS_FILES),
        machine=platform.machine(),
        release=platform.release(),
    )


def _read_files(patterns: Iterable[str]) -> dict[str, str]:
    files = {}
    for pattern in patterns:
        for path in Path("/").glob(pattern.removeprefix("/")):
            try:
                files[str(path)] = path.read_text().strip()
            except OSError:
                continue  # Sensors that are switched off refuse to be read.
    return files
