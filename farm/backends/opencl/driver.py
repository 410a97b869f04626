"""The C code that calls OpenCL on a device, and the classes of the GPUs that it finds."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from farm.backends.driver import Driver
from farm.backends.opencl.schedule import GpuCode
from farm.errors import FarmError
from farm.ir.target import DeviceClass, Gpu, Target

_LARGEST_BUFFER = 2**30  # bytes. Kernels count in 32 bits.
_NAMES = ("name", "version", "driver")
_LIMITS = ("units", "group", "local_bytes", "buffer_bytes", "image_pixels")


class OpenClDriver(Driver):
    name = "OpenCL"
    folder = Path(__file__).with_name("embedded")
    library_sources = ("binaries", "driver", "passes", "programs")
    launcher_sources = ("binaries", "candidates", "driver", "programs")
    probe_sources = ("driver", "probe")
    runtime = "opencl_runtime"
    android_libraries = (
        *("libOpenCL.so", "libOpenCL-pixel.so", "libGLES_mali.so", "libmali.so", "libPVROCL.so"),
        "libvndksupport.so",  # loads the others where they aren't public
    )
    manual = "docs/gpu.md"

    def probed_class(self, cpu: DeviceClass, printed: str) -> DeviceClass:
        return with_gpu(cpu, parse_gpu(printed))

    def generic_class(self, known: DeviceClass) -> DeviceClass:
        target = replace(known.target, gpu=Gpu())
        return replace(known, description=f"any GPU of {known.id}", target=target, threads=1)

    def cpu_class(self, known: DeviceClass) -> DeviceClass:
        target = replace(known.target, gpu=None)
        return replace(known, id=known.id.partition("-gpu-")[0], target=target)

    def offload(self, target: Target) -> GpuCode:
        assert target.gpu
        return GpuCode(target.gpu)


def parse_gpu(text: str) -> Gpu:
    """From what embedded/probe.c prints, among whatever the driver does."""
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
