"""The lowest cosine and signal-to-noise ratio of a correct quantised kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, fdtri, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, fp32
from tolmodel.formats.scaled import Scaled
from tolmodel.model import sampling
from tolmodel.model.allowances import COSINE_ULPS
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.distributions import ScenarioMixture
from tolmodel.model.quantized import blocks
from tolmodel.model.sums.comparison import Comparison, typical_size

# Values that share a scale over a longer run are simulated in blocks of this many.
WIDTH = 32
# Low, median and high: the outer scales that a simulation follows.
OUTERS = 3
_SAMPLE = 2048


def figures(noise: float) -> dict[str, float]:
    """From the largest |actual - expected|^2 / |expected|^2, which also bounds the sine squared."""
    noise = max(noise, (4 * fp32.eps) ** 2)
    cosine = math.sqrt(1 - noise) - COSINE_ULPS * fp32.eps if noise < 1 else -1.0
    return {
        "min_cosine": math.floor(cosine * 1e6) / 1e6,
        "min_snr_db": math.floor(-1000 * math.log10(noise)) / 100,
    }


def kernel_noise(comparison: Comparison) -> tuple[float, float]:
    """What the kernel's own roundings add: a relative bias, and a mean relative energy."""
    dist, error = comparison.distribution, comparison.actual.error - comparison.expected.error
    value = dist.value / dist.unit
    signal = typical_size(Error(bias=value), dist.weight) or 1.0
    steady, variance = np.abs(error.bias) + error.bias_radius, error.variance
    for cast in filter(None, (dist.actual, dist.expected)):
        step = cast.format.spacing(dist.value) / dist.unit
        # A result's place in its cell is even, or with chance `tie_chance` the worst.
        variance = variance + (step * cast.ulps) ** 2 * (1 + 2 * dist.tie_chance) / 3
    parts = Error(bias=steady), Error(variance=variance)
    bias, deviation = (typical_size(part, dist.weight) / signal for part in parts)
    return bias, deviation**2


def largest_noise(comparison: Comparison, numel: int, rate: float) -> float:
    """The relative error between two kernels on the same codes, with the casts at their worst.

    Such errors are far below a cast's, so only a small result's chance of being near zero counts.
    """
    dist = comparison.distribution
    signal = typical_size(Error(bias=dist.value / dist.unit), dist.weight) or 1.0
    # Of the rows of a result, at least the root of its size are independent.
    freedom = math.isqrt(numel)
    size = typical_size(dist.error, dist.weight) / signal / math.sqrt(fdtri(freedom, freedom, rate))
    for cast in filter(None, (dist.actual, dist.expected)):
        floor = cast.format.smallest_normal / dist.unit / signal
        size += cast.format.eps * cast.ulps * (1 + floor)
    return size**2


def with_independent(known: float, random: float, problem: Problem) -> float:
    """The most energy of a known error plus an independent one with this mean energy."""
    # Equal results repeat their error, so only tensors count as many.
    count, rate = problem.numel if problem.has_tensors else 1, problem.flake_rate / 2
    across = min(-float(ndtri(rate)) / math.sqrt(count), 1) * math.sqrt(known * random)
    return known + 2 * across + random * float(chdtri(count, rate)) / count


@dataclass(frozen=True)
class Operand:
    """A quantised matrix of independent draws, with blocks along its rows."""

    source: Distribution
    format: Scaled
    shape: tuple[int, int]
    # How many of its rows the comparison is sure to see.
    compared: int

    def readings(self, drawn: Array, flake_rate: float) -> list[Array]:
        maxima = blocks.outer_maxima(self.format, self.source, self.shape, flake_rate, OUTERS)
        return blocks.readings(self.format, drawn, maxima)

    @np.errstate(over="ignore")
    def noise(self, rate: float, floor: float = 0.0) -> tuple[float, float]:
        """Its error's energy over its own: on average, and the most at this rate.

        `floor` is further signal for each value, as a multiple of the mean square.
        """
        width = min(self.format.block or WIDTH, self.shape[1])
        count = self.compared * self.shape[1] / width
        weight, (x,) = blocks.draw([self.source], width, rate / count / width / 16)
        power = float(weight @ np.square(x).mean(axis=-1)) or 1.0
        signal = x * x / power + floor
        errors = [(reading - x) ** 2 / power for reading in self.readings(x, rate)]
        mean = max(float(weight @ error.mean(axis=-1)) for error in errors) / (1 + floor)
        weight, total, error = blocks.summed(weight, signal, errors, count)
        dist, low, high = ScenarioMixture(weight, total, error, None, None), 1e-16, 1.0
        for _ in range(14):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if dist.failure_rate(0, middle) > rate else (low, middle)
        return mean, high

    def outlier_share(self, rate: float, floor: float) -> float:
        """The share of its energy that one value holds, at most, at this rate."""
        count = self.compared * self.shape[1]
        top = float(blocks.largest_of(self.source, count, -ndtri(rate))) ** 2
        usual = self.source.at_score(ndtri(sampling.even(min(count, _SAMPLE))))
        return top / (top + (count - 1) * float(np.mean(usual**2)) * (1 + floor) or 1.0)

    def column_noise(self, rate: float) -> float:
        """The most relative error energy of one column, whose values are in different blocks."""
        rng, rows = np.random.default_rng(0), min(self.compared, WIDTH)
        x = self.source.sample((_SAMPLE, min(self.format.block or WIDTH, self.shape[1])), rng)
        picks = rng.integers(x.size, size=(_SAMPLE, rows))
        signal = np.square(x).ravel()[picks].sum(axis=1) + 1e-300
        ratios = [
            np.square(reading - x).ravel()[picks].sum(axis=1) / signal
            for reading in self.readings(x, rate)
        ]
        return float(np.quantile(ratios, 1 - rate, axis=1).max())


