"""Checks a library's CPU on the host, since a device would only say "file not found"."""

from pathlib import Path

from farm.errors import FarmError
from farm.ir.target import Target

_ELF_MACHINES = {3: "i686", 40: "armv7", 62: "x86_64", 183: "aarch64"}
_ALIASES = {"arm64": "aarch64", "amd64": "x86_64", "i386": "i686"}


def cpu_family(target: Target) -> str:
    """One name for each instruction set: x86_64, aarch64, armv7 or i686."""
    name = _ALIASES.get(target.architecture, target.architecture)
    return "armv7" if name == "arm" or name.startswith(("armv7", "armv8")) else name


def check_machine(
    path: Path, target: Target, source: str = "the device's `toolchain` and `target`"
) -> None:
    """`source` is the setting to check if it is wrong."""
    with path.open("rb") as file:
        header = file.read(20)
    if len(header) < 20 or not header.startswith(b"\x7fELF"):
        raise FarmError(f"{path.name} is not an ELF file. Check {source}.")
    code = int.from_bytes(header[18:], "little")
    found, wanted = _ELF_MACHINES.get(code, f"ELF machine {code}"), cpu_family(target)
    wanted = "armv7" if wanted.startswith("arm") else wanted  # ELF has one code for 32-bit Arm.
    if found != wanted and (code in _ELF_MACHINES or wanted in _ELF_MACHINES.values()):
        raise FarmError(
            f"{path.name} was linked for {found}, but the device is {wanted}. Check {source}."
        )
