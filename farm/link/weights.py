"""A library's constants, each stored once."""

import hashlib
from typing import BinaryIO

import numpy as np

from farm.ir.arena import aligned
from farm.ir.strides import Array


class WeightFile:
    """Writes arrays to a file as they are, and only once if their bytes are equal."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}
        self.size = 0

    def offset_of(self, array: Array) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self._file.write(content)
            self._file.write(bytes(aligned(array.nbytes) - array.nbytes))
            self.size += aligned(array.nbytes)
        return self._offsets[digest]
