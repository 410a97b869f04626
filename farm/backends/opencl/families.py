"""What usually works best on each maker's GPUs. docs/gpu.md has the sources and the reasons."""

import re
from dataclasses import dataclass

from farm.ir.target import Gpu

# The rows and slices of a product's tile, from the smallest.
_TILES = ((1, 1), (2, 1), (2, 2), (4, 2))


@dataclass(frozen=True)
class Family:
    """The defaults for some GPUs.

    A product takes the next larger tile at each of `crowds`, in quads of the result for each
    compute unit. A 3x3 convolution takes Winograd's form from `winograd`: channels, and tiles.
    """

    group: int
    crowds: tuple[int, int, int]
    winograd: tuple[int, int]
    prefers_images: bool = False
    has_own_local_memory: bool = True
    has_few_registers: bool = False

    def tile(self, quads_per_unit: float, has_taps: bool) -> tuple[int, int]:
        size = sum(quads_per_unit >= crowd for crowd in self.crowds)
        return _TILES[min(size, 2) if has_taps and self.has_few_registers else size]


_WAVE = 128
_ADRENO = Family(64, (6 * _WAVE, 12 * _WAVE, 24 * _WAVE), (128, 64), prefers_images=True)
_MALI = Family(64, (256, 1024, 4096), (64, 32), has_own_local_memory=False)
_BIFROST = Family(64, (256, 2048, 4096), (64, 32), False, False, has_few_registers=True)
_MIDGARD = Family(32, (1024, 4096, 2**31), (64, 32), False, False, has_few_registers=True)
_OTHER = Family(64, _MALI.crowds, _MALI.winograd)


def family_of(gpu: Gpu) -> Family:
    names = (
        ("Adreno", _ADRENO),
        ("Mali-T", _MIDGARD),
        (r"Mali-G(31|51|52|71|72|76)\b", _BIFROST),
        ("Mali|Immortalis", _MALI),
    )
    return next((family for name, family in names if re.search(name, gpu.model)), _OTHER)
