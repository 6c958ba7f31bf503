"""Sums over many blocks of quantised values, far into their tails.

The block that stands out most is simulated, with its rare large values drawn often and weighted
back. The others enter by their cumulants, given that they stand out less (the conditioning of
Asmussen and Kroese). So one saturated outlier and many small errors are both covered.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array
from tolmodel.formats.scaled import Scaled
from tolmodel.model import sampling
from tolmodel.model.cumulants import Error, envelope
from tolmodel.model.random_sums import RESOLUTION

# The share of the flake rate that is given to an outer scale beyond those that are followed.
OUTER_SHARE = 1 / 16
# Values drawn for each operand, and the scenarios made of them.
_VALUES, _SCENARIOS = 2**18, 2**13
_MOST_BLOCKS = 2**14
# One block in this many is an ordinary draw.
_PLAIN = 4
# In a narrower block the other terms are too few to stand in for outcomes that were not drawn.
_NARROW = 8


def beyond(source: Distribution, size: Any) -> Array:
    """P(|x| > size)."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.minimum(ndtr(-source.score(size)) + ndtr(source.score(-size)), 1)


def largest_of(source: Distribution, count: float, scores: Any) -> Array:
    """Quantiles of the largest magnitude among `count` draws, at these normal scores."""
    scores = np.asarray(scores, np.float64)
    log_below = np.where(scores > 0, np.log1p(-ndtr(-np.abs(scores))), np.log(ndtr(scores)))
    chance = -np.expm1(log_below / count)
    high = np.full_like(chance, np.abs(source.at_score([-13, 13])).max())
    low = high * 1e-30
    for _ in range(40):
        middle = np.sqrt(low) * np.sqrt(high)
        above = beyond(source, middle) > chance
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return high


def outer_maxima(
    fmt: Scaled, source: Distribution, shape: tuple[int, int], flake_rate: float, count: int
) -> Array:
    """`count` sizes, from low to high, that the largest value under one outer scale may have."""
    if fmt.scaling == "none":
        return np.zeros(1)
    rows, row = shape
    sharing, scales = (row, rows) if fmt.scaling == "row" else (rows * row, 1)
    reach = -ndtri(flake_rate * OUTER_SHARE / scales)
    return largest_of(source, sharing, np.linspace(-reach, reach, count))


