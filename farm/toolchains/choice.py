"""Which toolchain builds for a target."""

from farm.ir.target import Target
from farm.settings import DeviceSettings, Settings
from farm.toolchains.custom import custom_toolchain
from farm.toolchains.ndk import ndk_toolchain
from farm.toolchains.toolchain import Toolchain
from farm.toolchains.zig import zig_toolchain


def toolchain_for(target: Target, settings: Settings, key: str | None = None) -> Toolchain:
    """The `toolchain` of a device under `key`, else the NDK for Android, else Zig."""
    for device in settings.devices:
        if device.key == key and device.toolchain and _may_be(device, target):
            return custom_toolchain(target, device.toolchain)
    return ndk_toolchain(target, settings.ndk) if target.is_android else zig_toolchain(target)


def toolchain_of(device: DeviceSettings, target: Target, settings: Settings) -> Toolchain:
    if device.toolchain:
        return custom_toolchain(target, device.toolchain)
    return toolchain_for(target, settings)


def _may_be(device: DeviceSettings, target: Target) -> bool:
    return device.target is None or device.target.mtriple in (None, target.mtriple)
