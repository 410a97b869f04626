"""The targets of `--target`: families of devices, of which none need ever be attached."""

from farm.backends import generic_class
from farm.devices.targets import generic_target
from farm.errors import InputError
from farm.ir.target import DEFAULT_BACKEND, DeviceClass, Target
from farm.toolchains.elf import cpu_family

# Most phones and boards have four cores or more.
_THREADS = 4

_DOTPROD = "asimd asimdhp asimddp"
_SSE4 = "ssse3 sse4_1 sse4_2 popcnt"
_AVX2 = f"{_SSE4} avx avx2 fma f16c bmi1 bmi2 abm movbe"

# Name: the triple, and the features as the kernel names them. The first of each triple is its
# baseline, which needs only what the system itself demands of a CPU.
_TARGETS = {
    "android-arm64": ("aarch64-unknown-linux-android", "asimd"),
    "android-arm64-dotprod": ("aarch64-unknown-linux-android", _DOTPROD),
    "android-armv7": ("armv7-unknown-linux-androideabi", "neon"),
    "android-x86_64": ("x86_64-unknown-linux-android", _SSE4),
    "android-x86": ("i686-unknown-linux-android", "ssse3"),
    "linux-aarch64": ("aarch64-unknown-linux-gnu", "asimd"),
    "linux-aarch64-dotprod": ("aarch64-unknown-linux-gnu", _DOTPROD),
    "linux-armv7": ("armv7-unknown-linux-gnueabihf", "neon"),
    "linux-x86_64": ("x86_64-unknown-linux-gnu", ""),
    "linux-x86_64-avx2": ("x86_64-unknown-linux-gnu", _AVX2),
}
NAMES = tuple(_TARGETS)


def named_class(name: str, backend: str = DEFAULT_BACKEND) -> DeviceClass:
    """A class with no devices and no records, whose id is `name`."""
    if name not in _TARGETS:
        raise InputError(f"There is no target {name!r}. The targets are: {', '.join(NAMES)}.")
    triple, flags = _TARGETS[name]
    target = generic_target(triple, set(flags.split()))
    return generic_class(DeviceClass(name, f"any {name} device", target, _THREADS), backend)


def android_baseline(target: Target) -> DeviceClass:
    """The class whose code runs on every phone with the ABI of `target`."""
    for named in (named_class(name, target.backend) for name in NAMES):
        if named.target.is_android and cpu_family(named.target) == cpu_family(target):
            return named
    raise InputError(f"Android has no ABI for {target.mtriple}. Check the device's `target`.")