class ProductBlocks:
    """Weighted blocks of the terms of a product, and their errors under each rule."""

    def __init__(self, operands: Sequence[Operand], flake_rate: float, numel: int) -> None:
        self.operands, self.flake_rate, self.k = operands, flake_rate, operands[0].shape[1]
        self.width = min(max(one.format.block for one in operands) or WIDTH, self.k)
        rarest = flake_rate / numel / self.k / 16
        self.weight, drawn = blocks.draw([one.source for one in operands], self.width, rarest)
        first, second = (
            one.readings(x, flake_rate) for one, x in zip(operands, drawn, strict=True)
        )
        self.unit = math.sqrt(self.weight @ np.square(drawn[0] * drawn[1]).mean(axis=-1)) or 1.0
        self.terms = drawn[0] * drawn[1] / self.unit
        self.errors = [
            first[i % len(first)] * second[i % len(second)] / self.unit - self.terms
            for i in range(max(len(first), len(second)))
        ]
        # The share of each operand's mean square that is its mean's.
        self.offsets = [
            float((self.weight @ x.mean(axis=-1)) ** 2 / (self.weight @ (x * x).mean(axis=-1) or 1))
            for x in drawn
        ]

    def scenarios(self, unit: float) -> tuple[Array, Array, Error]:
        """Weights, exact sums and quantisation errors, for independent blocks."""
        weight, total, error = blocks.summed(
            self.weight, self.terms, self.errors, self.k / self.width
        )
        return weight, total * (self.unit / unit), error.scaled(self.unit / unit)

    def _power(self, terms: Array) -> tuple[float, float]:
        """The squared mean of a sum of k such terms, and its variance."""
        sums, count = terms.sum(axis=-1), self.k / self.width
        mean = float(self.weight @ sums)
        spread = float(self.weight @ (sums - mean) ** 2)
        # A mean within three standard errors of zero would grow with k, and is not really there.
        resolved = mean**2 > 9 * float(self.weight**2 @ (sums - mean) ** 2)
        return (count * mean) ** 2 * resolved, count * spread

    def noise(self, further: float) -> float:
        """The most that the result's error energy is of its own, at the flake rate.

        That is the mean ratio, plus `further`, plus each operand's excess at that rate, times the
        quantile of the F distribution for what a finite result makes of them.
        """
        rate, (left, right) = self.flake_rate / 4, self.offsets
        steady, varying = self._power(self.terms)
        signal = steady + varying or 1.0
        bias, variance = max(map(self._power, self.errors), key=sum)
        floor = steady / (varying + steady / self.k or 1.0) * (1 - 1 / self.k)
        noises = {one: one.noise(rate, floor) for one in set(self.operands)}
        excess = sum(max(noises[one][1] - noises[one][0], 0) for one in self.operands)
        # An outlier in one operand puts its weight on a single column of the other. The two
        # events are independent, so the column takes the root of the rate.
        for one, other in (self.operands, self.operands[::-1]):
            excess += one.outlier_share(rate, floor) * other.column_noise(math.sqrt(rate))
        noise = (bias + variance) / signal + further + excess

        m, n = (one.compared for one in self.operands)
        apart = max(1 - left * right, 1e-9)
        rows, columns = right * (1 - left) / apart, left * (1 - right) / apart
        above = _freedom(bias / (bias + variance or 1), right / 2, left / 2, m, n)
        below = _freedom(steady / signal, rows, columns, m, n)
        return noise / float(fdtri(below, above, rate))


def _freedom(steady: float, rows: float, columns: float, m: int, n: int) -> float:
    """Satterthwaite's degrees of freedom for the sum of the squares of an m by n matrix.

    The share `steady` of its energy is in its mean. Of the rest, the shares `rows` and `columns`
    are common to a row and to a column.
    """
    own = max(1 - rows - columns, 0)
    among = rows**2 / m + columns**2 / n + (1 - rows**2 - columns**2) / (m * n)
    with_mean = rows / m + columns / n + own / (m * n)
    return 1 / max((1 - steady) ** 2 * among + 2 * steady * (1 - steady) * with_mean, 1e-9)
