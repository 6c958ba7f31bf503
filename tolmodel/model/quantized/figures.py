"""Limits on a whole result: its NMSE, mean error, cosine and signal-to-noise ratio."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtri, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array, fp32
from tolmodel.model import sampling
from tolmodel.model.allowances import COSINE_ULPS
from tolmodel.model.errors.distributions import ScenarioMixture
from tolmodel.model.quantized.ratios import outcomes

RATIOS = ("max_nmse", "max_mean_error")
ALL = ("min_cosine", "min_snr_db", *RATIOS)
# The most sum(error^2) / sum(expected^2), and the most sum(|error|) / sum(|expected|).
Limits = tuple[float, float]


class Figures(Mapping[str, float]):
    """The named figures, worked out when one is first read: they cost more than the pair."""

    def __init__(self, names: Sequence[str], limits: Callable[[], Limits], **known: float) -> None:
        self._names, self._limits, self._known = (*known, *names), limits, known

    @cached_property
    def _values(self) -> dict[str, float]:
        with np.errstate(all="ignore"):
            return figures(*self._limits())

    def __getitem__(self, name: str) -> float:
        if name not in self._names:
            raise KeyError(name)
        return self._known[name] if name in self._known else self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def figures(nmse: float, mean_error: float) -> dict[str, float]:
    """Each rounded the safe way. The NMSE also bounds the square of the sine."""
    # A test works these two out from float32 norms.
    noise = max(nmse, (4 * fp32.eps) ** 2)
    cosine = math.sqrt(1 - noise) - COSINE_ULPS * fp32.eps if noise < 1 else -1.0
    return {
        "min_cosine": math.floor(cosine * 1e6) / 1e6,
        "min_snr_db": float(np.floor(-1000 * math.log10(noise))) / 100,
        "max_nmse": _rounded_up(nmse),
        "max_mean_error": _rounded_up(mean_error),
    }


def _rounded_up(x: float) -> float:
    if not 0 < x < math.inf:
        return x
    exponent = math.floor(math.log10(x)) - 2
    return float(f"{math.floor(x / 10.0**exponent) + 1}e{exponent}")


@dataclass(frozen=True)
class Factor:
    """One operand of a product, as far as it ties the results to one another.

    `rows` of it are compared, `offset` is its mean's share of its mean square, and `kurtosis` its
    mean fourth power over the square of that.
    """

    rows: float
    offset: float
    kurtosis: float

    @classmethod
    def of(cls, rows: float, values: Array, weight: Array | None = None) -> "Factor":
        x = values / (np.abs(values).max() or 1.0)
        m1, m2, m4 = (float(np.average(x**p, weights=weight)) for p in (1, 2, 4))
        return cls(rows, m1 * m1 / m2, m4 / m2 / m2) if m2 else cls(rows, 1.0, 1.0)

    @classmethod
    def drawn(cls, rows: float, source: Distribution) -> "Factor":
        z = np.linspace(-sampling.REACH, sampling.REACH, 93)
        return cls.of(rows, source.at_score(z), sampling.normal_density(z))


def _common(factors: Sequence[Factor], shares: Sequence[float]) -> float:
    """The variance that shared rows add to a mean over the results, in that of one result.

    A row of each factor explains its entry of `shares` of the variance of the results that use it.
    """
    pairs = zip(factors, factors[::-1], shares, strict=True)
    return sum(min(share, 1) / one.rows * (1 - 1 / other.rows) for one, other, share in pairs)


def independent(factors: Sequence[Factor], numel: float, k: float = math.inf) -> float:
    """What the results are worth as independent ones, where the errors are the operands' own.

    A row's errors then reach all its results alike through the other factor's mean. Their energy
    varies with the row, by as much as that of 2 k / kurtosis normal errors does.
    """
    shares = [b.offset + a.kurtosis / (2 * k) for a, b in (factors, factors[::-1])]
    return max(1 / (1 / numel + _common(factors, shares)), 1)


def of_roundings(
    dist: ScenarioMixture, factors: Sequence[Factor], numel: int, k: int, rate: float
) -> Limits:
    """For drawn operands that both sides read alike, so that each result errs by itself.

    The results of one row still share its mean and its norm, and with those their binade. That
    moves the ratio at second order only, as errors grow with results: the shares enter squared.
    """
    shares = [
        b.offset**2 + ((a.kurtosis - 1) / max(a.kurtosis * b.kurtosis + 2 * k - 3, 1)) ** 2
        for a, b in (factors, factors[::-1])
    ]
    common, limits = _common(factors, shares), []
    for power in (2, 1):
        each, means = outcomes(dist, power)
        shift = (
            means.limit(max(1 / common, 1), rate / 2) / means.ratio if common * means.ratio else 1
        )
        limits.append(each.limit(numel, rate / (1 + bool(common))) * shift)
    return limits[0], limits[1]


def of_independent(
    dist: ScenarioMixture, count: float, rate: float, tie_chance: float | None = None
) -> Limits:
    """For results that are worth `count` independent ones. Given tensors state `tie_chance`."""
    nmse, mean_error = (outcomes(dist, p, tie_chance)[0].limit(count, rate) for p in (2, 1))
    return nmse, mean_error


def with_shared_error(dist: ScenarioMixture, numel: int, rows: int, rate: float) -> Limits:
    """Where one normal error may serve all the results of each of so many `rows`."""
    freedom = min(rows, numel)
    further = float(fdtri(numel, numel, rate) / fdtri(numel, freedom, rate))
    nmse, mean_error = of_independent(dist, numel, rate)
    # The size of one error is its root mean square; that of many is sqrt(2 / pi) of it.
    flat = min(1 + 1 / freedom, math.sqrt(math.pi / 2))
    return nmse * further, mean_error * math.sqrt(further) * flat


def mean_error_at(dist: ScenarioMixture, level: float, count: float, rate: float) -> float:
    """The most mean error of errors shaped as in `dist`, but whose NMSE tends to `level`."""
    ratio = outcomes(dist, 2)[0].ratio
    return outcomes(dist, 1)[0].limit(count, rate) * math.sqrt(level / ratio) if ratio else 0.0


def tie_share(results: Array, step: Array, population: int, rate: float) -> float:
    """The share of known results to take as ties, so that casts of the rest may count as even.

    It covers those next to a tie, and any excess of the cast's mean square over step^2 / 12.
    """
    place = np.abs(results / step - np.rint(results / step))
    near = float(np.mean(place > 0.5 - 2.0**-12))
    square = float(np.average(place**2, weights=(step / step.max()) ** 2))
    # Ties that a sample of the results could have missed.
    missed = float(ndtri(rate)) ** 2 / 2 / results.size * (results.size < population)
    return min(max(near, 6 * square - 1 / 2) + missed, 1.0)
