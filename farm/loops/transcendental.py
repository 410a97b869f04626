"""Exponentials, logarithms and trigonometry as vector arithmetic, without branches or libm.

Each is within a few last places for every float32, and gives NaN and infinities as C's does.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from farm.loops.elementary import EXP_LIMIT, EXP_SHIFT, LN2_PARTS, ROUNDER, clamp, polynomial

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr

# 1 / 2π, times 2**192.
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
_PIECE = 28  # bits; so many times a float32 is exact in float64
_HUGE = 2.0**30  # From here on, asinh(x) and acosh(x) are log(2x).


def exp(e: Emitter, x: Expr) -> Expr:
    near_zero, first, second = _exp_parts(e, x, -EXP_LIMIT)
    return e.let(e.fma(near_zero, first, first)) * second


def expm1(e: Emitter, x: Expr) -> Expr:
    near_zero, first, second = _exp_parts(e, x, -20)
    return e.let(e.fma(near_zero, first, first - 1)) * second


def cosh(e: Emitter, x: Expr) -> Expr:
    half = _half_exp(e, x)
    return half + 0.25 / half


def sinh(e: Emitter, x: Expr) -> Expr:
    half, series = _half_exp(e, x), [1 / math.factorial(n) for n in range(1, 11, 2)]
    large = _signed_like(e, half - 0.25 / half, x)
    return e.select(e.absolute(x) < 1, _odd_series(e, x, series), large)


def _half_exp(e: Emitter, x: Expr) -> Expr:
    """exp(|x|) / 2, which overflows later than exp(|x|)."""
    near_zero, first, second = _exp_parts(e, e.absolute(x), 0)
    return e.let(e.let(e.fma(near_zero, first, first)) * e.let(second * 0.5))


def _exp_parts(e: Emitter, x: Expr, least: float) -> tuple[Expr, Expr, Expr]:
    """exp(x) is (1 + the first) times the others: two powers of 2, since one would overflow."""
    x = clamp(e, x, least, EXP_LIMIT)
    power = e.let(e.rounded(x * (1 / math.log(2))))
    for part in LN2_PARTS:
        x = e.let(e.fma(power, e.constant_like(-part, x), x))
    near_zero = x * polynomial(e, x, [1 / math.factorial(n) for n in range(1, 8)])
    first = clamp(e, power, -EXP_SHIFT, EXP_SHIFT)
    scales = (e.shift_into_exponent(e.let(each) + ROUNDER) for each in (first, power - first))
    return e.let(near_zero), *map(e.let, scales)


def log(e: Emitter, x: Expr, correction: Expr | None = None) -> Expr:
    """From x = m * 2**power with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    is_tiny, zero = x < 2.0**-100, e.zero_like(x)
    bits = e.let(e.reinterpret(x * _choose(e, is_tiny, 2.0**32, 1, x), "int32"))
    root_of_half, places = e.constant_like(0x3F3504F3, bits), e.constant_like(23, bits)
    exponent = e.let((bits - root_of_half) >> places)
    m = e.let(e.reinterpret(bits - (exponent << places), "float32"))
    power = e.let(e.cast(exponent, "float32") - _choose(e, is_tiny, 32, 0, x))
    result = _odd_series(e, e.let(m - 1) / e.let(m + 1), [2 / n for n in range(1, 11, 2)])
    result = result if correction is None else result + correction
    result = e.fma(power, e.constant_like(math.log(2), x), result)
    result = e.select(x < math.inf, result, x)
    return e.select(x <= zero, _choose(e, x < zero, math.nan, -math.inf, x), result)


def log1p(e: Emitter, x: Expr) -> Expr:
    """It adds back what was rounded off 1 + x."""
    total = e.let((x := e.let(x)) + 1)
    return log(e, total, (x - e.let(total - 1)) / total)


def asinh(e: Emitter, x: Expr) -> Expr:
    size, square = e.let(e.absolute(x)), e.let(x * x)
    return _signed_like(e, _log_near(e, size, size + square / (e.sqrt(square + 1) + 1)), x)


def acosh(e: Emitter, x: Expr) -> Expr:
    over = e.let(x - 1)
    return _log_near(e, x, over + e.sqrt(over) * e.sqrt(x + 1))


