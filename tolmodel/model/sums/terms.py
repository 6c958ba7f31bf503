"""The distribution of one term of a sum, as weighted cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from tolmodel.describe.inputs import Distribution, Normal
from tolmodel.formats import Array, Format
from tolmodel.model.sampling import REACH, even, mass_between, normal_density, stretched_scores

# An operand with no more values than this is listed value by value, which is exact.
_MOST_VALUES = 8192
_MOST_PRODUCTS = 256 * 256
# Values this many binades below the spread share one cell: with it they weigh one in a million.
_DEPTH = 20
# (cells by quantile, cells in each binade near zero), for a term and for a factor of a product.
_FINE, _COARSE = (4096, 16), (64, 1)


@dataclass(frozen=True, eq=False)
class Terms:
    """With chance `mass`, a term lies evenly in [low, high], and `value` is one that can occur.

    Where `low is high` every possible value is listed.
    """

    low: Array
    high: Array
    value: Array
    mass: Array
    mean: float
    deviation: float
    normal: bool = False

    @property
    def listed(self) -> bool:
        return self.low is self.high

    @cached_property
    def quantiles(self) -> tuple[Array, Array]:
        """Increasing normal scores, and the term at each."""
        middle = (self.low + self.high) / 2
        order = np.argsort(middle)
        mass = self.mass[order]
        below = np.cumsum(mass) - mass / 2
        above = np.cumsum(mass[::-1])[::-1] - mass / 2
        scores = np.where(below < above, ndtri(below), -ndtri(above))
        return scores, middle[order]

    def at_score(self, z: Array | float) -> Array:
        """The quantile at the standard normal score z."""
        return np.asarray(np.interp(z, *self.quantiles))

    @cached_property
    def largest(self) -> float:
        return float(np.maximum(np.abs(self.low), np.abs(self.high)).max())

    @property
    def typical(self) -> float:
        """The size of an ordinary term: about one deviation of a normal one."""
        return self.size_exceeded(1 / 3) or self.deviation

    def size_exceeded(self, chance: float) -> float:
        """The magnitude that a term exceeds with this chance."""
        sizes, chances = self._by_size
        return float(sizes[min(int(np.searchsorted(chances, chance)), len(sizes) - 1)])

    @cached_property
    def _by_size(self) -> tuple[Array, Array]:
        order = np.argsort(-np.abs(self.value))
        return np.abs(self.value[order]), np.cumsum(self.mass[order])

    def scaled(self, factor: float) -> "Terms":
        low = self.low * factor
        high = low if self.listed else self.high * factor
        mean, deviation = self.mean * factor, self.deviation * factor
        return replace(
            self, low=low, high=high, value=self.value * factor, mean=mean, deviation=deviation
        )


def operand_terms(distribution: Distribution, fmt: Format) -> Terms:
    """Draws from a distribution, rounded to a format."""
    terms = _listed(distribution, fmt, _MOST_VALUES) or _celled(distribution, fmt, *_FINE)
    resolved = terms.deviation > 2 * fmt.spacing(terms.mean)
    return replace(terms, normal=isinstance(distribution, Normal) and bool(resolved))


def product_terms(first: tuple[Distribution, Format], second: tuple[Distribution, Format]) -> Terms:
    """Exact products of two independent operands."""
    a, b = operand_terms(*first), operand_terms(*second)
    mean = a.mean * b.mean
    spreads = (a.deviation * b.deviation, a.mean * b.deviation, a.deviation * b.mean)
    deviation = float(np.hypot.reduce(spreads))
    if a.listed and b.listed and len(a.mass) * len(b.mass) <= _MOST_PRODUCTS:
        value, group = np.unique(np.outer(a.value, b.value), return_inverse=True)
        mass: Any = np.bincount(group.ravel(), np.outer(a.mass, b.mass).ravel())
        return Terms(value, value, value, mass, mean, deviation)

    factors = [(_listed(*x, 96) or _celled(*x, *_COARSE), x[1]) for x in (first, second)]
    (a, a_format), (b, b_format) = sorted(factors, key=lambda factor: not factor[0].listed)
    shape = (len(a.mass), len(b.mass))
    # Each pair of cells gets its own two values: their last bits decide which sums are exact.
    share_a, share_b = (even(shape[0] * shape[1], d).reshape(shape) for d in (0, 1))
    value = _rounded(a.low[:, None] + share_a * (a.high - a.low)[:, None], a_format)
    value *= _rounded(b.low + share_b * (b.high - b.low), b_format)
    middle = (a.low + a.high) / 2
    ends = np.outer(middle, b.low).ravel(), np.outer(middle, b.high).ravel()
    mass = np.outer(a.mass, b.mass).ravel()
    return Terms(np.minimum(*ends), np.maximum(*ends), value.ravel(), mass, mean, deviation)


def _rounded(x: Array, fmt: Format) -> Array:
    """Overflow is charged elsewhere, so here it saturates."""
    return fmt.round(np.clip(x, -fmt.max, fmt.max))


def _extent(distribution: Distribution, fmt: Format) -> tuple[float, float, float]:
    """The lowest and highest draws, and the magnitude below which draws share a cell."""
    low, left, right, high = np.clip(
        distribution.at_score([-REACH, -1, 1, REACH]), -fmt.max, fmt.max
    )
    return low, high, (right / 2 - left / 2) * 2.0**-_DEPTH


def _moments(value: Array, mass: Array) -> tuple[float, float]:
    mean = float(mass @ value)
    scale = float(np.abs(value - mean).max())
    deviation = scale * float(np.sqrt(mass @ ((value - mean) / scale) ** 2)) if scale else 0.0
    # What is left of a symmetric distribution's mean is this sum's own rounding.
    return (0.0 if abs(mean) < 1e-12 * deviation else mean), deviation


def _listed(distribution: Distribution, fmt: Format, most: int) -> Terms | None:
    low, high, small = _extent(distribution, fmt)
    first, last, inner = (int(i) for i in fmt.index(fmt.round([low, high, small])))
    inner = max(inner, 1)
    runs = [range(first, min(last, -inner) + 1), range(max(first, inner), last + 1)]
    if first < inner and last > -inner:
        runs.insert(1, range(1))
    if sum(max(run.stop - run.start, 0) for run in runs) > most:
        return None
    value = fmt.value_at(np.concatenate([np.arange(run.start, run.stop) for run in runs]))
    scores = distribution.score(value[:-1] / 2 + value[1:] / 2)
    mass = mass_between(np.concatenate([[-np.inf], scores, [np.inf]]))
    value, mass = value[mass > 0], mass[mass > 0]
    return Terms(value, value, value, mass, *_moments(value, mass))


def _celled(distribution: Distribution, fmt: Format, cells: int, per_binade: int) -> Terms:
    low, high, small = _extent(distribution, fmt)
    by_quantile = distribution.at_score(stretched_scores(np.linspace(0, 1, cells + 1, dtype=float)))
    by_binade = small * 2 ** np.arange(0, _DEPTH, 1 / per_binade)
    edges = np.unique(np.clip(np.concatenate([by_quantile, by_binade, -by_binade]), low, high))
    mass = mass_between(distribution.score(edges))
    start, end, mass = edges[:-1][mass > 0], edges[1:][mass > 0], mass[mass > 0]
    value = _rounded(start + even(len(mass)) * (end - start), fmt)
    z = np.linspace(-REACH, REACH, 185, dtype=float)
    weight = normal_density(z) / normal_density(z).sum()
    moments = _moments(np.clip(distribution.at_score(z), low, high), weight)
    return Terms(start, end, value, mass / mass.sum(), *moments)


def alignment(operands: Sequence[Terms], formats: Sequence[Format]) -> Terms:
    """2^(exponent(a) + exponent(b)) for independent operands, as a matrix unit sees a product.

    A subnormal counts with its format's least exponent, and a zero not at all.
    """
    value, mass = np.ones(1), np.ones(1)
    for terms, fmt in zip(operands, formats, strict=True):
        own, group = np.unique(fmt.spacing(terms.value) * (terms.value != 0), return_inverse=True)
        value = np.outer(value, own / fmt.eps).ravel()
        mass = np.outer(mass, np.bincount(group, terms.mass)).ravel()
    return Terms(value, value, value, mass, 0.0, 0.0)
