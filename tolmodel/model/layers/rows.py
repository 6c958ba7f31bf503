"""Rows of inputs: the test's own, or scenarios that stand for rows drawn from a distribution.

A drawn row is held as some of its order statistics, each counting for its neighbours, so its cost
grows with log n. They are sums of exponential spacings (Renyi). Rows with outliers, near ties or
hardly any spread err most: they are drawn far more often than they occur, and weighted back.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array, Format
from tolmodel.model.sampling import REACH
from tolmodel.model.sums.terms import Terms, operand_terms

SCENARIOS = 1536
# Ranks are listed one by one from each end, and then grow by this factor.
_GROWTH = 1.4
# One scenario in this many is drawn as it occurs, which keeps every weight below that number.
_PLAIN_PERIOD = 3
# All values of a row are close together too rarely to matter beyond this length.
_SHORT = 24
# Rows near zero: from this chance on, as plain rows reach no further, in steps of one binade.
_RARE, _SHRINKS, _ROWS_EACH = 0.01, 20, 32


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of n values, of which each column of `x` stands for `count`.

    `weight` is each row's chance or count. `distribution` is that of one value, and None for given
    rows.
    A row's values are `stretch` times those of the distribution, plus `centre`.
    """

    x: Array
    n: int
    count: Any = 1.0
    weight: Any = 1.0
    distribution: Terms | None = None
    stretch: Any = 1.0
    centre: Any = 0.0

    def sum(self, terms: Array) -> Array:
        counted = terms if self.distribution is None else terms * self.count
        return counted.sum(axis=-1, keepdims=True)


def drawn_rows(distribution: Distribution, fmt: Format, n: int, *, near_zero: bool) -> Rows:
    """Weighted scenarios for a row of n independent values.

    `near_zero` adds rows whose values are all so small that their squares may underflow.
    """
    scores, count, weight = ranked_scores(n)
    if near_zero and n <= _SHORT:
        small, chance = _scores_around(float(ndtr(distribution.score(0.0))), n)
        scores, weight = np.vstack([scores, small]), np.vstack([weight, chance])
    x = fmt.round(np.clip(distribution.at_score(scores), -fmt.max, fmt.max))
    return Rows(x, n, count, weight, operand_terms(distribution, fmt))


@lru_cache(maxsize=32)
def ranked_scores(n: int, low_tail: bool = True) -> tuple[Array, Array, Array]:
    """Decreasing normal scores for rows of n, each column's count, and each row's chance."""
    upper = _ranks(n, _GROWTH)
    ranks = np.union1d(upper, n + 1 - (upper if low_tail else _ranks(n, _GROWTH**6)))
    count = np.diff(np.concatenate([[0.5], (ranks[:-1] + ranks[1:]) / 2, [n + 0.5]]))
    shapes = np.diff(ranks, prepend=0, append=n + 1)

    scales = _proposals(shapes, n, low_tail)
    rows = np.arange(SCENARIOS)
    chosen = np.where(rows % _PLAIN_PERIOD, 1 + rows // _PLAIN_PERIOD % (len(scales) - 1), 0)
    gaps = np.random.default_rng(n).gamma(shapes, size=(SCENARIOS, len(shapes))) * scales[chosen]
    ratios = gaps @ (1 - 1 / scales).T - np.log(scales) @ shapes
    weight = np.exp(-logsumexp(ratios, axis=1, b=np.bincount(chosen), keepdims=True))

    above, below = np.cumsum(gaps, axis=1), np.cumsum(gaps[:, ::-1], axis=1)[:, ::-1]
    nearer = np.minimum(above[:, :-1], below[:, 1:]) / above[:, -1:]
    scores = np.maximum(ndtri(nearer), -REACH) * np.where(above[:, :-1] < below[:, 1:], -1, 1)
    return scores, count, weight / weight.sum()


def _scores_around(quantile: float, n: int) -> tuple[Array, Array]:
    """Decreasing scores for rows that lie ever closer around a quantile, and their chances."""
    width = np.repeat(_RARE ** (1 / n) / 2.0 ** np.arange(_SHRINKS), _ROWS_EACH)[:, None]
    places = np.sort(np.random.default_rng(n).random((len(width), n)))[:, ::-1]
    scores = ndtri(quantile + width * (places - quantile))
    return np.clip(scores, -REACH, REACH), width**n / _ROWS_EACH


def _ranks(n: int, growth: float) -> Array:
    middle = (n + 1) // 2
    if n <= _SHORT:
        return np.arange(1, middle + 1, dtype=float)
    steps = math.ceil(math.log(middle) / math.log(growth))
    return np.union1d(np.round(np.geomspace(1, middle, steps + 1)), [1, 2])


def _proposals(shapes: Array, n: int, low_tail: bool) -> Array:
    """For each way to draw a row, the factor on each spacing. The first way changes nothing."""
    # Some spacings, the decades that their joint chance is followed down, and the step there.
    ways = [(slice(0, 1), 24, 1.5), (slice(0, 2), 20, 2), (slice(0, 3), 18, 3)]
    ways.append((slice(1, 2), 12, 1))
    if low_tail:
        ways.append((slice(-1, None), 21, 3))
    if 2 < n <= _SHORT:
        ways += [(slice(1, -1), 20, 2), (slice(0, -1), 18, 3), (slice(1, None), 18, 3)]
    scales: list[Array] = [np.ones(len(shapes))]
    for spacings, decades, step in ways:
        for decade in np.arange(step, decades + step, step):
            scales.append(np.ones(len(shapes)))
            scales[-1][spacings] = 10 ** (-decade / shapes[spacings].sum())
    # A maximum that is unusually low.
    for factor in (4, 16):
        scales.append(np.concatenate([[factor], np.ones(len(shapes) - 1)]))
    return np.array(scales)
