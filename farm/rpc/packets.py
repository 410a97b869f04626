"""A model's inputs or outputs as one run of bytes, for a library's harness.c.

Each tensor has a header of 64-bit numbers: the size of its room in bytes, its type, its rank and
its shape. Its room follows, and is padded to a cache line. A header of zeros ends the outputs.
"""

from collections.abc import Sequence

import numpy as np

from farm.ir.dtype import DType
from farm.ir.strides import Array

ANY_CODE = -1  # in place of a code's number: the one that the library picks
_HEADER_WORDS, _ALIGNMENT = 40, 64


def pack(arrays: Sequence[Array]) -> bytes:
    pieces = []
    for array in arrays:
        header = array.nbytes, DType.named(array.dtype.name).code, array.ndim, *array.shape
        pieces.append(np.pad(np.array(header, "<i8"), (0, _HEADER_WORDS - len(header))).tobytes())
        pieces += [array.tobytes(), bytes(-array.nbytes % _ALIGNMENT)]
    return b"".join(pieces)


def unpack(packet: bytes) -> tuple[Array, ...]:
    arrays, start = list[Array](), 0
    while True:
        room, code, rank, *shape = np.frombuffer(packet, "<i8", _HEADER_WORDS, start).tolist()
        if not code:
            return tuple(arrays)
        start += 8 * _HEADER_WORDS
        arrays.append(np.ndarray(shape[:rank], DType.with_code(code).name, packet, start).copy())
        start += room + -room % _ALIGNMENT
