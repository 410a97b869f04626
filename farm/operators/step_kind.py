"""What defines a step of an epilogue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.host.lazy import np
from farm.ir.strides import Array

if TYPE_CHECKING:
    from farm.loops.emitter import Expr


@dataclass(frozen=True)
class StepKind:
    """An elementwise function. `emit` takes an emitter, the arguments and their number of lanes.

    A `fitted` one is a polynomial fit: long, and inexact in its last bit. One that `needs_positive`
    has a pole or a root, near which rounding alone would fail a check. One that rounds has
    `nudged`, which takes a share of the range and the arguments, and moves the first by that much.
    A `typed` one gets its arguments in their own types, not in float32, and never a number.
    """

    meaning: Callable[..., Array]
    emit: Callable[..., Expr]
    fitted: bool = False
    needs_positive: bool = False
    nudged: Callable[..., Array] | None = None
    instructions: int = 1
    typed: bool = False


def nudged_by_size(share: float, x: Array, *_: Array) -> Array:
    """Integers have no near ties."""
    if x.dtype.kind != "f":
        return x
    share = np.sign(share) * max(abs(share), np.finfo(x.dtype).eps)
    return np.asarray(x + share * np.abs(x[np.isfinite(x)]).max(initial=0), x.dtype)
