"""What a template needs to know of a processor."""

from dataclasses import dataclass

from farm.ir.dtype import DType
from farm.ir.target import Gpu

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Machine:
    """A processor with `registers` vector registers of `vector_bytes` each.

    `by_lane` is NEON's multiply-add, which takes its scalar from one lane of a register.
    `features` are those of LLVM's that give it other inner products. `gpu` is the one beside it.
    """

    vector_bytes: int
    registers: int
    threads: int = 1
    by_lane: bool = False
    features: tuple[str, ...] = ()
    gpu: Gpu | None = None
    matrix_bytes: int = 0  # of a vector of SME2's matrix unit, if there is one
    in_order: bool = False  # a little core, which can't work ahead while an instruction waits
    is_armv7: bool = False

    @property
    def lanes(self) -> int:
        """How many 32-bit values fit a register."""
        return self.vector_bytes // 4

    def lanes_of(self, dtype: str) -> int:
        return max(self.lanes, self.vector_bytes // DType.named(dtype).itemsize)


AVX2 = Machine(vector_bytes=32, registers=16)
AVX512 = Machine(vector_bytes=64, registers=32)
NEON = Machine(vector_bytes=16, registers=32, by_lane=True)
NARROW = Machine(vector_bytes=16, registers=16)
ARMV7 = Machine(vector_bytes=16, registers=16, is_armv7=True)