def draw(sources: Sequence[Distribution], width: int, rarest: float) -> tuple[Array, list[Array]]:
    """Weighted blocks of each source, which reach values as rare as `rarest`."""
    count, reach = min(_VALUES // width, _MOST_BLOCKS), min(-ndtri(rarest), sampling.REACH)
    scores = np.random.default_rng(0).standard_normal((len(sources), count, width))
    for dimension, one in enumerate(scores):
        one[count // _PLAIN :, 0] = reach * (
            2 * sampling.even(count - count // _PLAIN, dimension) - 1
        )
    # Any place in a block could have been the widened one, so all share the weight.
    ratio = (np.abs(scores) <= reach) / (2 * reach * sampling.normal_density(scores))
    weight = 1 / (1 + (_PLAIN - 1) * ratio.prod(axis=0).mean(axis=-1))
    blocks = [source.at_score(z) for source, z in zip(sources, scores, strict=True)]
    return weight / weight.sum(), blocks


def readings(fmt: Scaled, blocks: Array, maxima: Array) -> list[Array]:
    """The blocks as they read back, under each rule and each outer scale."""
    own = np.abs(blocks).max(axis=-1, keepdims=True)
    return [
        one.quantize(blocks, np.maximum(own, outer)) for one in fmt.each_rule() for outer in maxima
    ]


def summed(
    weight: Array, terms: Array, errors: Sequence[Array], count: float
) -> tuple[Array, Array, Error]:
    """Weighted scenarios for the sum of `count` blocks of terms, with the sum of their errors.

    `errors` has the terms' errors for each kind of kernel; the result covers them all.
    """
    energies = [np.einsum("ij,ij->i", x, x) for x in (terms, *errors)]
    size = sum(x / (weight @ x or 1.0) for x in (energies[0], np.maximum.reduce(energies[1:])))
    order = np.argsort(size)
    weight, totals, others = weight[order], terms.sum(axis=-1)[order], count - 1
    # The chance that a block stands out most, from the chance that one stands out more.
    with np.errstate(divide="ignore"):
        above = np.append(np.minimum(np.cumsum(weight[::-1])[::-1], 1), 0)
        chance = np.diff(np.expm1(count * np.log1p(-above)))
    # Half of the scenarios go where the chance is, and half evenly to the blocks beyond.
    rare = np.cumsum(chance) > 0.5
    drawn = (chance + rare / rare.sum()) / 2
    rows = np.searchsorted(np.cumsum(drawn), (np.arange(_SCENARIOS) + 0.5) / _SCENARIOS)
    z = ndtri(sampling.even(_SCENARIOS))

    def lesser(x: Array) -> Array:
        """The mean over the blocks that stand out no more than each scenario's."""
        return (np.cumsum(weight * x) / np.cumsum(weight))[rows]

    s, centre = totals - np.median(totals), np.median(totals)
    mean = lesser(s)
    spread = np.maximum(lesser(s * s) - mean**2, 1e-300)
    deviation = np.sqrt(spread * others)
    third = lesser(s * s * s) - 3 * mean * spread - mean**3
    skew = np.clip(third / spread / np.maximum(deviation, 1e-150), -2, 2)
    # Wilson and Hilferty's quantile of a gamma law, which keeps a positive sum's lower tail short.
    y = z / 6 - skew / 36
    shift = deviation * 2 * y * (3 + 3 * skew * y + (skew * y) ** 2)
    ends = (others * (end.accumulate(s)[rows] - mean) for end in (np.minimum, np.maximum))
    shift = np.clip(shift, *ends)

    found = []
    for error in errors:
        d = error.sum(axis=-1)[order]
        middle = np.median(d)
        d = d - middle
        # The part of the others' error that follows their sum, and the moments of the rest.
        slope = (lesser(s * d) - mean * lesser(d)) / spread * (spread > 1e-200)
        powers = [np.cumprod([np.ones_like(x), x, x, x, x], axis=0) for x in (s, d)]
        m1, m2, m3, m4 = (
            sum(
                math.comb(p, q) * (-slope) ** q * lesser(powers[0][q] * powers[1][p - q])
                for q in range(p + 1)
            )
            for p in (1, 2, 3, 4)
        )
        variance = np.maximum(m2 - m1**2, 0)
        rest = Error(
            bias=middle + lesser(d),
            variance=variance,
            third=m3 - 3 * m1 * m2 + 2 * m1**3,
            fourth=np.maximum(m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4 - 3 * variance**2, 0),
            cap=np.inf if others else 0.0,
        )
        found.append(_own(error[order[rows]]) + rest.repeated(others) + Error(slope * shift))
    covered = envelope(*found)
    # The cumulants come from a few thousand blocks, as the engine's do from its cells.
    covered += Error(
        doubt=RESOLUTION * np.abs(covered.bias), variance=2 * RESOLUTION * covered.variance
    )
    share = chance[rows] / drawn[rows]
    return share / share.sum(), totals[rows] + others * (centre + mean) + shift, covered


def _own(errors: Array) -> Error:
    """A simulated block's error, blurred by its lesser terms so that the tail is not cut off."""
    width = errors.shape[-1]
    if width >= _NARROW:
        lesser = np.take_along_axis(errors, np.argsort(np.abs(errors), axis=-1)[:, :-1], -1)
        lesser = lesser - lesser.mean(axis=-1, keepdims=True)
        cap = np.abs(lesser).sum(axis=-1)
    else:
        lesser, cap = errors, 2 * np.abs(errors).sum(axis=-1)
    return Error(errors.sum(axis=-1), variance=np.einsum("ij,ij->i", lesser, lesser), cap=cap)
