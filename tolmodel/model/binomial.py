"""The mean of n stochastic roundings: a binomial count of the draws that went up."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, ndtr

from tolmodel.formats import Array
from tolmodel.model.casting import ASSERTION_MARGIN
from tolmodel.model.cells import Cells

# With this many draws on each side of the threshold, the saddlepoint formula is within 1e-4 of the
# exact tail (the tests compare it with mpmath), and unlike betainc its cost does not grow with n.
_SADDLEPOINT_FROM = 100
# A piece that spans this many thresholds feels the average of the binomial's steps.
_SMOOTH_FROM = 32
# The worst position is sought among this many. The error is smooth in q: none is 1e-5 worse.
_POSITIONS = 512
_POSITION_MARGIN = 1 + 1e-5


def binomial_tail(k: ArrayLike, n: int, p: ArrayLike) -> Array:
    """P(Binomial(n, p) >= k), which is the beta integral I_p(k, n + 1 - k) and so takes any real k.

    Large counts use Barndorff-Nielsen's saddlepoint formula for that integral.
    """
    k, p = np.broadcast_arrays(np.asarray(k, np.float64), np.asarray(p, np.float64))
    total = n + 1.0
    tail = np.where(k <= 0, 1.0, 0.0)
    large = (np.minimum(k, total - k) >= _SADDLEPOINT_FROM) & (p > 1e-15) & (p < 1 - 1e-15)
    small = ~large & (k > 0) & (k < total)
    tail[small] = betainc(k[small], total - k[small], p[small])

    x, p = k[large] / total, p[large]
    gap, variance = x - p, x * (1 - x)
    divergence = x * np.log1p(gap / p) + (1 - x) * np.log1p(-gap / (1 - p))
    u = gap * np.sqrt(total / variance)
    w = np.copysign(np.sqrt(2 * total * np.abs(divergence)), gap)
    with np.errstate(divide="ignore", invalid="ignore"):
        # At the centre the correction is 0 / 0; this is its limit.
        centre = (2 * x - 1) / (3 * np.sqrt(total * variance))
        tail[large] = ndtr(-w - np.where(np.abs(u) < 0.02, centre, np.log(u / w) / w))
    return tail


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
    low, high = -1, n
    while high - low > 1:
        middle = (low + high) // 2
        likely = binomial_tail([n + middle + 1], 2 * n, 0.5)[0] > rate / 2
        low, high = (middle, high) if likely else (low, middle)
    return high / n


@dataclass(frozen=True, eq=False)
class DrawsLaw:
    """A mean of n draws against its input: the error is step * (Binomial(n, p) / n - q).

    `expected` is the least that |expected| can be.
    In steps: p is within `doubt` of q; the sum's roundings move the mean one way by up to `shift`;
    last casts move it either way by up to `spread`; the error is never above `cap`.
    With `paired` the reference is another such mean. The difference of the counts, plus n, adds 2n
    trials whose chances average 1/2, and no such sum has a heavier tail than Binomial(2n, 1/2)
    (Hoeffding, 1956).
    Entries that add less than `negligible` in all are bounded and not evaluated.
    """

    cells: Cells
    n: int
    expected: Array
    doubt: Array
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
            room = n * (allowed - self.shift - self.doubt)
            chances = np.minimum(2 * binomial_tail(n + np.floor(room) + 1, 2 * n, 0.5), 1)
            # A value on the grid draws the same every time.
            chances = np.where(cells.high > 0, chances, room < 0)
            return min(float(cells.weight @ chances) + cells.lost, 1.0)

        # Bernstein's inequality picks out the entries that matter.
        room = np.maximum(allowed - self._offset, 0)
        exponent = np.minimum(n * room * room / (2 * self._variance + room / 1.5 + 1e-300), 700)
        bound = np.where(room < 1, 2 * cells.weight * np.exp(-exponent), 0.0)
        active = bound > self.negligible / len(bound)
        q, doubt, shift, width = self._entries[:, active]
        allowed, p = allowed[active], q + doubt
        # Upward and downward at once: the count of draws that went down is binomial too.
        chances = _exceeds(
            n * np.stack([q + allowed - shift, 1 - q + allowed + shift]),
            n,
            np.stack([p, 1 - p]),
            n * width * (1 + min(rtol, 1)),
        )
        rate = cells.weight[active] @ np.minimum(chances.sum(axis=0), 1) + bound[~active].sum()
        return min(float(rate) + cells.lost, 1.0)

    @cached_property
    def _entries(self) -> Array:
        """Mirrored so that q <= 1/2: the upper tail is then the heavier, and biases point there."""
        q = np.minimum(self.cells.position, 1 - self.cells.position)
        return np.stack([q, self.doubt, self.shift, self.cells.high - self.cells.low])

    @cached_property
    def _offset(self) -> Array:
        """The biases, and half the stretch over which `_exceeds` moves its threshold."""
        _, doubt, shift, width = self._entries
        return doubt + shift + np.minimum(2 * width, 1 / self.n)

    @cached_property
    def _variance(self) -> Array:
        q, doubt, _, width = self._entries
        nearest = np.minimum(q + doubt + np.minimum(width, 1 / self.n), 0.5)
        return nearest * (1 - nearest)


def _exceeds(threshold: Array, n: int, p: Array, sweep: Any) -> Array:
    """P(Binomial(n, p) > threshold), averaged as the threshold and n p move together by `sweep`.

    The binomial's steps repeat with period 1, so one period is enough. It is cut where the
    threshold passes a whole number: no step is smoothed over, and a hard bound stays hard.
    """
    smooth = sweep >= _SMOOTH_FROM
    if smooth.all():
        return binomial_tail(threshold + 0.5, n, p)
    window = np.where(smooth, 0, np.minimum(sweep, 1))
    start = threshold - window / 2
    k = np.floor(start) + 1
    before = np.minimum(k - start, window)
    share = np.where(window > 0, before / np.where(window > 0, window, 1), 1)
    first = np.clip(p + (before - window) / (2 * n), 0, 1)
    chances = share * binomial_tail(np.where(smooth, threshold + 0.5, k), n, first)
    cut = share < 1
    second = np.clip(p + before / (2 * n), 0, 1)
    chances[cut] += (1 - share[cut]) * binomial_tail(k[cut] + 1, n, second[cut])
    return chances
