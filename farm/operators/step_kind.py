"""What defines a step of an epilogue."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import TYPE_CHECKING, Any

from farm.host.lazy import np
from farm.ir.strides import Array

if TYPE_CHECKING:
    from farm.loops.emitter import Expr


@dataclass(frozen=True)
class StepKind:
    """An elementwise function: its `meaning` in NumPy, and its code in two forms.

    `emit` writes vector code, given an emitter, the arguments and their number of lanes. `source`
    is a C expression for one value, with {0} for the first argument, and so on.

    A `fitted` step is a polynomial approximation: long, and inexact in its last bit. One that
    `needs_positive` is checked on positive data. One that rounds, or can magnify a rounding error,
    has `nudged`: it takes a share of the range and the arguments, and moves the first by that much.
    A check allows for the difference that this makes. A `typed` step gets its arguments in their
    own types, not in float32, and never a number. One that `takes_halves` can also emit float16
    arithmetic.
    """

    meaning: Callable[..., Array]
    emit: Callable[..., Expr]
    source: str
    fitted: bool = False
    needs_positive: bool = False
    nudged: Callable[..., Array] | None = None
    instructions: int = 1
    typed: bool = False
    takes_halves: bool = False


def formula(function: Callable[..., Any], cast: str = "", **traits: Any) -> StepKind:
    """A step made of Python's operators, which mean the same in all three forms.

    In its source, `cast` goes before each argument.
    """
    count = len(inspect.signature(function).parameters)
    source = function(*(_Source(f"{cast}{{{number}}}") for number in range(count))).text
    return StepKind(function, lambda e, *given: function(*given[:-1]), source, **traits)


@dataclass(frozen=True)
class _Source:
    text: str

    def _join(self, sign: str, other: _Source) -> _Source:
        sides = (f"({each.text})" if " " in each.text else each.text for each in (self, other))
        return _Source(f" {sign} ".join(sides))

    __add__, __sub__, __mul__, __and__, __or__, __xor__, __lt__, __le__ = map(
        partialmethod, [_join] * 8, ["+", "-", "*", "&", "|", "^", "<", "<="]
    )


def numpy_function(name: str) -> Callable[..., Array]:
    """Looked up at its first call, so that NumPy isn't loaded before."""
    return lambda *arguments: getattr(np, name)(*arguments)


def nudged_by_size(share: float, x: Array, *_: Array) -> Array:
    """Integers are exact, and stay as they are."""
    if x.dtype.kind != "f":
        return x
    share = np.sign(share) * max(abs(share), np.finfo(x.dtype).eps)
    return np.asarray(x + share * np.abs(x[np.isfinite(x)]).max(initial=0), x.dtype)
