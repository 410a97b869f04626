"""What a template needs to know of a processor."""

from dataclasses import dataclass

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Machine:
    """A processor with `registers` vector registers of `vector_bytes` each.

    `by_lane` is NEON's multiply-add, which takes its scalar from one lane of a register.
    """

    vector_bytes: int
    registers: int
    threads: int = 1
    by_lane: bool = False
    backend: str = "cpu"

    @property
    def lanes(self) -> int:
        """How many 32-bit values fit a register."""
        return self.vector_bytes // 4


AVX2 = Machine(vector_bytes=32, registers=16)
AVX512 = Machine(vector_bytes=64, registers=32)
NEON = Machine(vector_bytes=16, registers=32, by_lane=True)
NARROW = Machine(vector_bytes=16, registers=16)
