"""exp, erf and tanh as vector arithmetic. LLVM would call libm once for each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farm.loops.emitter import Emitter, Expr

# Minimax fits of f(x) = x P(x^2) / Q(x^2), lowest power first, each good to 4e-7 of the value in
# float32. Just before the limit the fit passes 1, where it is cut off.
_ERF = (
    4.2,
    (1.12837915, 0.189665348, 0.0526678912, 0.00373828295, 0.000285060808, 2.06648551e-06),
    (1.0, 0.501419321, 0.113818351, 0.0149141519, 0.00115736084, 3.82700738e-05),
)
_TANH = (
    10.0,
    (0.99999998, 0.13381037, 0.00349560125, 2.0609282e-05, 1.33549085e-08),
    (1.0, 0.467143527, 0.0258770332, 0.000328565557, 7.77666566e-07),
)
# And of exp within half of ln 2 from 0, good to 1e-7.
_EXP = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983908, 0.0082902295)
# The same from the square on, after 1 + x. It is as good.
_EXP_TAIL = (0.499992313, 0.166671145, 0.0418901829, 0.00831254182)
# For float16 arithmetic: erf, good to 4e-4, and exp, good to 1e-4.
_HALF_ERF = (2.9, (1.12793246, 0.55236061, 0.03108675), (1.0, 0.81655401, 0.21485699))
_HALF_EXP = (1.0, 1.0, 0.50308686, 0.16754819)
# Each is one long chain of instructions. So many vectors side by side keep a core busy.
AT_ONCE = 4
# Beyond this on either side, a softmax's or a sigmoid's value is 0 in float32.
EXP_LIMIT = 110.0
# exp's results are scaled by 2 to this power, or its opposite, to keep them normal and finite.
EXP_SHIFT = 32
# Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
ROUNDER = 1.5 * 2**23 + 127
# ln 2 as a sum. The first part is short, so that its product with an exponent is exact.
LN2_PARTS = (355 / 512, math.log(2) - 355 / 512)


def scaled_exp(e: Emitter, x: Expr, shift: int, lanes: int) -> Expr:
    """exp(x) * 2**shift, which the caller keeps within the normal numbers."""
    return _exp_plus(e, x, 1, shift, lanes, None)


def sigmoid(e: Emitter, x: Expr, lanes: int) -> Expr:
    if e.is_half(x):
        return _half_sigmoid(e, x)
    one, x = e.constant(2.0**-EXP_SHIFT, lanes), clamp(e, x, -EXP_LIMIT, EXP_LIMIT / 2)
    return one / _exp_plus(e, x, -1, -EXP_SHIFT, lanes, one)


def _half_sigmoid(e: Emitter, x: Expr) -> Expr:
    """At the limits, the power of 2 has the bits of infinity and of 0, and nothing overflows."""
    x, rounder = clamp(e, x, -11, 10.5), e.constant_like(1.5 * 2**10 + 15, x)
    rounded = e.let(e.fma(x, e.constant_like(-1 / math.log(2), x), rounder))
    x = e.let(e.fma(e.let(rounded - rounder), e.constant_like(math.log(2), x), x))
    fraction = polynomial(e, x, [(-1) ** degree * each for degree, each in enumerate(_HALF_EXP)])
    power = e.shift_into_exponent(rounded)
    return e.half_reciprocal(e.fma(fraction, power, e.constant_like(1, x)))


def _exp_plus(e: Emitter, x: Expr, sign: int, shift: int, lanes: int, addend: Expr | None) -> Expr:
    """exp(sign * x) * 2**shift + addend, from a factor near 1 and a power of 2."""
    rounder = e.constant(ROUNDER + shift, lanes)
    rounded = e.let(e.fma(x, e.constant(sign / math.log(2), lanes), rounder))
    power = e.let(rounded - rounder)
    # Unless a multiplication and an addition are fused, the first product has to be exact.
    is_fused = e.machine.by_lane or bool(e.machine.features)
    for part in (math.log(2),) if is_fused else LN2_PARTS:
        x = e.let(e.fma(power, e.constant(-sign * part, lanes), x))
    scale = e.shift_into_exponent(rounded)
    if e.machine.by_lane:  # In this form, all but one multiply-add may overwrite what it adds to.
        (tail,) = _polynomials(e, x, [sign ** (n + 1) * each for n, each in enumerate(_EXP_TAIL)])
        excess, scale = e.fma(x * x, tail, x), e.let(scale)
        signed = scale if sign > 0 else e.constant(-0.0, lanes) - scale
        return e.fma(excess, signed, scale if addend is None else scale + addend)
    fraction = polynomial(e, x, [sign**degree * factor for degree, factor in enumerate(_EXP)])
    return fraction * scale if addend is None else e.fma(fraction, scale, addend)


def half_power(e: Emitter, x: Expr, lanes: int) -> Expr:
    """pow(x, 0.5), which unlike a root is positive at -0 and at minus infinity."""
    finite = x > e.constant(-math.inf, lanes)
    return e.absolute(e.sqrt(e.select(finite, x, e.absolute(x))))


def erf(e: Emitter, x: Expr, lanes: int) -> Expr:
    return _odd_rational(e, x, *(_HALF_ERF if e.is_half(x) else _ERF))


def tanh(e: Emitter, x: Expr, lanes: int) -> Expr:
    return _odd_rational(e, x, *_TANH)


def _odd_rational(
    e: Emitter, x: Expr, limit: float, above: Sequence[float], below: Sequence[float]
) -> Expr:
    x = clamp(e, x, -limit, limit)
    square = e.let(x * x)
    top, bottom = _polynomials(e, square, above, below)
    fit = x * top * e.half_reciprocal(bottom) if e.is_half(x) else x * top / bottom
    return clamp(e, fit, -1, 1)


def _polynomials(e: Emitter, x: Expr, *all_coefficients: Sequence[float]) -> list[Expr]:
    """NEON's multiply-add overwrites what it adds to, so Horner's rule copies every coefficient.

    Powers of x, which several polynomials can share, take fewer instructions.
    """
    if not e.machine.by_lane:
        return [polynomial(e, x, coefficients) for coefficients in all_coefficients]
    powers, totals = {1: x}, []
    for degree in range(2, max(map(len, all_coefficients))):
        powers[degree] = e.let(powers[degree // 2] * powers[degree - degree // 2])
    for first, *rest in all_coefficients:
        total = e.constant_like(first, x)
        for degree, coefficient in enumerate(rest, 1):
            total = e.fma(powers[degree], e.constant_like(coefficient, x), total)
        totals.append(total)
    return totals


def clamp(e: Emitter, x: Expr, low: float, high: float) -> Expr:
    """Keeps a NaN."""
    raised = e.let(e.extreme("maximum", e.constant_like(low, x), x, "second"))
    return e.let(e.extreme("minimum", e.constant_like(high, x), raised, "second"))


def polynomial(e: Emitter, x: Expr, coefficients: Sequence[float]) -> Expr:
    total = e.constant_like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = e.fma(total, x, e.constant_like(coefficient, x))
    return total
