"""Sums over many blocks of quantised values, far into their tails.

The block that stands out most is simulated, with its rare large values drawn often and weighted
back. The others enter by their cumulants, given that they stand out less (the conditioning of
Asmussen and Kroese). So one saturated outlier and many small errors are both covered.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array
from tolmodel.formats.scaled import Scaled
from tolmodel.model import sampling
from tolmodel.model.allowances import BLOCK_BLUR, RESOLUTION
from tolmodel.model.errors.cumulants import Error, envelope
from tolmodel.model.quantized.ratios import Outcomes

# The share of the flake rate that is given to an outer scale beyond those that are followed.
OUTER_SHARE = 1 / 16
# Values drawn for each operand, and the scenarios made of them.
_VALUES, _SCENARIOS = 2**18, 2**14
_MOST_BLOCKS = 2**14
# One block in this many is an ordinary draw.
_PLAIN = 4
# The others' deviation, over the rarest score: a tenth of them then lie beyond it.
_WIDE = 0.6
# In a narrower block the other terms are too few to stand in for outcomes that were not drawn.
_NARROW = 8
# The ways in which a rate is split between two independent causes. Each takes its share of it.
_SPLITS = 6


def largest_of(source: Distribution, count: float, scores: Any) -> Array:
    """Quantiles of the largest magnitude among `count` draws, at these normal scores."""
    scores = np.asarray(scores, np.float64)
    log_below = np.where(scores > 0, np.log1p(-ndtr(-np.abs(scores))), np.log(ndtr(scores)))
    chance = -np.expm1(log_below / count)
    high = np.full_like(chance, np.abs(source.at_score([-13, 13])).max())
    low = high * 1e-30
    for _ in range(40):
        middle = np.sqrt(low) * np.sqrt(high)
        above = source.beyond(middle) > chance
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return high


def outer_maxima(
    fmt: Scaled, source: Distribution, shape: tuple[int, int], flake_rate: float, count: int
) -> Array:
    """`count` sizes, from low to high, that the largest value under one outer scale may have."""
    if fmt.scaling == "none":
        return np.zeros(1)
    sharing = math.prod(fmt.sharing(shape))
    scales = math.prod(shape) / sharing
    reach = -ndtri(flake_rate * OUTER_SHARE / scales)
    return largest_of(source, sharing, np.linspace(-reach, reach, count))


def typical_largest(
    source: Distribution, sharing: int, scales: float, rate: float, tail: Callable[[float], float]
) -> float:
    """One largest magnitude that stands for those of `scales` groups of `sharing` draws.

    An error's square is their mean square times an independent factor, which exceeds `tail(p)` with
    chance p. The result gives the same quantile at `rate`, however the rate is split between them.
    """
    scores = np.linspace(-6, sampling.REACH, 141)
    squares = largest_of(source, sharing, scores[1:]) ** 2
    unit = float(squares[len(squares) // 3]) or 1.0
    means = Outcomes(sampling.mass_between(scores), squares / unit, np.ones_like(squares))
    chances = np.geomspace(rate / _SPLITS, 1 / 4, _SPLITS)
    worst = max(means.limit(scales, p) * tail(min(rate / _SPLITS / p, 1 / 2)) for p in chances)
    return math.sqrt(unit * worst / tail(min(rate, 1 / 2)))


def draw(sources: Sequence[Distribution], width: int, rarest: float) -> tuple[Array, list[Array]]:
    """Weighted blocks of each source, which reach values as rare as `rarest`.

    In most, one value of each source is drawn far too widely. They meet in one term half of the
    time, and else fall anywhere: an outlier also coarsens its neighbours, whatever it multiplies.
    """
    count, spread = min(_VALUES // width, _MOST_BLOCKS), max(-ndtri(rarest) * _WIDE, 1.0)
    rng, wide = np.random.default_rng(0), np.arange(count // _PLAIN, count)
    scores = rng.standard_normal((len(sources), count, width))
    for dimension, one in enumerate(scores):
        places = rng.integers(width, size=len(wide)) * (wide % 2)
        one[wide, places] = spread * ndtri(sampling.even(len(wide), dimension))
    # Any place in a block could have been the widened one, so all share the weight.
    ratio = np.exp(np.minimum(scores**2 * (1 - spread**-2) / 2, 300)) / spread
    together, apart = ratio.prod(axis=0).mean(axis=-1), ratio.mean(axis=-1).prod(axis=0)
    weight = 1 / (1 + (_PLAIN - 1) * (together + apart) / 2)
    blocks = [
        source.at_score(z.clip(-sampling.REACH, sampling.REACH))
        for source, z in zip(sources, scores, strict=True)
    ]
    return weight / weight.sum(), blocks


def readings(fmt: Scaled, blocks: Array, maxima: Array) -> list[Array]:
    """The blocks as they read back, under each rule and each outer scale."""
    own = fmt.own_largest(blocks)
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
    # A block stands out by its terms, by their errors, or by errors that share a sign.
    common = np.maximum.reduce([error.sum(axis=-1) ** 2 for error in errors])
    measures = energies[0], np.maximum.reduce([common, *energies[1:]])
    size = sum(x / (weight @ x or 1.0) for x in measures)
    order = np.argsort(size)
    weight, totals, others = weight[order], terms.sum(axis=-1)[order], count - 1
    # The chance that a block stands out most, from the chance that one stands out more.
    with np.errstate(divide="ignore"):
        above = np.append(np.minimum(np.cumsum(weight[::-1])[::-1], 1), 0)
        chance = np.diff(np.expm1(count * np.log1p(-above)))
    # Half of the scenarios go where the chance is, and half evenly to the blocks from there on.
    rare = np.cumsum(chance) > 1 / _SCENARIOS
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
    cube = np.maximum(spread * deviation, 1e-300)
    skew = np.clip(third, -2 * cube, 2 * cube) / cube
    # Wilson and Hilferty's quantile of a gamma distribution, which keeps a positive sum's lower
    # tail short.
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
        bias_radius=RESOLUTION * np.abs(covered.bias), variance=2 * RESOLUTION * covered.variance
    )
    share = chance[rows] / drawn[rows]
    return share / share.sum(), totals[rows] + others * (centre + mean) + shift, covered


def _own(errors: Array) -> Error:
    """A simulated block's error, blurred so that the tail does not end with the sample.

    Its lesser terms get fresh signs about their mean, and its largest moves by a part of itself.
    """
    ranked = np.take_along_axis(errors, np.argsort(np.abs(errors), axis=-1), -1)
    lesser, largest = ranked[:, :-1], BLOCK_BLUR * np.abs(ranked[:, -1])
    wide = errors.shape[-1] >= _NARROW
    lesser = lesser - lesser.mean(axis=-1, keepdims=True) if wide else ranked
    return Error(
        bias=errors.sum(axis=-1),
        variance=np.einsum("ij,ij->i", lesser, lesser) + largest**2,
        cap=np.abs(lesser).sum(axis=-1) + 3 * largest,
    )
