"""The features that a target's code needs of the CPU, as the bits that embedded/cpu.c reads."""

from dataclasses import dataclass

import tvm

from farm.host.quiet import quietly
from farm.ir.target import Target
from farm.toolchains.elf import cpu_family

# By word, LLVM's name and its bit. Only features that a compiler may use unasked are listed: a
# CPU's name also implies cryptography, which many boards lack.
_X86 = (
    {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    {"avx512fp16": 23},
    {"avxvnni": 4, "avx512bf16": 5},
    {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16},
    {"avx": 2, "avx512f": 7},  # The system must save their registers.
)
_AARCH64 = (
    {"neon": 1, "lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "sha3": 17, "dotprod": 20}
    | {"sve": 22, "fp16fml": 23},
    {"sve2": 1, "i8mm": 13, "bf16": 14},
)
_ARMV7 = ({"neon": 12, "vfp4": 16, "hwdiv-arm": 17},)
_WORDS = {"x86_64": _X86, "i686": _X86, "aarch64": _AARCH64, "armv7": _ARMV7}


@dataclass(frozen=True)
class Feature:
    name: str
    word: int
    bit: int


_SME2 = Feature("sme2", 2, 5)


def needed_features(target: Target) -> list[Feature]:
    """What the target states, and what its CPU's name implies."""
    with quietly():
        described = tvm.target.Target(target.for_tvm(1))
        return [_SME2] * (target.matrix_bytes > 0) + [
            Feature(name, word, bit)
            for word, bits in enumerate(_WORDS.get(cpu_family(target), ()))
            for name, bit in bits.items()
            if f"-{name}" not in target.mattr
            and tvm.target.codegen.target_has_features(name, described)
        ]
