"""The smallest relative error, on every element alike, that a pair is sure to see."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtr

from tolmodel import ops
from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, fp32
from tolmodel.model.analysis import GAIN, Analysis, ErrorDistribution
from tolmodel.model.errors.distributions import SampledErrors, ScenarioMixture
from tolmodel.model.fit import compared_in, round_up
from tolmodel.model.numerics import exceeded
from tolmodel.report.faults import CAUGHT, any_of, chance_to_catch

# A test that would miss this gain is weak, unless the gain is under so many ULPs of the output.
PLAIN_GAIN, _SEVERAL_ULPS = 0.05, 3
_SEARCHED = 1e-18, 1e6

# For each sampled result, the chance that it fails under a gain.
Chances = Callable[[float], Any]


def smallest_gain(
    problem: Problem,
    analysis: Analysis,
    faults: Mapping[str, ErrorDistribution],
    atol: float,
    rtol: float,
) -> float:
    """Infinite where no gain shows. It holds for a gain before the last cast, and after it."""
    op, results = ops.of(problem), faults.get("gain")
    if not isinstance(results, SampledErrors) or not problem.numel:
        return math.inf
    if op.returns_codes or (op.exact_rate and problem.kernel.out_dtype.holds(fp32)):
        weight, ways = results.weight, [_with_known_errors(results, atol, rtol)]
    else:
        size, places = np.unique(np.abs(results.expected), return_inverse=True)
        weight = np.bincount(places, results.weight).astype(np.float64)
        ways = _with_rounding(problem, analysis.distribution, size, atol, rtol)

    def caught(chances: Array) -> bool:
        if not problem.has_tensors or op.exact_rate:
            return any_of(float(weight @ chances), problem.numel) >= CAUGHT
        # Given results are all there in every run.
        passes = np.log(np.maximum(1 - chances, 1e-300))
        return bool((weight * problem.numel).clip(weight > 0) @ passes <= math.log1p(-CAUGHT))

    return max(_least(caught, way) for way in ways)


def _with_known_errors(results: SampledErrors, atol: float, rtol: float) -> Chances:
    """The sample holds the kernel's own errors, which help a gain over the limit."""
    expected = results.expected
    correct, allowed = (expected + results.difference) / GAIN, atol + rtol * np.abs(expected)
    return lambda gain: (np.abs(correct * (1 + gain) - expected) > allowed) * 1.0


def _with_rounding(
    problem: Problem, errors: ErrorDistribution, size: Array, atol: float, rtol: float
) -> list[Chances]:
    """Each way in which a gain may arrive. A result's place between its neighbours is uniform."""
    kernel, allowed = problem.kernel, atol + rtol * size
    step = np.maximum(kernel.out_dtype.spacing(size), 1e-300)
    if compared_in(problem):
        # Two rounded results differ by whole steps, and rounding twice loses up to half of one.
        allowed = np.maximum(allowed, (np.floor(allowed / step) + 0.5) * step)
        ways: list[Chances] = [lambda gain: (gain * size > allowed) * 1.0]
    else:
        outward = 0.0 if kernel.rounding == "truncate" else 0.5
        ways = [lambda gain: ((gain * size - allowed) / step + outward).clip(0, 1)]
    if isinstance(errors, ScenarioMixture):
        # Among few elements, the kernel's own noise may hide the gain. It follows the band.
        noise = math.sqrt(np.average(errors.error.variance, weights=errors.weight)) * errors.unit
        share = min(noise / (atol + rtol * errors.mean_magnitude or math.inf), 1 / 3)
        deviation = np.hypot(share * allowed, step / 2)
        ways.append(lambda gain: ndtr((gain * size - allowed) / deviation))
    return ways


def _least(caught: Callable[[Array], bool], chances: Chances) -> float:
    low, high = _SEARCHED
    if not caught(chances(high)):
        return math.inf
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if caught(chances(middle)) else (middle, high)
    return round_up(high)


def may_miss_plain_gain(problem: Problem, analysis: Analysis, atol: float, rtol: float) -> bool:
    """A cheap first look, which spares most calls the faults. False where that gain is few ULPs."""
    op, errors, numel = ops.of(problem), analysis.distribution, problem.numel
    fmt = problem.dtype if op.returns_codes else problem.kernel.out_dtype
    if _SEVERAL_ULPS * fmt.eps > PLAIN_GAIN:
        return False
    chance = chance_to_catch(numel)
    size = errors.mean_magnitude * (1 - chance)
    if isinstance(errors, ScenarioMixture):
        size = exceeded(np.abs(errors.value), errors.weight, chance)
    return 2 * (atol + rtol * size) > PLAIN_GAIN * size
