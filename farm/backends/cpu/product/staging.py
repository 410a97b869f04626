"""Brings a product's input into the type that its inner product takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from farm.backends.cpu.product.inner import InnerProduct

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr, Pointer


class Staging:
    """Floats are converted. Quantised values lose their zero point as int16, or 128 as int8.

    `zero` is what stands for 0 after that. For bytes the tiles have to make up for it.
    """

    def __init__(self, e: Emitter, inner: InnerProduct, zero_points: Sequence[Pointer]) -> None:
        self._e, self._inner = e, inner
        given = e.let(zero_points[0].load()) if zero_points else e.constant(0, 1, "uint8")
        self._taken = e.constant(128, 1, "uint8") if inner.left == "int8" else given
        is_bytes = inner.left_bytes == 1
        self.zero = self.convert(given, 1) if is_bytes else e.constant(0, 1, inner.left)
        self.offset = e.cast(self.zero, "int32") if has_offset(inner, len(zero_points)) else None

    def workspace(self, size: int) -> Pointer:
        """A last step may read past the end, where it meets weights of 0."""
        return self._e.workspace(size + self._inner.depth - 1, self._inner.left, "staged")

    def copy(self, source: Pointer, destination: Pointer, count: int, stride: int = 1) -> None:
        dtype = destination.dtype if stride == 1 else None
        at_once = 4 if self._e.machine.by_lane and stride == 1 else 1
        for at, lanes in self._e.vectors(count, dtype, at_once):
            value = self.convert((source + at * stride).load(lanes, stride), lanes)
            (destination + at).store(value, lanes)

    def convert(self, value: Expr, lanes: int) -> Expr:
        e, dtype = self._e, self._inner.left
        if dtype == "int8":
            return e.reinterpret(value ^ e.broadcast(self._taken, lanes), dtype)
        if dtype == "int16":
            return e.cast(value, dtype) - e.broadcast(e.cast(self._taken, dtype), lanes)
        return e.cast(value, dtype)


def has_offset(inner: InnerProduct, zero_points: int) -> bool:
    """Whether 0 is some other byte, once staged."""
    return inner.left == "int8" or (inner.left == "uint8" and zero_points > 0)
