"""Limits on the ratio of two sums over a result's elements, such as its NMSE."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from tolmodel.formats import Array
from tolmodel.model import sampling
from tolmodel.model.errors.distributions import ScenarioMixture

# A normal error is followed at these scores.
_SCORES = np.arange(-8, 8.1, 0.5)
# The most that a symmetric unimodal error's mean size is of its deviation, over a normal one's.
_FLATTEST = math.sqrt(3 / 4) / math.sqrt(2 / math.pi)
# Outcomes are merged within this share of a binade, of the error and of the result.
_BINS = 4
# The share of the rate that goes to the rarest outcomes, which are then left out.
_RAREST = 1 / 8
# Results are cast from this many even places in their cell.
_PLACES = 8
# Results near zero are followed over this many further factors of 4.
_DEPTH = 12


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Weighted values of an element's |error|^power and |expected|^power."""

    weight: Array
    error: Array
    size: Array

    @property
    def ratio(self) -> float:
        """What the ratio of their sums tends to."""
        return float(self.weight @ self.error) / (float(self.weight @ self.size) or 1e-300)

    def limit(self, count: float, rate: float) -> float:
        """The ratio that sums over `count` independent elements exceed with at most this chance.

        It exceeds t where the sum of error - t * size is positive. Infinite if nothing bounds it.
        """
        if not (low := self.ratio):
            return 0.0
        high = 2 * low
        while self._chance(high, count, rate) > rate:
            if high > 1e24 * self.ratio:
                return math.inf
            low, high = high, high * high / self.ratio
        while high > 1.005 * low:
            middle = math.sqrt(low * high)
            low, high = (
                (middle, high) if self._chance(middle, count, rate) > rate else (low, middle)
            )
        return high

    def _chance(self, limit: float, count: float, rate: float) -> float:
        """The saddlepoint approximation (Barndorff-Nielsen's r*), within Chernoff's bound.

        Its correction is used only where it adds to the chance: the other way it fails for sums
        that a few rare outcomes decide.
        """
        x = self.error - limit * self.size
        order = np.argsort(-x)
        x, weight = x[order], self.weight[order]
        tail = np.cumsum(weight)
        if count * float(weight[x > 0].sum()) <= rate:
            return 0.0
        first = int(np.searchsorted(tail, rate * _RAREST / count))
        x, weight = x[first:] / x[first], weight[first:] / weight[first:].sum()

        if weight @ x >= 0:
            return 1.0
        low, high = 1e-12, 1e5
        for _ in range(13):
            tilt = math.sqrt(low * high)
            low, high = (tilt, high) if (weight * np.exp(tilt * (x - 1))) @ x < 0 else (low, tilt)
        tilted = weight * np.exp(tilt * (x - 1))
        total = float(tilted.sum())
        # In this form a small tilt keeps its digits.
        gain = math.log1p(weight @ np.expm1(tilt * x)) if tilt < 1 else tilt + math.log(total)
        exponent = max(-count * gain, 1e-12)
        root = math.sqrt(2 * exponent)
        wald = tilt * math.sqrt(count * float(tilted @ (x * x)) / total)
        saddle = float(ndtr(-root - math.log(min(wald / root, 1)) / root))
        return min(saddle, math.exp(-exponent)) + rate * _RAREST


