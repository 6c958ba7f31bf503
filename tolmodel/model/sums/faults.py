"""What faulty reductions would return: central estimates, rounded for real."""

from dataclasses import replace
from typing import Any

import numpy as np

from tolmodel.describe.problem import Problem
from tolmodel.formats import Array, fp64
from tolmodel.model import sampling
from tolmodel.model.analysis import GAIN
from tolmodel.model.errors.cumulants import Error
from tolmodel.model.errors.distributions import Cast, SampledErrors
from tolmodel.model.sums.base import Sums
from tolmodel.model.sums.comparison import Side, outcome

# Draws of the noise for each scenario. They are twice as wide as the noise, and weighted back.
_DRAWS = 8


def fault_distributions(problem: Problem, sums: Sums, side: Side) -> dict[str, SampledErrors]:
    """Each fault's errors on these sums, taking the error before the last cast as normal."""
    kernel, value = side.kernel, sums.example / side.divisor
    z = 2 * sampling.noise(_DRAWS, 2**14, stream=7)
    z = np.take(z, np.arange(len(value)), axis=1, mode="wrap")
    weight = sums.weight * np.exp(-3 * z * z / 8)
    weight /= weight.sum() or 1.0
    rng = np.random.default_rng(0)

    def rounding_error(x: Array, cast: Cast | None) -> Any:
        if cast is None or cast.format == fp64:
            return 0.0
        inside = np.clip(x * sums.unit, -cast.format.max, cast.format.max)
        return cast.format.round(inside, cast.rounding, rng) / sums.unit - x

    def noise(error: Error) -> Array:
        return error.bias + np.clip(np.sqrt(error.variance) * z, -error.cap, error.cap)

    reference = problem.reference.format
    expected_error = rounding_error(value, Cast(reference) if reference else None)
    expected = np.broadcast_to((value + expected_error) * sums.unit, z.shape).ravel()

    def dist(error: Array, cast: Cast | None) -> SampledErrors:
        difference = error + rounding_error(value + error, cast) - expected_error
        difference = np.broadcast_to(difference * sums.unit, z.shape)
        return SampledErrors(weight.ravel(), expected, difference.ravel())

    correct = outcome(sums, side)
    # A kernel of unknown order or hardware may be far more accurate than its bound.
    known = kernel.order != "any" and len(side.plans(sums.n)) == 1
    own = noise(correct.error if known else Error())
    dists = {
        "zeros": dist(-value, None),
        "gain": dist(own + (GAIN - 1) * value, correct.cast),
    }
    if sums.n > 1 or side.any_length:
        dists["dropped_term"] = dist(own - sums.one_term / side.divisor, correct.cast)
    narrow = kernel.narrow_accumulator(side.dtypes[0])
    if sums.n > 2 and narrow.accum_dtype.precision < kernel.accum_dtype.precision:
        faulty = outcome(sums, replace(side, kernel=narrow, thread_partials=False))
        overflows = sum(faulty.overflows.values())
        dists["narrow_accumulator"] = dist(
            np.where(overflows, 1e30, noise(faulty.error)), faulty.cast
        )
    if not kernel.out_dtype.holds(kernel.reduce_dtype) and kernel.rounding not in (
        "truncate",
        "floor",
    ):
        dists["truncation"] = dist(own, Cast(kernel.out_dtype, "truncate"))
    if "stochastic" in (kernel.rounding, kernel.accum_rounding):
        faulty = outcome(sums, replace(side, kernel=kernel.in_order().to_nearest()))
        dists["nearest"] = dist(noise(faulty.error), faulty.cast)
    return dists
