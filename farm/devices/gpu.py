"""Asks a device's OpenCL driver about its GPU, in a process of its own."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import FarmError
from farm.host import cache
from farm.ir.target import DeviceClass, Gpu
from farm.runtime import embedded
from farm.settings import DeviceSettings, Settings
from farm.toolchains import Toolchain
from farm.toolchains.choice import toolchain_of

if TYPE_CHECKING:
    from farm.devices.transport import Transport

NOT_PROBED = "farm looks for no GPU behind an emulator or an external server."
_LARGEST_BUFFER = 2**30  # bytes. Kernels count in 32 bits.
_LINK_SECONDS = 600
_NAMES = ("name", "version", "driver")
_LIMITS = ("units", "group", "local_bytes", "buffer_bytes", "image_pixels")


def probe_gpu(
    transport: "Transport", device: DeviceSettings, cpu: DeviceClass, settings: Settings
) -> DeviceClass | str:
    """The GPU's class, or why the device has none. That is no fault of the device."""
    if device.emulator:
        return NOT_PROBED
    try:
        toolchain = toolchain_of(device, cpu.target, settings)
        return with_gpu(cpu, parse_gpu(transport.describe_gpu(toolchain)))
    except (FarmError, OSError) as error:
        return str(error)


def parse_gpu(text: str) -> Gpu:
    """From what embedded/gpu/probe.c prints, among whatever the driver does."""
    found = dict(re.findall(r"^@@(\w+) (.*?)\r?$", text, re.MULTILINE))
    if "absent" in found:
        raise FarmError(found["absent"])
    try:
        name, version, driver = (found[each] for each in _NAMES)
        units, group, local, buffer, pixels = (int(found[each]) for each in _LIMITS)
        half, is_cpu = found["half"] == "1", found["is_cpu"] == "1"
    except (KeyError, ValueError):
        raise FarmError(
            "Its OpenCL driver crashed or hung as it was asked about the GPU."
        ) from None
    if not (name and units and group and buffer):
        raise FarmError("Its OpenCL driver doesn't tell the GPU's name and limits.")
    limits = units, group, local, min(buffer, _LARGEST_BUFFER), min(pixels, _LARGEST_BUFFER)
    return Gpu(name, version, driver, *limits, half, is_cpu)


def with_gpu(cpu: DeviceClass, gpu: Gpu) -> DeviceClass:
    """A class of its own for each GPU and driver. One thread leaves the other cores to the app."""
    identity = dict(
        zip(("gpu", "opencl", "driver"), (gpu.name, gpu.version, gpu.driver), strict=True)
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
    return replace(
        cpu,
        id=f"{cpu.id}-gpu-{digest}",
        description=gpu.description,
        target=replace(cpu.target, gpu=gpu),
        threads=1,
        facts={**cpu.facts, **identity},
    )


def probe_program(toolchain: Toolchain) -> Path:
    def link(program: Path) -> None:
        objects = map(str, embedded.gpu_objects(toolchain, "probe", "errors"))
        with toolchain.compiling() as compiler:
            command = [*compiler.cxx_linker(), *objects, "-s", "-ldl", *compiler.program_flags]
            compiler.run([*command, "-o", str(program)], _LINK_SECONDS)

    return cache.cached_file(embedded.cache_folder(toolchain) / "probe", link)


def probe_library(toolchain: Toolchain) -> Path:
    """For this machine, whose Python can call it. A program would take Zig far longer to link."""

    def link(library: Path) -> None:
        toolchain.link_library(
            embedded.gpu_objects(toolchain, "probe", "errors"), library, ["main"]
        )

    return cache.cached_file(embedded.cache_folder(toolchain) / "probe.so", link)
