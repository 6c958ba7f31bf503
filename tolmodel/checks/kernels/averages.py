"""The bias, gain and RMS of scaled errors, over a whole output and over each slice of it.

A score is an element's error over its own scale. Elements do not err independently, so each limit
has four parts:

- what the simulated runs show for that very average, such as a row statistic's shared rounding;
- equal results, which may be copies of one another and then err as one;
- a share that all elements may have in common, as a function's approximation error is;
- the average of a correct result that is at hand, for rounding that is not random at all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from tolmodel.checks.averages import FEWEST
from tolmodel.formats import Array
from tolmodel.model.allowances import AVERAGES_MARGIN

Axes = tuple[int, ...]
_STATISTICS = ("bias", "gain", "RMS")


@dataclass(frozen=True)
class Finding:
    """The worst of one test: its share of the limit, and where. None stands for a whole axis."""

    test: str
    used: float
    where: tuple[int | None, ...]


@dataclass(frozen=True)
class Scaled:
    """One output in units of each element's scale. An element that is left out is zero in all.

    `signal` is the true value, `cast` the variance of the last rounding, and `radius` what turned
    decisions may add. `runs` are simulated errors before that rounding, and `known` the errors of
    correct results. Elements with the same `copies` may be copies. No average relies on more than
    `most_independent` elements.
    """

    active: Any
    signal: Array
    cast: Array
    radius: Array
    runs: Sequence[Any]
    known: Sequence[Array]
    copies: Any
    most_independent: int


@dataclass(frozen=True)
class _Linear:
    """|sum(pattern * score)| <= fixed + hypot(simulated, shared * the scores' RMS, at most 1)."""

    fixed: Array
    simulated: Array
    shared: Array
    energy: Array


@dataclass(frozen=True)
class _Slices:
    axes: Axes
    count: Array
    linear: tuple[_Linear, _Linear]
    rms: Array


class Averages:
    """Limits that a correct kernel exceeds, anywhere, with chance at most `rate`."""

    def __init__(self, scaled: Scaled, rate: float) -> None:
        self._patterns = scaled.active, scaled.signal
        ways = _slicings(scaled.signal.shape)
        self._slices = [_limits(scaled, axes, rate / len(ways)) for axes in ways]

    def judge(self, scores: Array) -> tuple[list[Finding], tuple[float, float]]:
        """The worst of each test; and the least gains, up and down, that exceed a limit."""
        found, up, down = [], math.inf, math.inf
        terms = [pattern * scores for pattern in self._patterns]
        squares = [np.square(x) for x in terms]
        for one in self._slices:
            shares = []
            for term, square, linear in zip(terms, squares, one.linear, strict=True):
                total, size = _sum(term, one.axes), _sum(square, one.axes) / linear.energy
                shared = linear.shared * np.sqrt(np.minimum(size, 1))
                shares.append(np.abs(total) / (linear.fixed + np.hypot(linear.simulated, shared)))
            widest = linear.fixed + np.hypot(linear.simulated, linear.shared)
            up = min(up, np.fmin.reduce((widest - total) / linear.energy, None, initial=np.inf))
            down = min(down, np.fmin.reduce((widest + total) / linear.energy, None, initial=np.inf))
            shares.append(np.sqrt(_sum(squares[0], one.axes) / one.count) / one.rms)
            for test, share in zip(_STATISTICS, map(np.nan_to_num, shares), strict=True):
                place = np.unravel_index(share.argmax(), share.shape)
                where = tuple(None if i in one.axes else int(x) for i, x in enumerate(place))
                found.append(Finding(test, float(share.max()), where))
        return found, (float(up), float(down))


def _slicings(shape: tuple[int, ...]) -> list[Axes]:
    """The axes to average over: all, all but one, and the last alone."""
    long = tuple(i for i, n in enumerate(shape) if n > 1)
    ways = [long, *(tuple(j for j in long if j != i) for i in long), long[-1:]]
    return [x for x in dict.fromkeys(ways) if math.prod(shape[i] for i in x) >= FEWEST]


def _sum(x: Any, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


def _limits(scaled: Scaled, axes: Axes, rate: float) -> _Slices:
    count = _sum(scaled.active, axes).astype(np.float64)
    rate /= len(_STATISTICS) * count.size
    runs = len(scaled.runs)
    # Hoeffding's bound for a sum of symmetric terms, and Student's for a sampled deviation.
    hoeffding = math.sqrt(2 * math.log(4 / rate))
    student = -stdtrit(runs, rate / 4) if runs else 0.0
    # Scales from these same runs make them look smaller than a fresh one.
    fresh = runs / (runs - 2) if runs else 1.0
    line = np.arange(count.size).reshape(count.shape)
    groups, group = np.unique((line << 32) + scaled.copies, return_inverse=True)

    def as_copies(weights: Any) -> Any:
        totals = np.bincount(group.ravel(), weights.ravel())
        return np.bincount(groups >> 32, totals * totals, count.size).reshape(count.shape)

    def mean_square(sums: Iterator[Array]) -> Array:
        return sum((np.square(x, dtype=np.float64) for x in sums), 0 * count) / max(runs, 1)

    linear = []
    for pattern in (scaled.active, scaled.signal):
        size, short = np.abs(pattern), pattern.astype(np.float32)
        variance = mean_square(_sum(short * run, axes) for run in scaled.runs) * fresh
        shared = as_copies(size) + np.square(_sum(size, axes)) / scaled.most_independent
        known = np.max([np.abs(_sum(pattern * x, axes)) for x in scaled.known], axis=0)
        fixed = known + _sum(size * scaled.radius, axes)
        energy = _sum(np.square(size, dtype=np.float64), axes)
        linear.append(
            _Linear(fixed, student * np.sqrt(variance), hoeffding * np.sqrt(shared), energy)
        )

    # Laurent and Massart's bound on a sum of squares, from the covariance's trace and its Frobenius
    # norm, which also bounds its largest eigenvalue. Two runs' inner product estimates that norm.
    pairs = zip(scaled.runs, [*scaled.runs[1:], *scaled.runs[:1]], strict=True)
    norm = np.sqrt(mean_square(_sum(a * b, axes) for a, b in pairs) + as_copies(scaled.active))
    reach = max(student, hoeffding)
    trace = fresh * (count - _sum(scaled.cast, axes)) + _sum(scaled.cast, axes)
    rms = AVERAGES_MARGIN * np.sqrt((trace + norm * reach * (math.sqrt(2) + reach)) / count)
    known = np.max([np.sqrt(_sum(np.square(x), axes) / count) for x in scaled.known], axis=0)
    rms += np.maximum(known - 1, 0) + np.sqrt(_sum(np.square(scaled.radius), axes) / count)
    return _Slices(axes, count, (linear[0], linear[1]), rms)
