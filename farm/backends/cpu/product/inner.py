"""Inner products: the one step that a tile repeats, described as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr


@dataclass(frozen=True)
class InnerProduct:
    """Adds `depth` products of `left` and `right` elements to each lane of a `total`.

    `multiply_add` takes an emitter, the left elements repeated for each lane, the right ones, and
    the total.
    """

    left: str
    right: str
    total: str
    depth: int
    multiply_add: Callable[[Emitter, Expr, Expr, Expr], Expr]

    @property
    def left_bytes(self) -> int:
        return np.dtype(self.left).itemsize

    @property
    def right_bytes(self) -> int:
        return np.dtype(self.right).itemsize

    @property
    def total_bytes(self) -> int:
        return np.dtype(self.total).itemsize


FLOAT32 = InnerProduct("float32", "float32", "float32", 1, lambda e, a, b, to: e.fma(b, a, to))
