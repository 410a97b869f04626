"""Asks a device's drivers about the processors beside its CPU, each in a process of its own."""

from farm.backends import DRIVERS
from farm.devices.transport import Transport
from farm.errors import FarmError
from farm.ir.target import PROCESSORS, DeviceClass
from farm.settings import DeviceSettings, Settings
from farm.toolchains.choice import toolchain_of

NOT_PROBED: dict[str, DeviceClass | str] = {
    backend: f"farm looks for no {PROCESSORS[backend]} behind an emulator or an external server."
    for backend in DRIVERS
}


def probe_accelerators(
    transport: Transport, device: DeviceSettings, cpu: DeviceClass, settings: Settings
) -> dict[str, DeviceClass | str]:
    """By back end, the class or why the device has none. That is no fault of the device."""
    found = dict(NOT_PROBED)
    for backend, driver in () if device.emulator else DRIVERS.items():
        try:
            printed = transport.run_probe(toolchain_of(device, cpu.target, settings), driver)
            found[backend] = driver.probed_class(cpu, printed)
        except (FarmError, OSError) as error:
            found[backend] = str(error)
    return found
