"""Steps that compute in their arguments' own types: comparing, choosing, casting and integers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from farm.host.lazy import np
from farm.ir.strides import Array
from farm.ir.task import in_kernels
from farm.operators.step_kind import StepKind, nudged_by_size

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr


def as_type(array: Array, dtype: str) -> Array:
    """A typed step's result. A float goes to a short integer through a long one, and so wraps."""
    array = np.asarray(array)
    is_truncated = array.dtype.kind == "f" and np.dtype(dtype).kind in "iu"
    return (array.astype(np.int64) if is_truncated else array).astype(dtype)


def emit_as_type(e: Emitter, value: Expr, dtype: str, lanes: int) -> Expr:
    own = str(value.ty.dtype)
    zero, one = (e.constant(number, lanes, in_kernels(dtype)) for number in (0, 1))
    if dtype == "bool" and not own.startswith("bool"):
        return e.select(e.equal(value, e.zero_like(value)), zero, one)
    if own.startswith("bool"):
        return e.select(value, one, zero)
    if own.startswith("float") and np.dtype(dtype).kind in "iu":
        value = e.cast(value, "int64" if dtype in ("uint32", "int64", "uint64") else "int32")
    return e.cast(value, dtype)


def _quotient(a: Array, b: Array) -> Array:
    b = np.where(b == 0, 1, b)
    return np.asarray((a - np.fmod(a, b)) // b)


def _emit_quotient(e: Emitter, a: Expr, b: Expr, lanes: int) -> Expr:
    """Dividing by 0 gives the dividend. That, and the least integer over -1, would trap."""
    zero, one = e.zero_like(b), e.constant_like(1, b)
    if str(b.ty.dtype).startswith("u"):
        return e.quotient(a, e.maximum(b, one))
    negates = e.equal(b, zero - one)
    safe = e.opaque(e.select(negates, one, e.select(e.equal(b, zero), one, b)))
    return e.select(negates, zero - a, e.quotient(a, safe))


def _shift(function: Callable[[Any, Any], Any]) -> StepKind:
    """By the type's width or more, all bits are shifted out. LLVM leaves that undefined."""

    def meaning(a: Array, b: Array) -> Array:
        last = 8 * a.itemsize - 1
        outside = (b < 0) | (b > last)
        most = function(a, np.where(outside, last, b))
        return np.asarray(np.where(outside, function(most, 1), most))

    def emit(e: Emitter, a: Expr, b: Expr, lanes: int) -> Expr:
        last = e.constant_like(8 * np.dtype(str(a.ty.dtype).split("x")[0]).itemsize - 1, a)
        amount = e.let(e.select(b < e.zero_like(b), last, e.minimum(b, last)))
        most = e.let(function(a, amount))
        return e.select(e.equal(amount, b), most, function(most, e.constant_like(1, a)))

    return StepKind(meaning, emit, typed=True)


def _plain(function: Callable[[Any, Any], Any], **traits: Any) -> StepKind:
    """For an operator of Python's that means the same on arrays and in code."""
    return StepKind(function, lambda e, a, b, lanes: function(a, b), typed=True, **traits)


TYPED_STEPS = {
    "cast": StepKind(lambda x: x, lambda e, x, lanes: x, nudged=nudged_by_size, typed=True),
    "equal": StepKind(
        operator.eq, lambda e, a, b, lanes: e.equal(a, b), nudged=nudged_by_size, typed=True
    ),
    "less": _plain(operator.lt, nudged=nudged_by_size),
    "at_most": _plain(operator.le, nudged=nudged_by_size),
    "where": StepKind(
        lambda flag, a, b: np.asarray(np.where(flag, a, b)),
        lambda e, flag, a, b, lanes: e.select(e.equal(flag, e.zero_like(flag)), b, a),
        typed=True,
    ),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "shift_left": _shift(operator.lshift),
    "shift_right": _shift(operator.rshift),
    "integer_add": _plain(operator.add),
    "integer_sub": _plain(operator.sub),
    "integer_mul": _plain(operator.mul),
    "integer_div": StepKind(_quotient, _emit_quotient, instructions=20, typed=True),
    "integer_max": StepKind(
        lambda a, b: np.maximum(a, b), lambda e, a, b, lanes: e.maximum(a, b), typed=True
    ),
    "integer_min": StepKind(
        lambda a, b: np.minimum(a, b), lambda e, a, b, lanes: e.minimum(a, b), typed=True
    ),
}