def outcomes(
    dist: ScenarioMixture, power: int, tie_chance: float | None = None
) -> tuple[Outcomes, Outcomes]:
    """An element of a comparison, with its last roundings carried out; and each scenario's mean.

    The error before them is taken as normal, with its mean at the far end of its range. A result's
    place in its cell is even, or else a tie. `tie_chance` is stated for given tensors only.
    """
    if tie_chance is None:
        dist = _zeros_spread(dist)
    size = np.abs(dist.value) / dist.unit
    steady = np.abs(dist.error.bias) + dist.error.bias_radius + 0 * size
    variance = dist.error.variance * (_FLATTEST**2 if power == 1 else 1) + 0 * size
    ties = (dist.tie_chance if tie_chance is None else tie_chance) + 0 * size
    kept = np.isfinite(steady + variance) & (dist.weight > 0)
    weight, size, steady, variance, ties = (
        x[kept, None] for x in (dist.weight, size, steady, variance, ties)
    )
    casts = sorted(filter(None, (dist.actual, dist.expected)), key=lambda x: x.format.precision)
    steps = [x.format.spacing((size + steady) * dist.unit) / dist.unit for x in casts]
    alike = len(casts) == 2 and casts[0] == casts[1] and casts[0].rounding != "stochastic"
    for i, (cast, step) in enumerate(zip(casts, steps, strict=True) if not alike else ()):
        # Beyond rounding to nearest, truncation adds a bias, and a stochastic cast as much noise.
        steady = steady + step / 2 * (cast.rounding in ("truncate", "floor"))
        variance = variance + step**2 / 12 * ((cast.rounding == "stochastic") + i * (1 + 2 * ties))
    if alike:
        # An error blurs the place of a tie in its cell, and leaves the tie's larger variance.
        sharp = np.exp(-2 * np.pi**2 * variance / steps[0] ** 2)
        variance, ties = variance + ties * (1 - sharp) * steps[0] ** 2 / 6, ties * sharp

    scores = _SCORES + 0.5 * (sampling.even(len(size))[:, None] - 0.5)
    density = sampling.normal_density(scores)
    weight = weight * density / density.sum(axis=1, keepdims=True)
    error = np.abs(steady + np.sqrt(variance) * scores)
    if alike:
        whole, part = np.divmod(error / steps[0], 1)
        up = part + ties * (1 - part) * (part > 0)
        ways = [(1 - up, whole * steps[0]), (up, (whole + 1) * steps[0])]
    elif casts:
        jitter = sampling.even(len(size), 1)[:, None]
        places = [(i + jitter) / _PLACES - 0.5 for i in range(_PLACES)]
        ways = [((1 - ties) / _PLACES, np.abs(error + steps[0] * place)) for place in places]
        ways += [(ties / 2, np.abs(error + steps[0] * place)) for place in (-0.5, 0.5)]
    else:
        ways = [(1.0, error)]
    weights, errors = np.stack([weight * x for x, _ in ways]), np.stack([x for _, x in ways])
    chance = weights.sum(axis=(0, 2)) + 1e-300
    means = ((weights * errors**power).sum(axis=(0, 2)) / chance) ** (1 / power)
    return _merged(weights, errors, size, power), _merged(chance, means, size[:, 0], power)


def _zeros_spread(dist: ScenarioMixture) -> ScenarioMixture:
    """A drawn result of zero stands for all below the least other one, evenly."""
    size = np.abs(dist.value)
    zeros, others = np.flatnonzero(size == 0), np.flatnonzero(size)
    if not len(zeros) or not len(others):
        return dist
    shares = np.repeat(4.0 ** -np.arange(_DEPTH), len(zeros))
    spread = dist.only(np.concatenate([others, np.tile(zeros, _DEPTH)]))
    return replace(
        spread,
        weight=spread.weight * np.append(np.ones(len(others)), shares * 3 / 4),
        value=np.append(size[others], shares * size[others].min() / 4),
    )


def _merged(weight: Array, error: Array, size: Array, power: int) -> Outcomes:
    """Like outcomes as one, with their mean powers."""

    def bins(x: Array) -> Array:
        level = np.floor(np.log2(x / (x.max() or 1.0) + 2.0**-60) * _BINS)
        return (level + 60 * _BINS).astype(np.intp)

    key = (bins(size) * (61 * _BINS) + bins(error)).ravel()
    total, errors, sizes = (
        np.bincount(key, (weight * x).ravel()) for x in (1, error**power, size**power)
    )
    used = total > 1e-200
    return Outcomes(
        total[used] / total.sum(), errors[used] / total[used], sizes[used] / total[used]
    )
