"""The distribution of a sum of m independent terms, far into both tails."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from tolmodel.formats import Array, Format
from tolmodel.model.sampling import REACH, even, mass_between, normal_density
from tolmodel.model.sums.terms import Terms

_SCORES = np.linspace(-REACH, REACH, 97, dtype=float)
_DRIFT = 0.03
_WEIGHTS = normal_density(_SCORES) / normal_density(_SCORES).sum()


class PartialSums:
    """Quantiles of sums of 1, 2, 4, ... terms by repeated doubling, until they are normal."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.normal = terms.normal or not terms.deviation
        self._bounds = (terms.low.min() - terms.mean, terms.high.max() - terms.mean)
        first = terms.deviation * _SCORES if self.normal else terms.at_score(_SCORES) - terms.mean
        self._centred = [first]
        self._quantiles = lru_cache(maxsize=512)(self._of_count)
        self.spread = lru_cache(maxsize=512)(self._spread)

    def at_score(self, count: int, z: Array) -> Array:
        """The quantile of a sum of `count` terms at the normal score z."""
        terms = self.terms
        if self.normal:
            return count * terms.mean + math.sqrt(count) * terms.deviation * z
        if count == 1:
            return terms.at_score(z)
        # The scores are evenly spaced, so no search is needed.
        place = (np.clip(z, -REACH, REACH) + REACH) * ((len(_SCORES) - 1) / (2 * REACH))
        cell, (start, rise) = place.astype(np.intp), self._quantiles(count)
        return start.take(cell) + (place - cell) * rise.take(cell)

    def _of_count(self, count: int) -> tuple[Array, Array]:
        """The quantiles at `_SCORES`, and the rise from each to the next."""
        level, share = divmod(math.log2(count), 1)
        below, above = self._doubled(int(level)), self._doubled(int(level) + 1)
        centred = below + (above - below) * (2 ** (share / 2) - 1) / (math.sqrt(2) - 1)
        # Clipped at the true ends, so that a sum of positive terms stays positive.
        found = count * self.terms.mean + np.clip(centred, *(count * np.array(self._bounds)))
        return found, np.diff(found, append=found[-1])

    def _spread(self, count: int) -> float:
        """Half the central 68% range: a deviation that a heavy tail does not inflate."""
        low, high = self.at_score(count, np.array([-1.0, 1.0]))
        return float(high - low) / 2

    def as_terms(self, count: int, fmt: Format, shift: float) -> Terms:
        """Sums of `count` terms, moved by `shift` and stored in `fmt`, as terms of a longer sum."""
        scores = np.linspace(-6, 6, 1025, dtype=float)
        edges = self.at_score(count, scores) + shift
        mass = mass_between(scores)
        value = edges[:-1] + even(len(mass)) * np.diff(edges)
        value = fmt.round(np.clip(value, -fmt.max, fmt.max))
        mean, deviation = count * self.terms.mean + shift, math.sqrt(count) * self.terms.deviation
        return Terms(edges[:-1], edges[1:], value, mass / mass.sum(), mean, deviation)

    def _doubled(self, level: int) -> Array:
        while len(self._centred) <= level:
            half, count = self._centred[-1], 2 ** len(self._centred)
            deviation = math.sqrt(count) * self.terms.deviation
            # Within 2% of normal at every score, a further doubling changes only the scale.
            normal = deviation * _SCORES
            if np.allclose(math.sqrt(2) * half, normal, rtol=0.02, atol=0.02 * deviation):
                self._centred.append(normal)
                continue
            lower = -_upper_tail(-half[::-1])[::-1]
            doubled = np.where(_SCORES > 0, _upper_tail(half), lower)
            # Outward from the median, so that one side's error cannot spread to the other.
            middle = len(doubled) // 2 + 1
            doubled[:middle] = np.minimum(np.sort(doubled[:middle]), doubled[middle])
            # Interpolation drifts by a percent or so each time. The mean and the variance are
            # known, but under a heavy tail they rest on a few points, so each correction is kept
            # to that share of the central range.
            left, median, right = np.interp([-1, 0, 1], _SCORES, doubled)
            stretch = deviation / math.sqrt(_WEIGHTS @ doubled**2 + 1e-300)
            doubled = median + (doubled - median) * np.clip(stretch, 1 - _DRIFT, 1 + _DRIFT)
            doubled -= np.clip(_WEIGHTS @ doubled, *(_DRIFT * (right - left) * np.array([-1, 1])))
            self._centred.append(np.clip(doubled, *(count * np.array(self._bounds))))
        return self._centred[level]


def _upper_tail(quantiles: Array) -> Array:
    """Quantiles of the sum of two copies, accurate above the median.

    P(X + Y > t) = 2 E[P(Y > max(X, t - X))], taking X as the smaller of the two.
    """
    totals = 2 * quantiles
    larger = np.maximum(quantiles, totals[:, None] - quantiles)
    survival = ndtr(-np.interp(larger, quantiles, _SCORES, right=2 * REACH))
    chance = np.clip(2 * survival @ _WEIGHTS, 1e-300, 1 - 1e-9)
    return np.interp(_SCORES, np.maximum.accumulate(-ndtri(chance)), totals)
