"""The Android NDK: where it is, and how its compiler is called."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from farm.errors import FarmError
from farm.ir.target import Target
from farm.toolchains.elf import cpu_family
from farm.toolchains.toolchain import ANDROID_PAGES, CLANG_UNOPTIMISED, Toolchain

# The first release whose libc++ is as new as its Clang; TVM's runtime is C++20.
OLDEST_RELEASE = 26
API_LEVEL = 23
_CLANG_TARGETS = {
    "aarch64": "aarch64-linux-android",
    "armv7": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
    "i686": "i686-linux-android",
}
_HOW_TO_GET = (
    f"Download r{OLDEST_RELEASE} or later from https://developer.android.com/ndk/downloads, unzip "
    "it, and set `ndk:` in devices.yaml or ANDROID_NDK_HOME to its folder."
)


def ndk_toolchain(target: Target, configured: Path | None) -> Toolchain:
    root, source = find_ndk(configured, os.environ)
    version = _version(root)
    compilers = sorted(root.glob("toolchains/llvm/prebuilt/*/bin/clang++"))
    if not version or not compilers:
        raise FarmError(f"{source} leads to {root}, which is not an Android NDK. {_HOW_TO_GET}")
    if version[0] < OLDEST_RELEASE:
        raise FarmError(f"The NDK at {root} ({source}) is r{version[0]}, too old. {_HOW_TO_GET}")
    if cpu_family(target) not in _CLANG_TARGETS:
        raise FarmError(f"farm can't build for {target.mtriple}. Check the device's `target`.")
    cxx = (str(compilers[0]), f"--target={_CLANG_TARGETS[cpu_family(target)]}{API_LEVEL}")
    return Toolchain(
        name=f"NDK {'.'.join(map(str, version))}",
        target=target,
        cxx=cxx,
        # Kernels use no C++ library, and a phone has no libc++_shared.so outside an app.
        linker=(*cxx, "-shared", "-nostdlib++", ANDROID_PAGES),
        libraries=("-lm",),
        program_flags=("-static-libstdc++", ANDROID_PAGES),
        unoptimised_flags=CLANG_UNOPTIMISED,
    )


def find_ndk(configured: Path | None, environment: Mapping[str, str]) -> tuple[Path, str]:
    """The NDK's folder, and the setting or variable that named it."""
    if configured:
        return configured, "`ndk` in the settings"
    if compiler := environment.get("TVM_NDK_CC"):
        folders = Path(compiler).expanduser().absolute().parents
        roots = [folder for folder in folders if _version(folder)]
        return (roots[0] if roots else Path(compiler)), "TVM_NDK_CC"
    for variable in ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"):
        if environment.get(variable):
            return Path(environment[variable]).expanduser(), variable
    if environment.get("ANDROID_HOME"):
        sdk = Path(environment["ANDROID_HOME"]).expanduser()
        installed = [root for root in (*sdk.glob("ndk/*"), sdk / "ndk-bundle") if _version(root)]
        if installed:
            return max(installed, key=_version), "ANDROID_HOME"
    raise FarmError(f"No Android NDK was found. {_HOW_TO_GET}")


def _version(root: Path) -> tuple[int, ...]:
    try:
        properties = (root / "source.properties").read_text(errors="replace")
    except OSError:
        return ()
    match = re.search(r"^Pkg\.Revision\s*=\s*(\d+(?:\.\d+)*)", properties, re.MULTILINE)
    return tuple(map(int, match[1].split("."))) if match else ()
