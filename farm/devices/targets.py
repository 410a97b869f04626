"""Which LLVM target fits a device.

An `mcpu` implies features that a chip may lack (Snapdragons have no SVE), so the features are
always stated both ways.
"""

from collections.abc import Mapping, Sequence, Set

from farm.devices.cores import Core
from farm.devices.facts import SME_VECTOR_BYTES, Facts
from farm.ir.target import ANDROID_ABIS, Target

_MACHINES = {"arm64": "aarch64", "armv7l": "armv7", "armv8l": "armv7", "i586": "i686"}
_32_BIT = {"aarch64": "armv7", "x86_64": "i686"}

# LLVM's feature: the kernel's flag.
_ARMV8_0 = {"neon": "asimd", "crc": "crc32"}
_ARMV8_LATER = {
    **{"lse": "atomics", "rdm": "asimdrdm", "rcpc": "lrcpc", "fullfp16": "asimdhp"},
    **{"fp16fml": "asimdfhm", "dotprod": "asimddp", "i8mm": "i8mm", "bf16": "bf16"},
    **{"sha3": "sha3", "sve": "sve", "sve2": "sve2"},
}
_ARMV7 = {"neon": "neon", "vfp4": "vfpv4", "hwdiv-arm": "idiva"}
_X86_V2 = {"ssse3": "ssse3", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "popcnt": "popcnt"}
_X86_V3 = {name: name for name in ("avx", "avx2", "fma", "f16c", "bmi2", "movbe")}
_X86_V3 |= {"bmi": "bmi1", "lzcnt": "abm"}
_X86_V4 = {f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl")}
_X86_VNNI = {"avxvnni": "avx_vnni", "avx512vnni": "avx512_vnni"}


def architecture_of(facts: Facts, cores: Sequence[Core]) -> str:
    """The instruction set of the device's own programs."""
    # Only the primary ABI counts: an x86 phone also lists the Arm ones that it emulates.
    if abi := facts.properties.get("ro.product.cpu.abi"):
        return {name: family for family, name in ANDROID_ABIS.items()}.get(abi, abi)
    machine = _MACHINES.get(facts.machine, facts.machine) or _guess_machine(cores[0].features)
    return _32_BIT.get(machine, machine) if facts.bits == 32 else machine


def target_for(facts: Facts, cores: Sequence[Core], leading: Core) -> Target:
    """Code that every one of `cores` can run, scheduled for the `leading` one."""
    architecture = architecture_of(facts, cores)
    system = "android" if "ro.product.cpu.abi" in facts.properties else "gnu"
    system = "musl" if facts.musl else system
    if architecture == "armv7":
        system += "eabi" if system == "android" else "eabihf"
    triple = f"{architecture}-unknown-linux-{system}"
    flags = frozenset.intersection(*(core.features for core in cores))
    if architecture == "aarch64":
        return _aarch64(triple, flags, cores, leading, _matrix_unit(facts, flags))
    if architecture == "armv7":
        return _armv7(triple, flags, leading)
    if architecture in ("x86_64", "i686"):
        return _x86(triple, flags)
    return Target(triple)


def generic_target(triple: str, flags: Set[str]) -> Target:
    """Code for any CPU that has the kernel's `flags`, scheduled for none in particular."""
    if triple.startswith("aarch64"):
        return Target(triple, mattr=_stated(_ARMV8_0 | _ARMV8_LATER, flags))
    if triple.startswith("armv7"):
        return Target(triple, mattr=("+vfp3d16", *_stated(_ARMV7, flags)))
    return _x86(triple, flags)


def _guess_machine(flags: Set[str]) -> str:
    if "sse2" in flags:
        return "x86_64" if "lm" in flags else "i686"
    return "aarch64" if "asimd" in flags else "armv7"


def _stated(features: Mapping[str, str], flags: Set[str]) -> tuple[str, ...]:
    stated = [("+" if flag in flags else "-") + name for name, flag in features.items()]
    # Lacks go last, since turning a feature on also turns on those that it builds on.
    return tuple(sorted(stated, key=lambda feature: feature[0] == "-"))


def _matrix_unit(facts: Facts, flags: Set[str]) -> tuple[str, ...]:
    """No CPU's name implies it, so its lack isn't stated. A phone may hide its vector length."""
    if "sme2" not in flags:
        return ()
    length = facts.sysfs.get(SME_VECTOR_BYTES)
    lengths = (f"+svl{8 * size}" for size in (16, 32, 64, 128, 256) if str(size) == length)
    return ("+sme2", *lengths)


def _aarch64(
    triple: str, flags: Set[str], cores: Sequence[Core], leading: Core, matrix_unit: tuple[str, ...]
) -> Target:
    # Some kernels list the boot core's features for all: a Galaxy S9's big cores lack fp16.
    if any(core.type.version < 8.2 for core in cores):
        flags = flags - set(_ARMV8_LATER.values())
    mcpu = leading.type.mcpu if leading.type.version >= 8 else "generic"
    return Target(triple, mcpu, matrix_unit + _stated(_ARMV8_0 | _ARMV8_LATER, {*flags, "asimd"}))


def _armv7(triple: str, flags: Set[str], leading: Core) -> Target:
    if "asimd" in flags:  # A 64-bit kernel describes its own mode.
        flags = set(_ARMV7.values())
    kind = leading.type
    llvm_knows = kind.version == 7 or (kind.version == 8.0 and kind.mcpu.startswith("cortex"))
    return Target(
        triple, kind.mcpu if llvm_knows else "generic", ("+vfp3d16", *_stated(_ARMV7, flags))
    )


def _x86(triple: str, flags: Set[str]) -> Target:
    # Levels, not CPU names: a virtual machine may hide features that its CPU's name implies.
    mcpu = "x86-64"
    for level, features in enumerate((_X86_V2, _X86_V3, _X86_V4), 2):
        if not set(features.values()) <= flags:
            break
        mcpu = f"x86-64-v{level}"
    mcpu = "pentium4" if triple.startswith("i686") else mcpu
    return Target(triple, mcpu, _stated(_X86_V2 | _X86_V3 | _X86_V4 | _X86_VNNI, flags))
