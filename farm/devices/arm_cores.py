"""Arm cores by the implementer and part numbers in /proc/cpuinfo."""

from dataclasses import dataclass
from enum import IntEnum


class Size(IntEnum):
    """A core's rank within a chip."""

    LITTLE = 0
    BIG = 1
    PRIME = 2


@dataclass(frozen=True)
class CoreType:
    """A design of core.

    `mcpu` is LLVM's name. `version` is the architecture's: 7, 8.0, or 8.2 for any later.
    """

    mcpu: str
    size: Size
    version: float


UNKNOWN = CoreType("generic", Size.BIG, 8.2)

_ARM, _HISILICON, _NVIDIA, _QUALCOMM, _SAMSUNG = 0x41, 0x48, 0x4E, 0x51, 0x53

CORE_TYPES = {
    (_ARM, 0xC05): CoreType("cortex-a5", Size.LITTLE, 7),
    (_ARM, 0xC07): CoreType("cortex-a7", Size.LITTLE, 7),
    (_ARM, 0xC08): CoreType("cortex-a8", Size.BIG, 7),
    (_ARM, 0xC09): CoreType("cortex-a9", Size.BIG, 7),
    (_ARM, 0xC0D): CoreType("cortex-a12", Size.BIG, 7),
    (_ARM, 0xC0E): CoreType("cortex-a17", Size.BIG, 7),
    (_ARM, 0xC0F): CoreType("cortex-a15", Size.BIG, 7),
    (_ARM, 0xD03): CoreType("cortex-a53", Size.LITTLE, 8.0),
    (_ARM, 0xD04): CoreType("cortex-a35", Size.LITTLE, 8.0),
    (_ARM, 0xD05): CoreType("cortex-a55", Size.LITTLE, 8.2),
    (_ARM, 0xD07): CoreType("cortex-a57", Size.BIG, 8.0),
    (_ARM, 0xD08): CoreType("cortex-a72", Size.BIG, 8.0),
    (_ARM, 0xD09): CoreType("cortex-a73", Size.BIG, 8.0),
    (_ARM, 0xD0A): CoreType("cortex-a75", Size.BIG, 8.2),
    (_ARM, 0xD0B): CoreType("cortex-a76", Size.BIG, 8.2),
    (_ARM, 0xD0C): CoreType("neoverse-n1", Size.BIG, 8.2),
    (_ARM, 0xD0D): CoreType("cortex-a77", Size.BIG, 8.2),
    (_ARM, 0xD40): CoreType("neoverse-v1", Size.PRIME, 8.2),
    (_ARM, 0xD41): CoreType("cortex-a78", Size.BIG, 8.2),
    (_ARM, 0xD42): CoreType("cortex-a78ae", Size.BIG, 8.2),
    (_ARM, 0xD44): CoreType("cortex-x1", Size.PRIME, 8.2),
    (_ARM, 0xD46): CoreType("cortex-a510", Size.LITTLE, 8.2),
    (_ARM, 0xD47): CoreType("cortex-a710", Size.BIG, 8.2),
    (_ARM, 0xD48): CoreType("cortex-x2", Size.PRIME, 8.2),
    (_ARM, 0xD49): CoreType("neoverse-n2", Size.BIG, 8.2),
    (_ARM, 0xD4B): CoreType("cortex-a78c", Size.BIG, 8.2),
    (_ARM, 0xD4C): CoreType("cortex-x1c", Size.PRIME, 8.2),
    (_ARM, 0xD4D): CoreType("cortex-a715", Size.BIG, 8.2),
    (_ARM, 0xD4E): CoreType("cortex-x3", Size.PRIME, 8.2),
    (_ARM, 0xD4F): CoreType("neoverse-v2", Size.PRIME, 8.2),
    (_ARM, 0xD80): CoreType("cortex-a520", Size.LITTLE, 8.2),
    (_ARM, 0xD81): CoreType("cortex-a720", Size.BIG, 8.2),
    (_ARM, 0xD82): CoreType("cortex-x4", Size.PRIME, 8.2),
    (_ARM, 0xD85): CoreType("cortex-x925", Size.PRIME, 8.2),
    (_ARM, 0xD87): CoreType("cortex-a725", Size.BIG, 8.2),
    (_HISILICON, 0xD01): CoreType("tsv110", Size.BIG, 8.2),
    (_HISILICON, 0xD40): CoreType("cortex-a76", Size.BIG, 8.2),
    (_HISILICON, 0xD41): CoreType("cortex-a77", Size.BIG, 8.2),
    (_NVIDIA, 0x003): CoreType("generic", Size.PRIME, 8.0),
    (_NVIDIA, 0x004): CoreType("carmel", Size.BIG, 8.2),
    (_QUALCOMM, 0x001): CoreType("oryon-1", Size.PRIME, 8.2),
    (_QUALCOMM, 0x04D): CoreType("krait", Size.BIG, 7),
    (_QUALCOMM, 0x06F): CoreType("krait", Size.BIG, 7),
    (_QUALCOMM, 0x201): CoreType("kryo", Size.BIG, 8.0),
    (_QUALCOMM, 0x205): CoreType("kryo", Size.PRIME, 8.0),
    (_QUALCOMM, 0x211): CoreType("kryo", Size.BIG, 8.0),
    # Later Kryos are Cortex cores under Qualcomm's numbers.
    (_QUALCOMM, 0x800): CoreType("cortex-a73", Size.BIG, 8.0),
    (_QUALCOMM, 0x801): CoreType("cortex-a53", Size.LITTLE, 8.0),
    (_QUALCOMM, 0x802): CoreType("cortex-a75", Size.BIG, 8.2),
    (_QUALCOMM, 0x803): CoreType("cortex-a55", Size.LITTLE, 8.2),
    (_QUALCOMM, 0x804): CoreType("cortex-a76", Size.BIG, 8.2),
    (_QUALCOMM, 0x805): CoreType("cortex-a55", Size.LITTLE, 8.2),
    # LLVM has dropped the Exynos M1 and M2.
    (_SAMSUNG, 0x001): CoreType("generic", Size.PRIME, 8.0),
    (_SAMSUNG, 0x002): CoreType("exynos-m3", Size.PRIME, 8.0),
    (_SAMSUNG, 0x003): CoreType("exynos-m4", Size.PRIME, 8.2),
    (_SAMSUNG, 0x004): CoreType("exynos-m5", Size.PRIME, 8.2),
}

# Many phones' kernels are older than their cores, and don't report these features. Each core here
# computes in float16, and has dot products from the given variant on. The facts are those of
# pytorch/cpuinfo, and runtime/embedded/cpu.c holds them too.
NEVER = 16
FIRST_WITH_DOT_PRODUCTS = {
    (_ARM, 0xD05): 1,
    (_ARM, 0xD0A): 2,
    (_ARM, 0xD0B): 0,
    (_ARM, 0xD0D): 0,
    (_HISILICON, 0xD40): 0,
    (_QUALCOMM, 0x802): NEVER,
    (_QUALCOMM, 0x803): NEVER,
    (_QUALCOMM, 0x804): 0,
    (_QUALCOMM, 0x805): 0,
    (_SAMSUNG, 0x003): 0,
    (_SAMSUNG, 0x004): 0,
}


def known_features(implementer: int, part: int, variant: int) -> set[str]:
    """The flags that a kernel should list for this core in 64-bit mode, and may not."""
    if (first := FIRST_WITH_DOT_PRODUCTS.get((implementer, part))) is None:
        return set()
    return {"asimdhp", "asimdrdm"} | ({"asimddp"} if variant >= first else set())
