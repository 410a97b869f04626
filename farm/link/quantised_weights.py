"""Float weights that are 8-bit integers times a scale for each channel are stored in that form.

Nothing is lost, and their kernel is the same: the code that packs them multiplies them out.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from farm.backends.signature import Packing
from farm.ir.strides import Array
from farm.ir.task import Shape
from farm.loops.emitter import Emitter, Expr, Pointer

_FEWEST = 4096  # weights that are worth it
_LARGEST = np.float32(127)


@dataclass(frozen=True, eq=False)
class QuantisedWeights:
    """The weight at n is values[n] * scales[n // run % len(scales)]."""

    values: Array
    scales: Array
    run: int

    def packing(self, of_floats: Packing) -> Packing:
        """It reads the values, and takes the scales as a third argument."""

        def emit(e: Emitter, values: Pointer, packed: Pointer) -> None:
            scales = e.parameter(self.scales.size, "float32", "scales")
            of_floats.emit(
                e, _Dequantising(e, values.buffer, quantised=self, scales=scales), packed
            )

        return replace(of_floats, emit=emit)


def as_quantised(weights: Array, shape: Shape) -> QuantisedWeights | None:
    """The channels may lie along the first axis of `shape` or the last."""
    if weights.dtype != "float32" or not _FEWEST <= weights.size == math.prod(shape):
        return None
    for view in (weights.reshape(1, shape[0], -1), weights.reshape(-1, shape[-1], 1)):
        is_worth_it = 8 * view.shape[1] <= view.size
        if is_worth_it and _quantised(view[:, :2]) and (quantised := _quantised(view)):
            return quantised
    return None


def _quantised(weights: Array) -> QuantisedWeights | None:
    """Of weights with their channels on the middle axis."""
    with np.errstate(all="ignore"):
        guess = np.abs(weights).max(axis=(0, 2), keepdims=True) / _LARGEST
        guess[guess == 0] = 1
        values, scales = np.rint(weights / guess).astype(np.int8), np.zeros_like(guess)
        # The largest weight was rounded, so its scale may be a last bit away.
        for candidate in (guess, *(np.nextafter(guess, end * guess) for end in (0, 2))):
            fits = (values * candidate == weights).all(axis=(0, 2), keepdims=True)
            scales = np.where(fits, candidate, scales)
    # A CPU may take denormal scales as 0.
    is_exact = (scales >= np.finfo(np.float32).tiny).all()
    return QuantisedWeights(values.ravel(), scales.ravel(), weights.shape[2]) if is_exact else None


@dataclass(frozen=True, kw_only=True)
class _Dequantising(Pointer):
    """A place among the values, from which float32 is loaded."""

    quantised: QuantisedWeights
    scales: Pointer

    @property
    def dtype(self) -> str:
        return "float32"

    def load(self, lanes: int = 1, stride: int = 1) -> Expr:
        e = self.emitter
        if stride == 0:
            return e.broadcast(self.load(), lanes)
        places = self._lanes(lanes, stride)
        run, count = (
            e.constant(n, lanes, "int32") for n in (self.quantised.run, self.quantised.scales.size)
        )
        channels = tirx.truncmod(tirx.truncdiv(places, run), count)
        values = e.cast(tirx.BufferLoad(self.buffer, [places]), "float32")
        return values * tirx.BufferLoad(self.scales.buffer, [channels])

    def address(self) -> Expr:
        raise TypeError("Packing must load weights, as they may be stored in another type")
