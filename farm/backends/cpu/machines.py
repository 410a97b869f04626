"""The vector unit of a target."""

from dataclasses import replace
from functools import cache

from farm.host.quiet import quietly
from farm.ir.machine import ARMV7, AVX2, AVX512, NARROW, NEON, Machine
from farm.ir.target import Target

_FEATURES = {
    NEON: ("dotprod", "i8mm", "fullfp16"),
    ARMV7: ("vfp4",),
    AVX2: ("avx2", "avxvnni"),
    AVX512: ("avx512bw", "avx512vnni"),
}
_IN_ORDER = {f"cortex-a{number}" for number in (5, 7, 8, 35, 53, 55, 510, 520)}


@cache
def machine_for(target: Target, threads: int) -> Machine:
    unit = _vector_unit(target)
    features = tuple(name for name in _FEATURES.get(unit, ()) if _has(target, name))
    unit = replace(unit, matrix_bytes=target.matrix_bytes, in_order=target.mcpu in _IN_ORDER)
    return replace(unit, threads=threads, features=features, gpu=target.gpu)


def _vector_unit(target: Target) -> Machine:
    if target.architecture in ("aarch64", "arm64"):
        return NEON
    if target.architecture.startswith("armv7") and _has(target, "neon"):
        return ARMV7
    if target.architecture != "x86_64":
        # 32-bit x86 has eight vector registers, however wide.
        return replace(NARROW, registers=8) if target.architecture.endswith("86") else NARROW
    if _has(target, "avx512f"):
        return AVX512
    return AVX2 if _has(target, "avx") else NARROW


def _has(target: Target, feature: str) -> bool:
    if f"+{feature}" in target.mattr or f"-{feature}" in target.mattr:
        return f"+{feature}" in target.mattr
    # Only LLVM knows what a CPU's name implies. Probed targets list their features, and so
    # spare this slow import.
    import tvm

    with quietly():
        described = tvm.target.Target(target.for_tvm(1))
        return bool(tvm.target.codegen.target_has_features(feature, described))