def _log_near(e: Emitter, x: Expr, value: Expr) -> Expr:
    """log(1 + value), for a value that tends to 2x and would overflow."""
    return log1p(e, e.select(x > _HUGE, x, value)) + _choose(e, x > _HUGE, math.log(2), 0, x)


def atanh(e: Emitter, x: Expr) -> Expr:
    size = e.let(e.absolute(x))
    return _signed_like(e, log1p(e, size * 2 / e.let(1 - size)) * 0.5, x)


def sin(e: Emitter, x: Expr) -> Expr:
    return _sine(e, _turns(e, x))


def cos(e: Emitter, x: Expr) -> Expr:
    return _sine(e, 0.25 - e.absolute(_turns(e, x)))


def tan(e: Emitter, x: Expr) -> Expr:
    turns = _turns(e, x)
    return e.let(_sine(e, turns)) / e.let(_sine(e, 0.25 - e.absolute(turns)))


def _turns(e: Emitter, x: Expr) -> Expr:
    """x / 2π less the nearest whole number, in float64. Whole turns drop out piece by piece."""
    x, rest = e.let(e.cast(x, "float64")), _TURNS_PER_RADIAN
    total, rounder = e.constant_like(-0.0, x), e.constant_like(1.5 * 2**52, x)
    for shift in range(192 - _PIECE, 192 - 6 * _PIECE, -_PIECE):
        piece, rest = rest >> shift << shift, rest % (1 << shift)
        total = e.let(e.fma(x, e.constant_like(piece / 2**192, x), total))
        total = e.let(total - e.let(e.let(total + rounder) - rounder))
    return e.let(e.fma(x, e.constant_like(rest / 2**192, x), total))


def _sine(e: Emitter, turns: Expr) -> Expr:
    """Of at most half a turn, which is mirrored into a quarter."""
    turns = e.let(turns)
    turns = e.maximum(e.let(-0.5 - turns), e.let(e.minimum(e.let(0.5 - turns), turns)))
    angle = e.cast(e.let(turns) * e.constant_like(2 * math.pi, turns), "float32")
    return _odd_series(e, angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])


def atan(e: Emitter, x: Expr) -> Expr:
    return _signed_like(e, _angle(e, e.absolute(x), e.constant_like(1, x)), x)


def asin(e: Emitter, x: Expr) -> Expr:
    return _signed_like(e, _angle(e, e.absolute(x), _other_side(e, x)), x)


def acos(e: Emitter, x: Expr) -> Expr:
    angle = e.let(_angle(e, _other_side(e, x), e.absolute(x)))
    return e.select(x < 0, math.pi - angle, angle)


def _other_side(e: Emitter, x: Expr) -> Expr:
    return e.sqrt(e.let(1 - x) * e.let(1 + x))


def _angle(e: Emitter, y: Expr, x: Expr) -> Expr:
    """atan(y / x), where neither is negative. Its series is taken around 0, 45° or 90°."""
    x, y = e.let(x), e.let(y)
    low, high = e.select(y > x, x, y), e.select(y > x, y, x)
    is_wide = low > high * math.tan(math.pi / 8)
    ratio = e.select(is_wide, low - high, low) / e.select(is_wide, low + high, high)
    series = _odd_series(e, ratio, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = e.let(series + _choose(e, is_wide, math.pi / 4, 0, x))
    return e.select(y > x, math.pi / 2 - angle, angle)


def rint(e: Emitter, x: Expr) -> Expr:
    """From 2**23 on, every float32 is a whole number."""
    size = e.let(e.absolute(x))
    return _signed_like(e, e.select(size < 2.0**23, e.let(size + 2.0**23) - 2.0**23, size), x)


def _odd_series(e: Emitter, x: Expr, coefficients: list[float]) -> Expr:
    x = e.let(x)
    return x * polynomial(e, e.let(x * x), coefficients)


def _choose(e: Emitter, condition: Expr, first: float, second: float, like: Expr) -> Expr:
    return e.select(condition, e.constant_like(first, like), e.constant_like(second, like))


def _signed_like(e: Emitter, value: Expr, x: Expr) -> Expr:
    return e.instruction("copysign", x, value, x)
