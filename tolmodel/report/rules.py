"""The same promise under the rule `|actual - expected| <= max(atol, rtol * |expected|)`."""

import math
from dataclasses import dataclass

import numpy as np

from tolmodel import ops
from tolmodel.errors import usual_errstate
from tolmodel.model.allowances import ATOL_SURCHARGE
from tolmodel.model.errors.distributions import ScenarioMixture
from tolmodel.model.fit import PRECISION, comparison_margin, round_up, rtol_floor, smallest_atol
from tolmodel.report.solution import Pair, Solution

# rtol is tried at this many distances above its floor, evenly in their logarithm.
_TRIES = 24


@dataclass(frozen=True)
class LargerOf(Pair):
    """A pair for `|actual - expected| <= max(atol, rtol * |expected|)`. Unpacks as a Tolerance."""

    atol: float
    rtol: float


@usual_errstate()
def larger_of(tol: Solution) -> LargerOf:
    problem, dist = tol.problem, tol.analysis.distribution
    if (atol := ops.of(problem).atol_alone(problem, *tol)) is not None:
        return LargerOf(atol, tol.rtol)
    converted = _converted(tol.atol, tol.rtol, dist.mean_magnitude)
    if not isinstance(dist, ScenarioMixture) or tol.analysis.pair or not dist.mean_magnitude:
        return converted
    return _fitted(tol, dist, converted)


def _converted(atol: float, rtol: float, magnitude: float) -> LargerOf:
    """A band that holds the old one everywhere, whatever the distribution.

    For any x0 > 0, atol + rtol x is at most atol + rtol x0 below x0, and at most
    (rtol + atol / x0) x above it. x0 = sqrt(atol * magnitude / rtol) makes the sum of the two
    new terms least at `magnitude`, where it is at most twice the old band.
    """
    if not atol or not rtol:
        return LargerOf(atol, rtol)
    x0 = math.sqrt(atol / rtol) * math.sqrt(magnitude) or atol / rtol
    return LargerOf(round_up(atol + rtol * x0), round_up(rtol + atol / x0))


def _fitted(tol: Solution, dist: ScenarioMixture, converted: LargerOf) -> LargerOf:
    """The pair of least mean band that the distribution allows."""
    rate, margin = tol.problem.element_rate, comparison_margin(tol.problem)
    floor, _ = rtol_floor(tol.problem)
    light, dropped = dist.without_negligible(rate * PRECISION)

    def cost(pair: LargerOf) -> float:
        band = np.maximum(pair.atol, pair.rtol * np.abs(dist.value))
        return float(dist.weight @ band / dist.weight.sum()) + ATOL_SURCHARGE * pair.atol

    # Beyond this, rtol alone costs more than the converted pair.
    highest = max(cost(converted) / dist.mean_magnitude - floor, floor)
    pairs, atol = [converted], converted.atol or floor * dist.mean_magnitude
    tries = floor + np.append(0, np.geomspace(floor * PRECISION, highest, _TRIES))
    # Where the results are all alike, the answer is the old mean band as a pure rtol.
    pure = (tol.atol / dist.mean_magnitude + tol.rtol) * np.array([1, 1 + ATOL_SURCHARGE / 2])
    for rtol in np.union1d(tries, pure):
        atol = smallest_atol(_BothTerms(light, rtol), rate - dropped, rtol, guess=atol)
        pairs.append(LargerOf(round_up(atol * margin), round_up(rtol * margin)))
        if not atol:
            break
    return min(pairs, key=cost)


class _BothTerms:
    """A failure passes both terms, so in each scenario it is no likelier than passing either."""

    def __init__(self, dist: ScenarioMixture, rtol: float) -> None:
        self.distribution, self.mean_magnitude = dist, dist.mean_magnitude
        self.relative = dist.chances(0.0, rtol)

    def failure_rate(self, atol: float, rtol: float) -> float:
        """At the rtol that this was made with."""
        return float(
            self.distribution.weight
            @ np.minimum(self.distribution.chances(atol, 0.0), self.relative)
        )
