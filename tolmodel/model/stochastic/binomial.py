"""The mean of n stochastic roundings: a binomial count of the draws that went up."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, ndtr

from tolmodel.formats import Array
from tolmodel.model.numerics import least_count
from tolmodel.model.stochastic.casting import ASSERTION_MARGIN
from tolmodel.model.stochastic.grid_positions import Cells

# With this many draws on each side of the threshold, the saddlepoint formula is within 1e-4 of the
# exact tail (the tests compare it with mpmath), and unlike betainc its cost does not grow with n.
_SADDLEPOINT_FROM = 100
# A piece that spans this many thresholds feels the average of the binomial's steps.
_SMOOTH_FROM = 32
# Gauss's two-point rule on [0, 1].
_GAUSS_NODES = 0.5 + np.array([[-0.5], [0.5]]) / math.sqrt(3)
# The worst position is sought among this many. The error is smooth in q: none is 1e-5 worse.
_POSITIONS = 512
_POSITION_MARGIN = 1 + 1e-5


def binomial_tail(k: ArrayLike, n: int, p: ArrayLike) -> Array:
    """P(Binomial(n, p) >= k), which is the beta integral I_p(k, n + 1 - k) and so takes any real k.

    Large counts use Barndorff-Nielsen's saddlepoint formula for that integral.
    """
    k, p = np.broadcast_arrays(np.asarray(k, np.float64), np.asarray(p, np.float64))
    total = n + 1.0
    large = (np.minimum(k, total - k) >= _SADDLEPOINT_FROM) & (p > 1e-15) & (p < 1 - 1e-15)
    if large.all():
        return _saddlepoint(k / total, total, p)
    tail = np.where(k <= 0, 1.0, 0.0)
    small = ~large & (k > 0) & (k < total)
    tail[small] = betainc(k[small], total - k[small], p[small])
    tail[large] = _saddlepoint(k[large] / total, total, p[large])
    return tail


def _saddlepoint(x: Array, total: float, p: Array) -> Array:
    gap, rest = x - p, 1 - x
    divergence = x * np.log1p(gap / p) + rest * np.log1p(gap / (p - 1))
    scale = np.sqrt(total * x * rest)
    u = total * gap / scale
    w = np.copysign(np.sqrt(2 * total * np.abs(divergence)), gap)
    with np.errstate(divide="ignore", invalid="ignore"):
        correction = np.log(u / w) / w
    if (central := np.abs(u) < 0.02).any():
        # There the correction is 0 / 0; this is its limit.
        correction = np.where(central, (x - rest) / (3 * scale), correction)
    return ndtr(-w - correction)


def worst_errors(n: int, rate: float) -> tuple[Array, Array]:
    """Positions q, and at each the error k/n - q that is reached with chance `rate` / 2.

    The quantile of the error is a sawtooth in q, and these are its peaks. Errors downward mirror
    them, at a larger value in the same cell.
    """
    k = np.unique(np.ceil(np.linspace(0, n, _POSITIONS + 1)[1:]))
    # Hoeffding's inequality brackets the error.
    low, high = np.zeros_like(k), np.minimum(k / n, math.sqrt(math.log(2 / rate) / (2 * n)))
    for _ in range(16):
        middle = (low + high) / 2
        likely = binomial_tail(k, n, k / n - middle) > rate / 2
        low, high = np.where(likely, middle, low), np.where(likely, high, middle)
    return k / n - high, high * (_POSITION_MARGIN if n > _POSITIONS else 1)


def worst_difference(n: int, rate: float) -> float:
    """The difference of two such means that is exceeded with chance at most `rate`, for any q."""
    return least_count(lambda k: binomial_tail([n + k + 1], 2 * n, 0.5)[0] <= rate / 2) / n


@dataclass(frozen=True, eq=False)
class MeanOfDraws:
    """A mean of n draws against its input: the error is step * (Binomial(n, p) / n - q).

    `expected` is the least that |expected| can be.
    In steps: p is within `bias_radius` of q; the sum's roundings move the mean one way by up to
    `shift`; last casts move it either way by up to `spread`; the error is never above `cap`.
    With `paired` the reference is another such mean. The difference of the counts, plus n, adds 2n
    trials whose chances average 1/2, and no such sum has a heavier tail than Binomial(2n, 1/2)
    (Hoeffding, 1956).
    Entries that add less than `negligible` in all are bounded and not evaluated.
    """

    cells: Cells
    n: int
    expected: Array
    bias_radius: Array
    shift: Array
    spread: Array
    cap: float = math.inf
    paired: bool = False
    negligible: float = 0.0

    @cached_property
    def mean_magnitude(self) -> float:
        return self.cells.mean(self.cells.magnitude)

    @cached_property
    def deviation(self) -> float:
        """The draws' standard deviation, pooled over the inputs."""
        cells = self.cells
        q, width = cells.position, cells.high - cells.low
        variance = np.square(cells.step) * (q * (1 - q) - width * width / 12)
        return math.sqrt(cells.mean(variance) * (1 + self.paired) / self.n)

    def failure_rate(self, atol: float, rtol: float) -> float:
        cells, n = self.cells, self.n
        with np.errstate(over="ignore"):
            allowed = np.minimum((atol + rtol * self.expected) / cells.step, 1e100)
        allowed = np.where(allowed >= self.cap, 1e100, allowed / ASSERTION_MARGIN) - self.spread
        if self.paired:
            room = n * (allowed - self.shift - self.bias_radius)
            chances = np.minimum(2 * binomial_tail(n + np.floor(room) + 1, 2 * n, 0.5), 1)
            # A value on the grid draws the same every time.
            chances = np.where(cells.high > 0, chances, room < 0)
            return min(float(cells.weight @ chances) + cells.lost, 1.0)

        # Bernstein's inequality picks out the entries that matter.
        room = np.maximum(allowed - self._offset, 0)
        exponent = np.minimum(n * room * room / (2 * self._variance + room / 1.5 + 1e-300), 200)
        bound = np.where(room < 1, 2 * cells.weight * np.exp(-exponent), 0.0)
        light = bound <= self.negligible / len(bound)
        active = np.flatnonzero(~light)
        q, radius, shift, width = self._entries.take(active, axis=1)
        allowed, p = allowed[active], q + radius
        # Upward and downward at once: the count of draws that went down is binomial too.
        chances = _exceeds(
            n * np.stack([q + allowed - shift, 1 - q + allowed + shift]),
            n,
            np.stack([p, 1 - p]),
            width,
            n * (1 + min(rtol, 1)),
        )
        rate = cells.weight[active] @ np.minimum(chances.sum(axis=0), 1) + bound @ light
        return min(float(rate) + cells.lost, 1.0)

    @cached_property
    def _entries(self) -> Array:
        """Mirrored so that q <= 1/2: the upper tail is then the heavier, and biases point there."""
        q = np.minimum(self.cells.position, 1 - self.cells.position)
        return np.stack([q, self.bias_radius, self.shift, self.cells.high - self.cells.low])

    @cached_property
    def _offset(self) -> Array:
        """The biases, and half the stretch over which `_exceeds` moves its threshold."""
        _, radius, shift, width = self._entries
        return radius + shift + np.minimum(2 * width, 1 / self.n)

    @cached_property
    def _variance(self) -> Array:
        q, radius, _, width = self._entries
        nearest = np.minimum(q + radius + np.minimum(width, 1 / self.n), 0.5)
        return nearest * (1 - nearest)


def _exceeds(threshold: Array, n: int, p: Array, width: Array, slope: float) -> Array:
    """P(Binomial(n, p) > threshold), averaged over `width` of p; the threshold moves at `slope`.

    The binomial's steps repeat with period 1, so one period is enough. It is cut where the
    threshold passes a whole number: no step is smoothed over, and a hard bound stays hard.
    """
    smooth = slope * width >= _SMOOTH_FROM
    if smooth.all():
        return binomial_tail(threshold + 0.5, n, p)
    window = np.broadcast_to(np.where(smooth, 0, np.minimum(slope * width, 1)), p.shape)
    start = threshold - window / 2
    k = np.where(smooth, threshold + 0.5, np.floor(start) + 1)
    chances = np.zeros_like(p)
    chances[window == 0] = binomial_tail(k[window == 0], n, p[window == 0])
    cut = np.minimum(k - start, window)
    for count, begin, length in ((k, 0, cut), (k + 1, cut, window - cut)):
        at = length > 0
        offsets = (begin - window / 2)[at] + length[at] * _GAUSS_NODES
        tails = binomial_tail(count[at], n, np.clip(p[at] + offsets / slope, 0, 1))
        chances[at] += tails.mean(axis=0) * length[at] / window[at]
    return chances
