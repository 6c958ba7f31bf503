"""Correctly rounded addition in any format, and sums and products that lose nothing.

Everything works on float64 arrays. A product of two float64 values does not fit in one, so it
travels as a complex number whose imaginary part is the remainder: slices then carry both halves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolmodel.formats import Array, Format, Rounding, fp32, fp64

Terms = NDArray[Any]
Rng = np.random.Generator | None


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and what it lost (Knuth). After an overflow the loss is NaN."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def products(a: Array, b: Array, operands: Format) -> Terms:
    """a * b exactly (Dekker's product, where float64 is too narrow for it)."""
    product = a * b
    if 2 * operands.precision <= fp64.precision:
        return product
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    rest = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product + 1j * rest


def exact_sum(terms: Terms) -> tuple[Array, Array]:
    """The sum along the last axis as (nearest float64, remainder), to about 100 bits."""
    high, lost = terms.real, terms.imag.sum(-1)
    while (count := high.shape[-1]) > 1:
        pairs, errors = two_sum(high[..., : count // 2], high[..., count // 2 : count // 2 * 2])
        lost = lost + errors.sum(-1)
        high = np.concatenate([pairs, high[..., count // 2 * 2 :]], -1) if count % 2 else pairs
    return two_sum(high[..., 0], lost)


def cast(x: Array, fmt: Format, rounding: Rounding = "nearest", rng: Rng = None) -> Array:
    """`fmt.round`, through the processor's own conversion where it has one."""
    if fmt == fp64:
        return x
    if fmt == fp32 and rounding == "nearest":
        with np.errstate(over="ignore"):
            return x.astype(np.float32).astype(np.float64)
    return fmt.round(x, rounding, rng)


def add(total: Array, term: Terms, fmt: Format, rounding: Rounding, rng: Rng) -> Array:
    """total + term, rounded once to `fmt`."""
    high, low = two_sum(total, term.real)
    if np.iscomplexobj(term):
        high, low = two_sum(high, _to_odd(*two_sum(low, term.imag)))
    return round_pair(high, low, fmt, rounding, rng)


def round_pair(high: Array, low: Array, fmt: Format, rounding: Rounding, rng: Rng) -> Array:
    """high + low rounded once to `fmt`, where high is the float64 nearest to that sum."""
    if fmt != fp64:
        return cast(_to_odd(high, low), fmt, rounding, rng)
    if rounding == "nearest":
        return high
    neighbour = np.nextafter(high, np.copysign(np.inf, low))
    if rounding == "truncate":
        return np.where(np.sign(low) * np.sign(high) < 0, neighbour, high)
    if rng is None:
        raise ValueError("stochastic rounding needs rng, a numpy Generator")
    return np.where(rng.random(high.shape) * abs(neighbour - high) < abs(low), neighbour, high)


def _to_odd(high: Array, low: Array) -> Array:
    """high + low with its last bit set if inexact, which makes a second rounding harmless."""
    if not low.any():
        return high
    inexact = np.abs(low) > 0
    above = inexact & (np.signbit(low) != np.signbit(high))
    return ((high.view(np.int64) - above) | inexact).view(np.float64)


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's split into two numbers of 26 bits."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
